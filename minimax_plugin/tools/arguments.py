"""Arguments and argument types that several commands share."""

import argparse
import os
from collections.abc import Callable

from . import secrets
from .errors import CannotRun

ENGINES = ("vllm", "sglang", "transformers")
ANSWER_SECONDS = 180
MAX_COUNT = 10**9
"""The largest value of any count or timeout. Far more seconds than this would overflow a timer."""
MAX_PROMPT_TOKENS = 2**18
"""The log-probabilities of a longer prompt may not fit the limit on a reply's size."""
KEY_FLAG = "--api-key-env"
"""An API key is sent only to a server that the user named it for, with a flag."""


def at_least(low: int, high: int | None = None) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < low:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {low}, got {text!r}")
        if high is not None and int(text) > high:
            raise argparse.ArgumentTypeError(f"must be at most {high:,}, got {text!r}")
        return int(text)

    return whole_number


def add_answer_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--answer-timeout",
        type=at_least(1, MAX_COUNT),
        default=ANSWER_SECONDS,
        metavar="SECONDS",
        help=f"the time allowed for each reply; default: {ANSWER_SECONDS}",
    )


def read_key(variable: str | None, flag: str = KEY_FLAG) -> str | None:
    """The key in the environment variable that the user named with `flag`, if they named one."""
    if variable is None:
        return None
    value = os.environ.get(variable, "").strip()
    if not value:  # The message leaves out what was typed, which may be the key itself.
        raise CannotRun(f"{flag} takes the name of a variable that holds the key; that one is unset or empty")
    secrets.remember({"key": value}, ())
    if not (value.isascii() and value.isprintable()):
        raise CannotRun(f"{variable} holds characters that no key has")
    return value
