"""Arguments and argument types that several commands share."""

import argparse
from collections.abc import Callable

ENGINES = ("vllm", "sglang", "transformers")
ANSWER_SECONDS = 180
MAX_COUNT = 10**9
"""The largest value of any count or timeout. Far more seconds than this would overflow a timer."""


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
