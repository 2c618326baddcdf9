"""The one sequence that installs every part: check the hooks, self-test, patch, report."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from .parts import PARTS
from .patching import Missing, PluginError, Target
from .report import Report

if TYPE_CHECKING:
    from ...ops.selftest import SelfTest

Hooks = dict[Target, Callable[..., Any]]


@dataclass(frozen=True)
class Replacement:
    """The plugin's code for some layers. `patch` is called only if all `self_tests` pass."""

    detail: str
    patch: Callable[[], object] = lambda: None
    self_tests: Sequence["SelfTest"] = ()


@dataclass
class BaseInstaller:
    """One part in one worker. The file that is named after the part subclasses it as `Installer`.

    If a method or a hook raises `Missing`, the part is dropped, but no patch is undone. So read everything
    first, and patch last.
    """

    worker: Any
    report: Report
    TARGETS: ClassVar[Sequence[Target]] = ()
    """Checked before any method is called."""

    @property
    def part(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def before_load(self) -> Hooks:
        """Returns hooks that are set only while this model loads."""
        return {}

    def after_load(self) -> None:
        """Called once the weights have loaded."""

    def finish(self) -> None:
        """Called once the engine has built its attention backend, and before it captures CUDA graphs."""

    def install(self, layers: Collection[int], replacement: Replacement | str) -> None:
        """Self-test, patch and report these layers. Given an unsupported reason instead, they fall back."""
        part = self.part
        if isinstance(replacement, str):
            self.report.fell_back(part, layers, replacement)
        elif all(self.report.passes(part, layers, test) for test in replacement.self_tests):
            replacement.patch()
            for layer in layers:
                self.report.installed(part, layer, replacement.detail)


@dataclass
class Installation:
    """Runs the installers of one model's wanted parts. `adapter` is the package with the parts' files."""

    adapter: str
    worker: Any
    report: Report
    is_building: Callable[[], bool] = lambda: True
    """Whether the layer that is being built belongs to this model, where one call also builds another."""
    _installers: dict[str, BaseInstaller] = field(default_factory=dict)

    def load(self, load_model: Callable[[], object]) -> None:
        report = self.report
        with contextlib.ExitStack() as while_loading:
            for part in filter(self._has_file, report.wanted):
                with report.drop_on_mismatch(part):
                    kind = importlib.import_module(f"{self.adapter}.{part}").Installer
                    report.engine.check(kind.TARGETS)
                    self._installers[part] = kind(self.worker, report)
                    hooks = self._installers[part].before_load()
                    report.engine.check(hooks)
                    for target, hook in hooks.items():
                        while_loading.enter_context(target.wrapped(partial(self._call_hook, part, hook)))
            load_model()
        self._each(lambda installer: installer.after_load())

    def finish(self, local_parts: Collection[str] = PARTS) -> None:
        """`local_parts` have layers in this worker. One that reported none was bypassed, and is dropped."""
        report = self.report
        self._each(lambda installer: installer.finish())
        reported = {part for part, _, _ in report.layers}
        for part in report.wanted if report.family else ():
            if part in local_parts and part not in reported:
                with report.drop_on_mismatch(part):
                    unreached = f"the model was built without reaching the hook for {part}"
                    what = unreached if self._has_file(part) else f"this adapter has no {part}"
                    raise report.engine.mismatch(what, Missing)

    def _has_file(self, part: str) -> bool:
        return importlib.util.find_spec(f"{self.adapter}.{part}") is not None

    def _each(self, step: Callable[[BaseInstaller], None]) -> None:
        for part, installer in self._installers.items():
            if part in self.report.wanted:
                with self.report.drop_on_mismatch(part):
                    step(installer)

    def _call_hook(
        self, part: str, hook: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """If the hook drops its part, the engine's own object is returned. It is never built twice."""
        built = []

        def build(*args: Any, **kwargs: Any) -> Any:
            built.append(original(*args, **kwargs))
            return built[-1]

        if part in self.report.wanted and self.is_building():
            with self.report.drop_on_mismatch(part, in_draft=PluginError):  # Not the engine's own errors.
                return hook(build, *args, **kwargs)
        return built[-1] if built else original(*args, **kwargs)
