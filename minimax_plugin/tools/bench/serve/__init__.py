"""Real servers in pairs, plugin off and on. They start side by side, and are timed one at a time."""

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ....checkpoint.config import Family
from ....engines.core.parts import held_back
from ....engines.core.status import STATUS_VARIABLE, living_workers
from ...client import NoReply
from ...errors import CannotRun
from ...intervals import paired_change
from ...replies import BadReply
from ...smoke.launch import launch
from ...smoke.server import started
from ...timing import in_turns
from . import models, trace, workloads
from .side import Side

SIDES = ("off", "on")
Sides = dict[str, Side]


@dataclass(frozen=True)
class Pair:
    label: str
    engine: str
    family: Family

    def start(self, stack: contextlib.ExitStack) -> Sides:
        sides = {}
        for name in SIDES:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="minimax-bench-")))
            recipe = models.recipe_for(self.engine, self.family, work)
            plan = launch(recipe, plugin=name == "on")
            command = [sys.executable, "-m", f"{__name__}.rank", *plan.arguments]
            environment = {**plan.environment, STATUS_VARIABLE: str(work / "status")}
            server = stack.enter_context(started(command, plan.port, work / "log", environment))
            sides[name] = Side(recipe, server, work)
        return sides

    def wait(self, sides: Sides) -> None:
        for name, side in sides.items():
            side.server.wait_until_ready(side.recipe.ready_seconds)
            parts = [row for worker in living_workers(side.work / "status") for row in worker["parts"]]
            fallbacks = (row["part"] for row in parts if row["runs"] == "engine")
            expected = all(held_back(part, self.engine, self.family) for part in fallbacks)
            if name == "on" and not (parts and expected):
                raise side.server.failure("the plugin does not run every default part")

    def warm(self, sides: Sides) -> None:
        """One server at a time, because an engine that tunes its kernels on a busy GPU may keep slow ones."""
        for side in sides.values():
            with _answering(side):
                workloads.warm(side, self.family)

    def rows(self, sides: Sides) -> Iterator[dict[str, Any]]:
        for workload in (each for each in workloads.WORKLOADS if self.family in each.families):
            print(f"  {self.label}, {workload.name}", file=sys.stderr, flush=True)
            off, on = in_turns(partial(_run, workload, sides), SIDES, workload.rounds, workload.rehearsed)
            row = {"server": self.label, "what": workload.name, "unit": "ms"}
            medians = {"off": statistics.median(off), "on": statistics.median(on)}
            yield {**row, **medians, **paired_change(off, on)._asdict(), "rounds": workload.rounds}

    def traces(self, sides: Sides) -> Iterator[dict[str, Any]]:
        """After the timings, since a profiler can leave a process slower."""
        for workload in (each for each in workloads.WORKLOADS if each.traced):
            row: dict[str, Any] = {"server": self.label, "what": workload.name}
            for name, side in sides.items():
                with _answering(side):
                    workload.run(side, -1)
                    work = partial(workload.run, side, -2)
                    row[name] = trace.gpu_time(side.server, side.recipe, side.work / "traces", work)
            yield row


def _run(workload: workloads.Workload, sides: Sides, name: str, turn: int) -> float:
    with _answering(sides[name]):
        return workload.run(sides[name], turn)


@contextlib.contextmanager
def _answering(side: Side) -> Iterator[None]:
    try:
        yield
    except (OSError, NoReply, BadReply) as error:
        raise side.server.failure(f"a request failed ({error})") from None


PAIRS = (
    Pair("vLLM M3", "vllm", "m3"),
    Pair("vLLM M2", "vllm", "m2"),
    Pair("SGLang M3", "sglang", "m3"),
    Pair("SGLang M2", "sglang", "m2"),
)


def serve(pairs: list[Pair], results: dict[str, Any]) -> None:
    """One engine's pairs share the GPU. A pair that fails is named in `missing`, and the rest go on."""

    def measure(pair: Pair, sides: Sides) -> None:
        results["servers"].extend(pair.rows(sides))
        results["traces"].extend(pair.traces(sides))

    with contextlib.ExitStack() as stack:
        servers = {pair: pair.start(stack) for pair in pairs}
        for stage in (Pair.wait, Pair.warm, measure):
            for pair, sides in servers.items():
                try:
                    if pair.label not in results["missing"]:
                        stage(pair, sides)
                except (CannotRun, OSError) as error:
                    results["missing"][pair.label] = str(error)
