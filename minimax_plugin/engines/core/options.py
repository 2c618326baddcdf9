"""The operator's choice: whether the plugin is on, and which of its parts."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...checkpoint.values import as_int
from ...common.limits import SCRATCH_BYTES
from .parts import DEFAULT_PARTS, PARTS, SPEED_PARTS

NAME = "minimax"
FLAG = "--plugin"
VARIABLE = "MINIMAX_PLUGIN"
SCRATCH_VARIABLE = "MINIMAX_PLUGIN_SCRATCH_MIB"
OVERRIDE_VARIABLE = "MINIMAX_PLUGIN_ALLOW_WRONG_SWIGLU"
DISABLE_VARIABLE = "MINIMAX_PLUGIN_DISABLE"
TIMEOUT_VARIABLE = "MINIMAX_PLUGIN_RANK_TIMEOUT"
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Choice:
    named: tuple[str, ...] = ()
    """Parts asked for by name, which may not fall back. If empty, the default parts run where they can."""

    @property
    def parts(self) -> tuple[str, ...]:
        return self.named or DEFAULT_PARTS

    def __str__(self) -> str:
        return f"{NAME}:{','.join(self.named)}" if self.named else NAME


def parse(text: str) -> Choice:
    """Read `minimax` or `minimax:router,swiglu`."""
    name, colon, listed = (piece.strip() for piece in str(text).lower().partition(":"))
    if name != NAME:
        raise ValueError(f"unknown plugin {name!r}; the only one is {NAME!r}, or {NAME}:PART,PART")
    named = {part.strip() for part in listed.split(",")} if colon else set()
    for part in sorted(named - set(PARTS)):
        raise ValueError(f"unknown part {part!r} of plugin {NAME}; its parts are {', '.join(PARTS)}")
    return Choice(tuple(part for part in PARTS if part in named))


def from_environment() -> Choice | None:
    text = os.environ.get(VARIABLE, "").strip().lower()
    if text in _NO:
        return None
    try:
        return Choice() if text in _YES else parse(text)
    except ValueError as error:
        raise ValueError(f"{VARIABLE} must be 1, 0 or a value of {FLAG}: {error}") from None


def disabled() -> tuple[str, ...]:
    """The parts that are switched off, whatever the flag says. `all` does not include `swiglu`."""
    text = os.environ.get(DISABLE_VARIABLE, "").strip().lower()
    if text in _NO:
        return ()
    names = [",".join(SPEED_PARTS) if name.strip() in (*_YES, "all") else name for name in text.split(",")]
    try:
        return parse(f"{NAME}:{','.join(names)}").named
    except ValueError as error:
        raise ValueError(f"{DISABLE_VARIABLE} must be 1, all, 0 or a list of parts: {error}") from None


def all_disabled() -> bool:
    """Whether the operator is rolling back, so that the engine must start even where the plugin cannot."""
    return set(SPEED_PARTS) <= set(disabled())


def seems_asked_for() -> bool:
    """A guess from `sys.argv`, so that a failure to hook the engine's parser can still stop the start."""
    return from_environment() is not None or any(arg.partition("=")[0] == FLAG for arg in sys.argv)


def add_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--plugin`. Unless it is given, the parsed arguments have no such attribute."""

    def checked(text: str) -> str:
        try:
            return str(parse(text))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    with contextlib.suppress(argparse.ArgumentError):  # Engines fill some parsers more than once.
        parser.add_argument(
            FLAG,
            type=checked,
            default=argparse.SUPPRESS,
            metavar=f"{NAME}[:PART,...]",
            help=f"Serve MiniMax-M2 and M3 on minimax_plugin's kernels. Its parts are {', '.join(PARTS)}.",
        )


def with_flag(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    add_flag(parser)
    return original(parser, *args, **kwargs)


def from_arguments(args: argparse.Namespace) -> Choice | None:
    text = getattr(args, FLAG.lstrip("-"), None)
    return None if text is None else parse(text)


def scratch_limit(default: int = SCRATCH_BYTES) -> int:
    """The limit, in bytes, on the indexer's scores, and on partial results of the attention or experts."""
    text = os.environ.get(SCRATCH_VARIABLE)
    return as_int(SCRATCH_VARIABLE, text, 1, 4096) * 2**20 if text else default


def rank_timeout() -> int:
    """How many seconds a worker waits for the other ranks to confirm that they have the plugin."""
    return as_int(TIMEOUT_VARIABLE, os.environ.get(TIMEOUT_VARIABLE) or 120, 1, 86_400)


def allows_wrong_swiglu() -> bool:
    text = os.environ.get(OVERRIDE_VARIABLE, "").strip().lower()
    if text not in (*_YES, *_NO):
        raise ValueError(f"{OVERRIDE_VARIABLE} must be 1 or 0, got {text!r}")
    return text in _YES
