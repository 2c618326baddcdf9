"""The arguments of `minimax-plugin compare`. The rest is imported only when it runs."""

import argparse
from pathlib import Path

from ..arguments import KEY_FLAG, MAX_PROMPT_TOKENS, add_answer_timeout, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if the plugin's drift is within the limit, 1 if it is not, and 2 if there is no "
        "verdict. A slower or faster timing does not change it."
    )
    add = parser.add_argument
    add("stock", metavar="STOCK_URL", help="a server without the plugin, such as http://127.0.0.1:8000")
    add("plugin", metavar="PLUGIN_URL", help="the same model and flags, with the plugin")
    add("--model", metavar="NAME", help="the model to ask for, if a server lists several or none")
    add(KEY_FLAG, metavar="NAME", help="the environment variable that holds both servers' key")
    for side in ("stock", "plugin"):
        add(f"--{side}-api-key-env", metavar="NAME", help=f"the same, for the {side} server alone")
    prompts = parser.add_mutually_exclusive_group().add_argument
    prompts("--prompts", type=Path, metavar="FILE", help="your prompts, one per line, in .txt or .jsonl")
    prompts(
        "--longest",
        type=at_least(1, MAX_PROMPT_TOKENS),
        metavar="TOKENS",
        help="the longest built-in prompt; default: 32,768, or what the context allows",
    )
    add("--rounds", type=at_least(2, 1000), default=8, metavar="N", help="rounds per timing; default: 8")
    add("--concurrency", type=at_least(1, 256), default=8, metavar="N", help="requests per batch; default: 8")
    add_answer_timeout(parser)
    add("--json", action="store_true", help="print the results and the log-probabilities as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the results into a new .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    from .main import main

    return main(args)
