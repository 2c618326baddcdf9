"""Load a model with the wanted parts in it."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .patching import Target
from .report import Report

Hooks = dict[Target, Callable[..., Any]]


@dataclass
class BaseInstaller:
    """One part in one worker. The part's file in each adapter subclasses it as `Installer`."""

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
    adapter: str, worker: Any, report: Report, load_model: Callable[[], object]
) -> Sequence[BaseInstaller]:
    """`adapter` is the package with the parts' files."""
    names = [f"{adapter}.{part}" for part in report.wanted]
    kinds = [importlib.import_module(name).Installer for name in names if importlib.util.find_spec(name)]
    report.engine.check(target for kind in kinds for target in kind.TARGETS)
    installers = [kind(worker, report) for kind in kinds]
    with contextlib.ExitStack() as while_loading:
        for hooks in (installer.before_load() for installer in installers):
            report.engine.check(hooks)
            for target, hook in hooks.items():
                while_loading.enter_context(target.wrapped(hook))
        load_model()
    for installer in installers:
        installer.after_load()
    return installers


def finish(installers: Sequence[BaseInstaller], report: Report, whole_model: bool) -> Report:
    for installer in installers:
        installer.finish()
    report.require_layers(whole_model)
    return report
