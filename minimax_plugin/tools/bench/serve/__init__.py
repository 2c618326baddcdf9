"""Real servers in pairs, plugin off and on. They start side by side, and are measured one at a time."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....config import Family
from ....engines.core.status import STATUS_VARIABLE, living_workers
from ...smoke.launch import launch
from ...smoke.server import started
from . import measures, models
from .measures import Figures, Side


@dataclass(frozen=True)
class Pair:
    label: str
    engine: str
    family: Family
    measure: Callable[[Side], Figures]

    @contextlib.contextmanager
    def serving(self) -> Iterator[dict[str, Side]]:
        with contextlib.ExitStack() as stack:
            sides = {}
            for name in ("off", "on"):
                work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="minimax-bench-")))
                recipe = models.recipe_for(self.engine, self.family, work)
                plan = launch(recipe, plugin=name == "on")
                environment = {**plan.environment, STATUS_VARIABLE: str(work / "status")}
                server = stack.enter_context(started(plan.command, plan.port, work / "log", environment))
                sides[name] = Side(recipe, server, work)
            for name, side in sides.items():
                side.server.wait_until_ready(side.recipe.ready_seconds)
                parts = [row for worker in living_workers(side.work / "status") for row in worker["parts"]]
                if name == "on" and (not parts or any(row["runs"] == "engine" for row in parts)):
                    raise side.server.failure("the plugin does not run every part")
                side.warm()
            yield sides

    def rows(self, sides: dict[str, Side]) -> list[dict[str, Any]]:
        off, on = (_measured(self.measure, sides[name]) for name in ("off", "on"))
        return [
            {"server": self.label, "what": what, "unit": unit, "off": before, "on": after}
            for (what, unit, before), (_, _, after) in zip(off, on, strict=True)
        ]


def _measured(measure: Callable[[Side], Figures], side: Side) -> list[tuple[str, str, float]]:
    try:
        return list(measure(side))
    except OSError as error:
        raise side.server.failure(f"a request failed ({error})") from None


PAIRS = (
    Pair("vLLM M3", "vllm", "m3", measures.prefill_and_decode),
    Pair("SGLang M3", "sglang", "m3", measures.append_and_decode),
    Pair("vLLM M2", "vllm", "m2", measures.under_load),
)
