"""What the commands' arguments have in common."""

import argparse
from collections.abc import Callable

ENGINES = ("vllm", "sglang", "transformers")
ANSWER_SECONDS = 180
MOST = 10**9
"""Of any count. More seconds than that overflow a timer."""


def at_least(low: int, most: int | None = None) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < low:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {low}, got {text!r}")
        if most is not None and int(text) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most:,}, got {text!r}")
        return int(text)

    return whole_number


def add_answer_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--answer-timeout",
        type=at_least(1, MOST),
        default=ANSWER_SECONDS,
        metavar="SECONDS",
        help=f"for each reply; default: {ANSWER_SECONDS}",
    )
