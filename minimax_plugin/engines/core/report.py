"""What a worker installed and what it left to the engine: one short table, and a status file if asked."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from ...config import Family
from .options import Choice
from .parts import DEFAULT_PARTS, PARTS, inapplicable
from .patching import Engine, PluginError
from .status import write_status

PROBE = "probe"
"""Stands for a part in the rows that give the verdicts on the experts' activation."""


@dataclass(frozen=True)
class Row:
    part: str
    runs: str
    """`plugin`, `engine`, or `nothing` where there is no such layer. In the probe's rows, its verdict."""
    layers: str
    detail: str


class Report:
    def __init__(self, engine: Engine, choice: Choice, family: Family | None) -> None:
        self.engine, self.choice, self.family = engine, choice, family
        self._layers: dict[tuple[str, str, str], set[int]] = defaultdict(set)
        for part in choice.named:
            if reason := inapplicable(part, family):
                raise self.refusal(part, reason)
        self.wanted = [part for part in choice.parts if not inapplicable(part, family)]

    def installed(self, part: str, layer: int, detail: str) -> None:
        self._layers[part, "plugin", detail].add(layer)

    def left(self, part: str, layer: int, reason: str) -> None:
        """Record that the engine keeps a part. If it was asked for by name, that stops the start."""
        if part in self.choice.named:
            raise self.refusal(part, f"in layer {layer}, {reason}")
        self._layers[part, "engine", reason].add(layer)

    def leave_all(self, layers: int, reason: str) -> None:
        for part, layer in itertools.product(self.wanted, range(layers)):
            self.left(part, layer, reason)
        self.wanted = []

    def refusal(self, part: str, reason: str) -> PluginError:
        return PluginError(
            f"minimax_plugin cannot install {part}, which was asked for by name: {reason}. "
            "Leave it out of the list to start without it."
        )

    def probed(self, layer: int, verdict: str, detail: str) -> None:
        self._layers[PROBE, verdict, detail].add(layer)

    def require_layers(self, whole_model: bool) -> None:
        """A part that met no layer of a whole model has been bypassed, and that must not go unseen."""
        met = {part for part, _, _ in self._layers}
        for part in self.wanted if whole_model and self.family else ():
            if part not in met:
                raise self.engine.mismatch(f"the model was built without reaching the hook for {part}")

    def rows(self) -> list[Row]:
        rows = []
        for part in (*PARTS, PROBE):
            found = [
                Row(part, runs, ranges(layers), detail)
                for (name, runs, detail), layers in self._layers.items()
                if name == part
            ]
            if found:
                rows += found
            elif part not in (*DEFAULT_PARTS, *self.choice.parts):
                continue
            elif reason := inapplicable(part, self.family):
                rows.append(Row(part, "nothing" if self.family else "engine", "-", reason))
            elif part not in self.choice.parts:
                rows.append(Row(part, "engine", "-", "not asked for"))
            else:
                rows.append(Row(part, "nothing", "-", "this worker holds no such layer"))
        return rows

    def __str__(self) -> str:
        model = f"MiniMax-{self.family.upper()}" if self.family else "another model"
        cells = [("part", "runs", "layers", "detail"), *(tuple(asdict(row).values()) for row in self.rows())]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n  ".join([f"minimax_plugin in {self.engine.name} {self.engine.version}, {model}:", *lines])

    def publish(self, logger: logging.Logger) -> None:
        if self.wanted and self.engine.notice:
            logger.warning("minimax_plugin: %s", self.engine.notice)
        rows = self.rows()
        off = any(row.runs == "engine" and row.part in self.choice.parts for row in rows)
        unsure = any(row.part == PROBE and row.runs != "confirmed" for row in rows)
        logger.log(logging.WARNING if off or unsure else logging.INFO, "%s", self)
        status = {"engine": self.engine.distribution, "model": self.family, "parts": list(map(asdict, rows))}
        write_status(f"{id(self):x}", status)


def ranges(layers: Iterable[int]) -> str:
    """Such as `0-2,7`."""
    runs = itertools.groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0])
    spans = ([layer for _, layer in run] for _, run in runs)
    return ",".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
