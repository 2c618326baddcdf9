"""The record of one model's start: which parts are wanted, and whether the plugin or the engine runs each."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from ... import tuning
from ...checkpoint.config import Family
from . import options
from .parts import DEFAULT_PARTS, PARTS, PROBE, SPEED_PARTS, inapplicable, lacking
from .patching import Engine, Missing, PluginError
from .table import Row, ranges, render

if TYPE_CHECKING:
    from ...ops.selftest import Outcome, SelfTest


class Report:
    def __init__(
        self,
        engine: Engine,
        choice: options.Choice,
        family: Family | None,
        disabled: Iterable[str] = (),
        target: "Report | None" = None,
        tuned: tuning.Tuning | None = None,
        repairing: Collection[str] = (),
    ) -> None:
        """`disabled` adds to `MINIMAX_PLUGIN_DISABLE`. Given a `target`, this reports on its draft model."""
        self.engine, self.choice, self.family, self.target = engine, choice, family, target
        self.tuned = tuned or tuning.current()
        self.repairing = repairing
        """The parts without which the engine would misread this checkpoint. They run even if slower."""
        self.disabled: set[str] = {*options.disabled(), *disabled, *(target.disabled if target else ())}
        self.required = [] if target else [part for part in choice.named if part not in self.disabled]
        """Named in the flag, so that a fallback stops the start."""
        for part in self.required:
            if reason := inapplicable(part, family) or lacking(part, engine.distribution):
                raise self.refusal(part, reason)
        self.asked = choice.named or [
            part for part in DEFAULT_PARTS if not (self.held_back(part) or lacking(part, engine.distribution))
        ]
        """What the flag selects. The table is a warning if the engine runs one of these."""
        self.wanted = [part for part in choice.parts if not self._off_reason(part)]
        """Of those, the parts that apply to the model, and are neither disabled nor dropped."""
        self.checks_config = any(self._off_reason(part) == self.held_back(part) for part in choice.parts)
        """Whether the config rules apply. They do even if the tuned file leaves every part to the engine."""
        self.layers: dict[tuple[str, str, str], set[int]] = defaultdict(set)
        """The layers of each row, by its part, `runs` and detail."""
        self.dropped: dict[str, str] = {}
        self.self_tests: dict[tuple[str, SelfTest], Outcome] = {}
        self.drafts: list[Report] = []
        self.logged: set[str] = set()
        if target:
            target.drafts.append(self)

    def _off_reason(self, part: str) -> str | None:
        """Why the plugin does not even try to install a part."""
        if reason := inapplicable(part, self.family) or lacking(part, self.engine.distribution):
            return reason
        if part not in self.choice.parts:
            return "not asked for"
        if part in self.disabled:
            return f"switched off by {options.DISABLE_VARIABLE}"
        return None if part in self.asked else self.held_back(part)

    def held_back(self, part: str, dtype: object = None) -> str | None:
        """Why the tuned file leaves a part to the engine. A part that was named runs regardless."""
        if part in self.choice.named or part in self.repairing:
            return None
        return self.tuned.held_back(part, self.engine.distribution, self.family, dtype)

    def installed(self, part: str, layer: int, detail: str) -> None:
        self.layers[part, "plugin", detail].add(layer)

    def fell_back(self, part: str, layers: Iterable[int], reason: str) -> None:
        """Record that the engine runs these layers. If the part was asked for by name, stop the start."""
        for layer in layers:
            if part in self.required:
                raise self.refusal(part, f"in layer {layer}, {reason}")
            self.layers[part, "engine", reason].add(layer)

    def all_fell_back(self, layers: int, reason: str) -> None:
        self.checks_config = False
        while self.wanted:
            self.fell_back(self.wanted.pop(0), range(layers), reason)

    def probed(self, layer: int, verdict: str, detail: str) -> None:
        self.layers[PROBE, verdict, detail].add(layer)

    def refusal(self, part: str, reason: str) -> PluginError:
        return PluginError(
            f"minimax_plugin cannot install {part}, which was asked for by name: {reason}. "
            "Leave it out of the list to start without it.",
            reason,
        )

    @contextlib.contextmanager
    def drop_on_mismatch(self, part: str, in_draft: type[Exception] = Exception) -> Iterator[None]:
        """On `Missing`, drop the part and let the start go on, unless the part was asked for by name.

        A draft model may be built in any way, and cannot change an answer. There, `in_draft` is caught.
        """
        caught = in_draft if self.target else Missing
        try:
            yield
        except caught as error:
            if part in self.required:
                raise
            self.dropped[part] = error.reason if isinstance(error, PluginError) else repr(error)
            self.wanted = [other for other in self.wanted if other != part]

    def passes(self, part: str, layers: Collection[int], test: "SelfTest") -> bool:
        """Run a self-test, unless an equal one has run. If it fails, these layers fall back."""
        if not test.runs_kernels:
            return True
        known = (self.target or self).self_tests | self.self_tests
        outcome = self.self_tests[part, test] = known.get((part, test)) or test.run()
        if outcome.failure:
            for installed in self._plugin_layers(part):
                installed.difference_update(layers)
            self.fell_back(part, layers, f"its self-test failed: {outcome.failure}")
        return not outcome.failure

    def gave_up(self, part: str) -> bool:
        """Whether a part that should run in this model could not be installed at all."""
        return not self._off_reason(part) and part not in self.wanted

    def runs(self, part: str, layer: int | None = None) -> bool:
        """Whether the plugin runs a part in this layer, or by default in any."""
        return any(layers if layer is None else layer in layers for layers in self._plugin_layers(part))

    def _plugin_layers(self, part: str) -> list[set[int]]:
        return [layers for key, layers in self.layers.items() if key[:2] == (part, "plugin")]

    def rows(self) -> list[Row]:
        return [row for part in (*PARTS, PROBE) for row in self._rows_of(part)]

    def _rows_of(self, part: str) -> list[Row]:
        kept = f"; kept by {options.DISABLE_VARIABLE}=all, since the engine alone can answer wrongly"
        rolled_back = self.disabled.issuperset(SPEED_PARTS)
        rows = [
            Row(part, runs, ranges(layers), detail + (kept if rolled_back and runs == "plugin" else ""))
            for (name, runs, detail), layers in self.layers.items()
            if name == part and layers
        ]
        if part in self.dropped:
            first, *others = " ".join(self.dropped[part].split()).split("; ")
            rows.append(Row(part, "engine", "-", first + (f"; and {len(others)} more" if others else "")))
        if rows or part not in (*DEFAULT_PARTS, *self.choice.parts):
            return rows
        reason = self._off_reason(part)
        absent = not reason or (self.family and inapplicable(part, self.family))
        return [
            Row(part, "nothing" if absent else "engine", "-", reason or "this worker holds no such layer")
        ]

    def __str__(self) -> str:
        model = f"MiniMax-{self.family.upper()}" if self.family else "another model"
        role = " as the draft" if self.target else ""
        return render(
            f"minimax_plugin in {self.engine.name} {self.engine.version}, {model}{role}", self.rows()
        )
