"""The benchmark's shapes. One index head is a rank of four-way tensor parallelism."""

from collections.abc import Callable, Iterator

import torch

from .problems import FP8, Indexing, Problem, Routing, Selection, short

K, M = 2**10, 2**20
DTYPES = (torch.bfloat16, FP8)


def router() -> Iterator[Problem]:
    for model in ("M2", "M3"):
        for tokens in (1, 64, 512, 8 * K):
            yield Routing(model, tokens)


def decode() -> Iterator[Problem]:
    """Named by heads, requests and context."""
    even = [
        (1, 1, 2 * K),
        (1, 1, 16 * K),
        (1, 1, 128 * K),
        (1, 1, M),
        (1, 16, 16 * K),
        (1, 16, 128 * K),
        (4, 1, 128 * K),
    ]
    mixed = [
        (1, context)
        for context in (512 * K, 100_000, 33_333, 9000, 2500, 700, 20_000, 5000)
        for _ in range(2)
    ]
    for dtype in DTYPES:
        for heads, requests, context in even:
            yield Indexing(f"{heads},{requests},{short(context)}", dtype, heads, [(1, context)] * requests)
        yield Indexing("1,1,128K verify 4", dtype, 1, [(4, 128 * K)])
        yield Indexing("1,16,128K 90% shared", dtype, 1, [(1, 128 * K)] * 16, shared=0.9)
        yield Indexing("1,16,mixed", dtype, 1, mixed)


def prefill() -> Iterator[Problem]:
    """Named by heads, new tokens and context."""
    even = [(1, 8 * K, 8 * K), (1, 512, 128 * K), (1, 8 * K, 128 * K), (1, 8 * K, M), (4, 8 * K, 128 * K)]
    mixed = [(4000, 100_000), (2500, 2500), (1000, 30_000), (500, 250_000), (150, 9000), (42, 700)]
    for dtype in DTYPES:
        for heads, new, context in even:
            yield Indexing(f"{heads},{short(new)},{short(context)}", dtype, heads, [(new, context)])
        yield Indexing("1,8K,mixed", dtype, 1, mixed)


def topk() -> Iterator[Problem]:
    """Named by rows, columns and k."""
    for rows, columns in ((8, K), (64, 8 * K), (128 * K, K), (32 * K, 4 * K)):
        yield Selection(rows, columns, 16)
    for rows, columns in ((1, 128 * K), (1, M), (16, 32 * K), (64, 128 * K), (4 * K, 32 * K)):
        yield Selection(rows, columns, 2048)
    yield Selection(2 * K, 128 * K, 512)
    for rows, columns in ((1, M), (4 * K, 32 * K)):
        for kind in ("equal", "close"):
            yield Selection(rows, columns, 2048, kind)


SUITES: dict[str, Callable[[], Iterator[Problem]]] = {
    "router": router,
    "decode": decode,
    "prefill": prefill,
    "topk": topk,
}
