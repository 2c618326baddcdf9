"""`minimax-plugin check`: what a checkpoint asks for, and what would go wrong. It imports no torch."""

import argparse
import json
from typing import Any

from ..arguments import MOST, at_least
from . import stacks

Findings = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if it can be served, 1 if wrongly or not at all, 2 if it is unreadable."
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder, a config file, or a name: M2.5, MiniMaxAI/MiniMax-M3")
    add("--engine", choices=tuple(stacks.ENGINES), type=str.lower, help="default: either will do")
    add(
        "--engine-version", metavar="VERSION", help="of --engine; default: the installed one, if there is one"
    )
    add("--gpu", metavar="GPU", help="such as 8xH200, B200 or sm_90; default: Hopper or Blackwell will do")
    add(
        "--tp",
        type=at_least(1, MOST),
        metavar="N",
        help="tensor-parallel ranks; default: the count in --gpu, or 1",
    )
    add("--ep", type=at_least(1, MOST), default=1, metavar="N", help="expert-parallel ranks")
    add("--pp", type=at_least(1, MOST), default=1, metavar="N", help="pipeline stages")
    add("--kv-cache-dtype", choices=tuple(stacks.KV_CACHE_DTYPES), type=str.lower, default="auto")
    add("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    from .text import render

    findings, servers = check(
        args.path, args.engine, args.tp, args.ep, args.gpu, args.engine_version, args.pp, args.kv_cache_dtype
    )
    print(json.dumps(findings, indent=2) if args.json else render(findings, servers))
    return 0 if servers else 1


def check(
    path: str,
    engine: str | None,
    tp: int | None,
    ep: int = 1,
    gpu: str | None = None,
    version: str | None = None,
    pp: int = 1,
    kv_cache_dtype: str = "auto",
) -> tuple[Findings, list[str]]:
    """The findings, and the engines (of `engine`, or else of both) that would serve the model rightly."""
    from .findings import findings_for

    findings = findings_for(path, stacks.in_question(engine, version, gpu, tp, ep, pp, kv_cache_dtype))
    return findings, list(dict.fromkeys(server["engine"] for server in findings["servers"]))
