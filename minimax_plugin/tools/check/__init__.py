"""`minimax-plugin check`: what a checkpoint asks for, and what would go wrong. It imports no torch."""

import argparse
import json

from ..arguments import MAX_COUNT, at_least
from . import stacks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if it can be served, 1 if wrongly or not at all, 2 if it is unreadable."
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder, a config file, or a name: M2.5, MiniMaxAI/MiniMax-M3")
    add("--engine", choices=tuple(stacks.ENGINES), type=str.lower, help="default: both are checked")
    add("--engine-version", metavar="VERSION", help="of --engine; default: the installed one")
    add("--gpu", metavar="GPU", help="such as 8xH200, B200 or sm_90; default: Hopper and Blackwell")
    add(
        "--tp", type=at_least(1, MAX_COUNT), metavar="N", help="tensor-parallel ranks; default: --gpu's count"
    )
    add("--ep", type=at_least(1, MAX_COUNT), default=1, metavar="N", help="expert-parallel ranks")
    add("--pp", type=at_least(1, MAX_COUNT), default=1, metavar="N", help="pipeline stages")
    add("--kv-cache-dtype", choices=stacks.KV_CACHE_DTYPES, type=str.lower, default="auto")
    add("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    from .findings import findings_for
    from .text import render

    names = ("engine", "engine_version", "gpu", "tp", "ep", "pp", "kv_cache_dtype")
    findings = findings_for(args.path, stacks.candidates(**{name: getattr(args, name) for name in names}))
    print(json.dumps(findings, indent=2) if args.json else render(findings))
    return 0 if findings["servers"] else 1
