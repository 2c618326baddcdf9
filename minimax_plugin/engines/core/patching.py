"""Look up, check and wrap names inside an engine. Engines rename things every few weeks."""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .releases import older_than


class PluginError(RuntimeError):
    """The plugin was asked for and cannot do its job, so the engine must not start."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message
        """The short form, which the table shows if the error only drops a part."""


class Missing(PluginError):
    """A name in the engine is gone or changed. This drops the part that needs it, unless that was named."""


@dataclass(frozen=True)
class Engine:
    name: str
    distribution: str
    tested: tuple[str, ...]

    @functools.cached_property
    def version(self) -> str:
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return "of unknown version"

    @property
    def notice(self) -> str | None:
        """One line to log on a version that was not tested."""
        if self.version.partition("+")[0] in self.tested:
            return None
        tested = ", ".join(self.tested)
        return f"{self.name} {self.version} is untested (tested: {tested}), but every hook matches"

    def before(self, release: str) -> bool:
        return older_than(self.version, release)

    def mismatch(self, what: str, kind: type[PluginError] = PluginError) -> PluginError:
        return kind(
            f"minimax_plugin cannot run in {self.name} {self.version}: {what}. It was tested with "
            f"{self.name} {', '.join(self.tested)}. Install one of those, or start without the plugin.",
            what,
        )

    def check(self, targets: Iterable["Target"]) -> None:
        problems = [problem for target in targets if (problem := target.problem())]
        if problems:
            raise self.mismatch("; ".join(problems), Missing)

    def read(self, owner: object, path: str) -> Any:
        """Read a dotted attribute that only an instance has, and that therefore cannot be a `Target`."""
        try:
            return operator.attrgetter(path)(owner)
        except AttributeError:
            raise self.mismatch(f"{type(owner).__name__}.{path} is missing", Missing) from None

    def read_since(self, release: str, owner: object, name: str, earlier: object) -> Any:
        """`read` for an attribute that `release` added. An older version that lacks it gives `earlier`."""
        return earlier if self.before(release) and not hasattr(owner, name) else self.read(owner, name)


@dataclass(frozen=True)
class Target:
    """A name in the engine, as `module:dotted.name`, and the parameters that the plugin expects of it."""

    path: str
    takes: str = ""
    """Parameters that it must have, separated by spaces."""
    may_take: str | None = None
    """For a function that the plugin replaces: its other known parameters. Any new one is a mismatch."""
    absent: bool = False
    """Whether this version is known to lack it. Then the check passes, and wrapping it does nothing."""

    def get(self) -> Any:
        return getattr(*self._place())

    def problem(self) -> str | None:
        if self.absent:
            return None
        name = self.path.replace(":", ".")
        try:
            found = self.get()
        except Exception as error:  # Importing an engine's module runs it.
            return f"{name} is missing ({error})"
        if not self.takes:
            return None
        parameters = set(inspect.signature(found).parameters)
        if missing := set(self.takes.split()) - parameters:
            return f"{name} does not take {', '.join(sorted(missing))}"
        if self.may_take is not None and (new := parameters - {*self.takes.split(), *self.may_take.split()}):
            return f"{name} takes {', '.join(sorted(new))}, which the plugin does not know"
        return None

    def wrap(self, hook: Callable[..., Any], replace: bool = True) -> None:
        """Redirect its calls to `hook(original, *args, **kwargs)`. `replace` removes an earlier hook."""
        if self.absent:
            return
        owner, name = self._place()
        stored = inspect.getattr_static(owner, name)
        kind = type(stored) if isinstance(stored, staticmethod | classmethod) else None
        original: Any = stored.__func__ if kind else stored
        # Another plugin's `functools.wraps` may have copied the mark onto its own wrapper.
        if replace and getattr(original, "minimax_wrapper", None) is original:
            original = vars(original)["__wrapped__"]

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        vars(wrapper)["minimax_wrapper"] = wrapper
        setattr(owner, name, kind(wrapper) if kind else wrapper)

    @contextlib.contextmanager
    def wrapped(self, hook: Callable[..., Any]) -> Iterator[None]:
        """`wrap` within a `with` block. The hooks of several parts nest."""
        if self.absent:
            yield
            return
        owner, name = self._place()
        stored = inspect.getattr_static(owner, name)
        self.wrap(hook, replace=False)
        try:
            yield
        finally:
            setattr(owner, name, stored)

    def _place(self) -> tuple[Any, str]:
        module, _, dotted = self.path.partition(":")
        *parents, name = dotted.split(".")
        return functools.reduce(getattr, parents, importlib.import_module(module)), name


def layer_of(name: str) -> int:
    """The layer in a module's name, such as `model.layers.3.mlp`. -1 outside the numbered layers."""
    found = re.search(r"layers\.(\d+)", name)
    return int(found[1]) if found else -1
