"""What a worker installed and what it left to the engine: one short table, and a status file if asked."""

import contextlib
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ...checkpoint.config import Family
from . import gauges, options
from .options import Choice
from .parts import DEFAULT_PARTS, PARTS, PROBE, SPEED_PARTS, held_back, inapplicable
from .patching import Engine, Missing, PluginError
from .status import STATUS_VARIABLE, stack, write_status

if TYPE_CHECKING:
    from ...ops.selftest import Outcome, SelfTest


@dataclass(frozen=True)
class Row:
    part: str
    runs: str
    """`plugin`, `engine`, or `nothing` where there is no such layer. In the probe's rows, its verdict."""
    layers: str
    detail: str


class Report:
    def __init__(
        self,
        engine: Engine,
        choice: Choice,
        family: Family | None,
        disabled: Iterable[str] = (),
        target: "Report | None" = None,
    ) -> None:
        """`disabled` adds to the variable's parts. With a `target`, this is the report of its draft model."""
        self.engine, self.choice, self.family, self.target = engine, choice, family, target
        self.disabled: set[str] = {*options.disabled(), *disabled, *(target.disabled if target else ())}
        self.required = [] if target else [part for part in choice.named if part not in self.disabled]
        for part in self.required:
            if reason := inapplicable(part, family):
                raise self.refusal(part, reason)
        self.asked = [part for part in choice.parts if part in choice.named or not self._held_back(part)]
        self.wanted = [
            part for part in self.asked if part not in self.disabled and not inapplicable(part, family)
        ]
        self.layers: dict[tuple[str, str, str], set[int]] = defaultdict(set)
        self.dropped: dict[str, str] = {}
        self.self_tests: dict[tuple[str, SelfTest], Outcome] = {}
        self.drafts: list[Report] = []
        self._logged: set[str] = set()
        if target:
            target.drafts.append(self)

    def installed(self, part: str, layer: int, detail: str) -> None:
        self.layers[part, "plugin", detail].add(layer)

    def left(self, part: str, layer: int, reason: str) -> None:
        """Record that the engine keeps a part. If it was asked for by name, that stops the start."""
        if part in self.required:
            raise self.refusal(part, f"in layer {layer}, {reason}")
        self.layers[part, "engine", reason].add(layer)

    def leave_all(self, layers: int, reason: str) -> None:
        for part, layer in itertools.product(self.wanted, range(layers)):
            self.left(part, layer, reason)
        self.wanted = []

    def refusal(self, part: str, reason: str) -> PluginError:
        return PluginError(
            f"minimax_plugin cannot install {part}, which was asked for by name: {reason}. "
            "Leave it out of the list to start without it.",
            reason,
        )

    @contextlib.contextmanager
    def fallback(self, part: str, of_a_draft: type[Exception] = Exception) -> Iterator[None]:
        """Within this, a missing name costs only the part, unless that was asked for by name.

        A draft cannot change an answer, and may be built in any way. So there, any error costs only the part.
        """
        caught = of_a_draft if self.target else Missing
        try:
            yield
        except caught as error:
            if part in self.required:
                raise
            self.dropped[part] = error.reason if isinstance(error, PluginError) else repr(error)
            self.wanted = [other for other in self.wanted if other != part]

    def passes(self, part: str, layers: Collection[int], test: "SelfTest") -> bool:
        """Run a self-test, once. If it fails, these layers are left to the engine."""
        if not test.runs_kernels:
            return True
        known = (self.target or self).self_tests
        outcome = self.self_tests[part, test] = (
            self.self_tests.get((part, test)) or known.get((part, test)) or test.run()
        )
        for layer in layers if outcome.failure else ():
            for (name, runs, _), held in self.layers.items():
                if (name, runs) == (part, "plugin"):
                    held.discard(layer)
            self.left(part, layer, f"its self-test failed: {outcome.failure}")
        return not outcome.failure

    def _held_back(self, part: str) -> str | None:
        return held_back(part, self.engine.distribution, self.family)

    def probed(self, layer: int, verdict: str, detail: str) -> None:
        self.layers[PROBE, verdict, detail].add(layer)

    def require_layers(self, held: Collection[str]) -> None:
        """A part that met none of its layers has been bypassed, and that must not go unseen."""
        met = {part for part, _, _ in self.layers}
        for part in self.wanted if self.family else ():
            if part in held and part not in met:
                with self.fallback(part):
                    raise self.engine.mismatch(
                        f"the model was built without reaching the hook for {part}", Missing
                    )

    def gave_up(self, part: str) -> bool:
        """Whether a part that should run in this model could not be installed at all."""
        should_run = part in self.asked and part not in self.disabled and not inapplicable(part, self.family)
        return should_run and part not in self.wanted

    def runs(self, part: str) -> bool:
        """Whether the plugin runs a part in any layer."""
        return any((row.part, row.runs) == (part, "plugin") for row in self.rows())

    def runs_in(self, part: str, layer: int) -> bool:
        return any(key[:2] == (part, "plugin") and layer in held for key, held in self.layers.items())

    def rows(self) -> list[Row]:
        rows = []
        kept = f"; kept by {options.DISABLE_VARIABLE}=all, since the engine alone can answer wrongly"
        rolled_back = self.disabled.issuperset(SPEED_PARTS)
        for part in (*PARTS, PROBE):
            found = [
                Row(part, runs, ranges(layers), detail + (kept if rolled_back and runs == "plugin" else ""))
                for (name, runs, detail), layers in self.layers.items()
                if name == part and layers
            ]
            if part in self.dropped:
                first, *others = " ".join(self.dropped[part].split()).split("; ")
                found.append(
                    Row(part, "engine", "-", first + (f"; and {len(others)} more" if others else ""))
                )
            if found:
                rows += found
            elif part not in (*DEFAULT_PARTS, *self.choice.parts):
                continue
            elif reason := inapplicable(part, self.family):
                rows.append(Row(part, "nothing" if self.family else "engine", "-", reason))
            elif part not in self.choice.parts:
                rows.append(Row(part, "engine", "-", "not asked for"))
            elif part in self.disabled:
                rows.append(Row(part, "engine", "-", f"switched off by {options.DISABLE_VARIABLE}"))
            elif part not in self.asked:
                rows.append(Row(part, "engine", "-", str(self._held_back(part))))
            else:
                rows.append(Row(part, "nothing", "-", "this worker holds no such layer"))
        return rows

    def __str__(self) -> str:
        model = f"MiniMax-{self.family.upper()}" if self.family else "another model"
        title = f"minimax_plugin in {self.engine.name} {self.engine.version}, {model}"
        cells = [("part", "runs", "layers", "detail"), *(tuple(asdict(row).values()) for row in self.rows())]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n  ".join([f"{title} as the draft:" if self.target else f"{title}:", *lines])

    def publish(self, logger: logging.Logger) -> None:
        """Log what has not been logged yet, and write the status and the gauges anew."""
        for report in (self, *self.drafts):
            report._log(logger)
        name = f"{id(self):x}"
        for what, variable, write in (
            ("status file", STATUS_VARIABLE, partial(write_status, name)),
            ("gauges", STATUS_VARIABLE, partial(gauges.write_textfile, name)),
            ("gauges", gauges.MULTIPROC_VARIABLE, gauges.write_multiproc),
        ):
            if folder := os.environ.get(variable):
                try:
                    drafts = [draft._status() for draft in self.drafts]
                    write({"engine": self.engine.distribution, **self._status(), **stack(), "drafts": drafts})
                except Exception as error:  # Monitoring must never stop a server.
                    cause = f"it cannot write to {variable}={folder}: {error}"
                    logger.warning("minimax_plugin: this worker serves without its %s: %s", what, cause)

    def _status(self) -> dict[str, Any]:
        tests = [
            {"part": part, "case": str(test), **outcome.summary()}
            for (part, test), outcome in self.self_tests.items()
        ]
        return {"model": self.family, "parts": list(map(asdict, self.rows())), "self_tests": tests}

    def _log(self, logger: logging.Logger) -> None:
        def once(level: int, text: str) -> None:
            if text not in self._logged:
                self._logged.add(text)
                logger.log(level, "%s", text)

        if self.wanted and self.engine.notice and not (self.dropped or self.target):
            once(logging.WARNING, f"minimax_plugin: {self.engine.notice}")
        for part, reason in self.dropped.items():
            tested = f"{self.engine.name} {', '.join(self.engine.tested)}"
            once(logging.WARNING, f"minimax_plugin: {part} stays with the engine: {reason}. Tested: {tested}")
        for (part, test), outcome in self.self_tests.items():
            said = f"minimax_plugin: the self-test of {part} ({test})"
            if outcome.failure:
                once(logging.WARNING, f"{said} failed: {outcome.failure}\n{outcome.traceback}".strip())
            else:
                once(logging.INFO, f"{said} passed in {outcome.seconds:.2f} s, compiling included")
        rows = self.rows()
        off = any(row.runs == "engine" and row.part in self.asked for row in rows)
        unsure = any(row.part == PROBE and row.runs != "confirmed" for row in rows)
        foreign_draft = self.target and not self.family
        once(logging.WARNING if (off or unsure) and not foreign_draft else logging.INFO, str(self))


def ranges(layers: Iterable[int]) -> str:
    """Such as `0-2,7`."""
    runs = itertools.groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0])
    spans = ([layer for _, layer in run] for _, run in runs)
    return ",".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
