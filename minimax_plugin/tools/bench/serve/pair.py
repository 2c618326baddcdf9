"""A set-up's two servers, plugin off and on, and what is measured on them."""

import contextlib
import os
import random
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from .... import tuning
from ....engines.core.status import STATUS_VARIABLE, living_workers
from ... import secrets
from ...client import NoReply
from ...replies import BadReply
from ...smoke.launch import Placement, launch
from ...smoke.server import started
from ...timing import in_turns
from . import models, trace, workloads
from .side import Side
from .workloads import Workload

SIDES = ("off", "on")
Sides = dict[str, Side]
Rounds = tuple[list[float], list[float]]
"""One start's milliseconds in each round, off and on."""
MAY_LOAD_FILE = "may-load"
"""Created in a server's folder when its turn to load has come."""
ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
BACKEND_VARIABLE = re.compile("DEEP_?GEMM|FLASHINFER|BACKEND")
"""Finds those of an engine's variables that choose kernels."""


@dataclass(frozen=True)
class Pair:
    model: models.Model
    workloads: tuple[Workload, ...]
    variant: str = ""
    flags: tuple[str, ...] = ()
    """The user's, for the engine."""

    @property
    def label(self) -> str:
        model = self.model
        name, rank = f"{ENGINE_NAMES[model.engine]} {model.family.upper()}", models.RANKS[model.family]
        return f"{name}, {model.weight_format} TP{rank} {self.variant}".strip()

    def with_only(self, chosen: list[Workload]) -> "Pair":
        """The servers then have just the context that these workloads need."""
        model = replace(self.model, context=max(each.context for each in chosen))
        return replace(self, model=model, workloads=tuple(chosen))

    def overrides(self) -> str:
        """The variables and flags that may have changed the engine's backends, and a user's tuned file."""
        own = sorted(name for name in os.environ if name.startswith(f"{self.model.engine.upper()}_"))
        variables = [f"{name}={os.environ[name]}" for name in own if BACKEND_VARIABLE.search(name)]
        if not (source := tuning.current().source).endswith(tuning.SHIPPED_MARK):
            variables.append(f"own-tuned-file={Path(source).name}")
        return secrets.masked(shlex.join([*variables, *secrets.without_values(self.flags)]))

    def start(self, stack: contextlib.ExitStack) -> Sides:
        sides, seed = {}, random.getrandbits(32)
        for name in SIDES:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="minimax-bench-")))
            recipe = models.recipe_for(self.model, work)
            plan = launch(recipe, name == "on", Placement(self.flags))
            command = [sys.executable, "-m", f"{__package__}.rank", *plan.arguments]
            environment = {**plan.environment, STATUS_VARIABLE: str(work / "status")}
            if self.model.loads_alone:
                environment[models.MAY_LOAD_VARIABLE] = str(work / MAY_LOAD_FILE)
            server = stack.enter_context(started(command, plan.port, work / "log", environment))
            sides[name] = Side(recipe, server, work, seed)
        return sides

    def terminate(self, sides: Sides) -> None:
        for side in sides.values():
            side.server.terminate()

    def wait(self, sides: Sides) -> None:
        self._progress("waiting for its servers")
        for side in sides.values():
            (side.work / MAY_LOAD_FILE).touch()
            side.server.wait_until_ready(side.recipe.ready_seconds)
        server, model = sides["on"].server, self.model
        parts = [row for worker in living_workers(sides["on"].work / "status") for row in worker["parts"]]
        if not parts:
            raise server.failure("the plugin does not run")
        tuned = tuning.current()
        for row in parts:
            if row["runs"] == "engine" and not tuned.held_back(row["part"], model.engine, model.family):
                raise server.failure(f"the plugin does not run its part {row['part']}: {row['detail']}")

    def warm(self, sides: Sides) -> None:
        """One server at a time, because an engine that tunes its kernels on a busy GPU may keep slow ones."""
        self._progress("warming up")
        for side in sides.values():
            with _answering(side):
                workloads.warm(side, self.model)

    def times(self, sides: Sides, min_rounds: int = 1) -> Iterator[tuple[str, Rounds]]:
        """Each figure's name and rounds."""
        for workload in self.workloads:
            rounds = max(workload.rounds, min_rounds)
            off, on = in_turns(partial(_run, workload, sides), SIDES, rounds, workload.rehearsed)
            for what in off[0]:
                before, after = ([each[what] for each in side] for side in (off, on))
                self._progress(f"{what}: {median(before):,.1f} ms off, {median(after):,.1f} ms on")
                yield what, (before, after)

    def traces(self, sides: Sides) -> Iterator[dict[str, Any]]:
        """After the timings, since a profiler can leave a process slower."""
        for workload in (each for each in self.workloads if each.traced):
            row: dict[str, Any] = {"server": self.label, "what": workload.name}
            for name, side in sides.items():
                with _answering(side):
                    workload.run(side, -1)
                    work = partial(workload.run, side, -2)
                    row[name] = trace.gpu_time(side.server, side.recipe, side.work / "traces", work)
            yield row

    def _progress(self, text: str) -> None:
        print(f"  {self.label}, {text}", file=sys.stderr, flush=True)


def _run(workload: Workload, sides: Sides, name: str, turn: int) -> dict[str, float]:
    with _answering(sides[name]):
        result = workload.run(sides[name], turn)
    if isinstance(result, dict):
        return {f"{workload.name}, {figure}": time for figure, time in result.items()}
    return {workload.name: result}


@contextlib.contextmanager
def _answering(side: Side) -> Iterator[None]:
    try:
        yield
    except (OSError, NoReply, BadReply) as error:
        raise side.server.failure(f"a request failed ({error})") from None
