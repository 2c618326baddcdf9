"""Load a model with the wanted parts in it."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from .parts import PARTS
from .patching import PluginError, Target
from .report import Report

Hooks = dict[Target, Callable[..., Any]]


@dataclass
class BaseInstaller:
    """One part in one worker. The part's file in each adapter subclasses it as `Installer`.

    If a method or a hook finds a name `Missing`, the part goes no further. So read first, and then take over.
    """

    worker: Any
    report: Report
    TARGETS: ClassVar[Sequence[Target]] = ()
    """Checked before any method is called."""

    def before_load(self) -> Hooks:
        """Returns the hooks that hold while the model loads. A later model finds the engine as it was."""
        return {}

    def after_load(self) -> None:
        """The weights are in."""

    def finish(self) -> None:
        """The engine has set up its attention too, and has captured no graph yet."""


def load(
    adapter: str,
    worker: Any,
    report: Report,
    load_model: Callable[[], object],
    building: Callable[[], bool] = lambda: True,
) -> dict[str, BaseInstaller]:
    """`adapter` is the package with the parts' files. `building` says if a layer is this report's model's."""
    installers = {}
    with contextlib.ExitStack() as while_loading:
        for part in [part for part in report.wanted if importlib.util.find_spec(f"{adapter}.{part}")]:
            with report.fallback(part):
                kind = importlib.import_module(f"{adapter}.{part}").Installer
                report.engine.check(kind.TARGETS)
                installers[part] = kind(worker, report)
                hooks = installers[part].before_load()
                report.engine.check(hooks)
                for target, hook in hooks.items():
                    while_loading.enter_context(target.wrapped(partial(_call, report, part, building, hook)))
        load_model()
    _each(installers, report, lambda installer: installer.after_load())
    return installers


def finish(installers: dict[str, BaseInstaller], report: Report, held: Collection[str] = PARTS) -> Report:
    """`held` are the parts that this worker's layers must have reached."""
    _each(installers, report, lambda installer: installer.finish())
    report.require_layers(held)
    return report


def _each(
    installers: dict[str, BaseInstaller], report: Report, step: Callable[[BaseInstaller], None]
) -> None:
    for part, installer in installers.items():
        if part in report.wanted:
            with report.fallback(part):
                step(installer)


def _call(
    report: Report,
    part: str,
    building: Callable[[], bool],
    hook: Callable[..., Any],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A hook that gives up leaves what the engine builds, which is built only once."""
    built = []

    def build(*args: Any, **kwargs: Any) -> Any:
        built.append(original(*args, **kwargs))
        return built[-1]

    if part in report.wanted and building():
        with report.fallback(part, of_a_draft=PluginError):  # The engine's own errors must get out.
            return hook(build, *args, **kwargs)
    return built[-1] if built else original(*args, **kwargs)
