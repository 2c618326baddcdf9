"""The arguments of `minimax-plugin smoke`. The rest is imported only when it runs."""

import argparse

from ...engines.core import options
from ...engines.core.parts import PARTS
from ..arguments import ENGINES, KEY_FLAG, MAX_COUNT, add_answer_timeout, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Arguments after -- go to the engine. Exits with 1 if a check failed, 2 if it could not run."
    )
    count = at_least(1, MAX_COUNT)
    add = parser.add_argument
    add("recipe", nargs="?", metavar="RECIPE", help="a file, or a name from --list; default: the tiny M3")
    add("--list", action="store_true", help="show the recipes that come with the package")
    add("--model", help="m2, m3 or a folder; replaces a recipe's model; with --url, the served name")
    add("--context", type=count, metavar="TOKENS", help="the context length, if the server does not state it")
    add("--untrained", action="store_true", help="skip the checks that need a trained model")
    add("--require", type=_parts, metavar="PART,...", help="fail unless exactly these parts run; or none")
    add("--workers", type=count, metavar="N", help="fail unless exactly this many workers report")
    add_answer_timeout(parser)
    add("--json", action="store_true", help="print the results as JSON")
    add = parser.add_argument_group("starting a server").add_argument
    add("--engine", choices=ENGINES, type=str.lower, help="default: vllm with a GPU, else transformers")
    add(
        "--timeout",
        type=count,
        metavar="SECONDS",
        help="the time allowed to start; default: the recipe's, or 900",
    )
    add("--head", metavar="ADDRESS", help="the first node, for a recipe with several")
    add("--node-rank", type=at_least(0), default=0, metavar="N", help="this node's number, from 0")
    add("--dry-run", action="store_true", help="print the command and start nothing")
    options.add_flag(parser)
    add = parser.add_argument_group("a server that is already up").add_argument
    add("--url", help="such as http://127.0.0.1:8000")
    add(KEY_FLAG, metavar="NAME", help="the environment variable that holds its key")
    add("--status-dir", metavar="DIR", help="the folder of its workers' status files")


def _parts(text: str) -> frozenset[str]:
    names = frozenset(text.lower().removeprefix(f"{options.NAME}:").replace(",", " ").split())
    if names == {"none"}:
        return frozenset()
    if not names or names - set(PARTS):
        raise argparse.ArgumentTypeError(f"must be none, or some of {', '.join(PARTS)}; got {text!r}")
    return names


def run(args: argparse.Namespace) -> int:
    from .main import main

    return main(args)
