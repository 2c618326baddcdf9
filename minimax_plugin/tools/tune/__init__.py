"""`minimax-plugin tune`: time our kernels beside the engine's on this GPU, and write its tuned file."""

import argparse

from ..arguments import MAX_COUNT, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if all was timed, 1 if the file lacks a part, 2 if nothing was written."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a config file or a name, as for check; no weights are read")
    add("--engine", choices=("vllm", "sglang"), type=str.lower, required=True)
    add("--tp", type=at_least(1, MAX_COUNT), default=1, metavar="N", help="tensor-parallel ranks")
    add("--ep", type=at_least(1, MAX_COUNT), default=1, metavar="N", help="expert-parallel ranks")
