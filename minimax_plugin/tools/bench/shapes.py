"""The benchmark's shapes. One index head is a rank of four-way tensor parallelism."""

import itertools
from collections.abc import Callable, Iterator

import torch

from .attending import DRAFTS, REAL, SCATTERED, Attending
from .gating import Gating
from .problems import FP8, Indexing, Routing, Selection, short

Problem = Routing | Selection | Indexing | Attending
K, M = 2**10, 2**20
DTYPES = (torch.bfloat16, FP8)


def router() -> Iterator[Problem]:
    for model in ("M2", "M3"):
        for tokens in (1, 64, 512, 8 * K):
            yield Routing(model, tokens)


def gate() -> Iterator[Problem]:
    """SGLang rounds M3's gate to bf16."""
    for model, dtype in (("M2", torch.float32), ("M3", torch.float32), ("M3", torch.bfloat16)):
        for tokens in (1, 16, 64, 256, 2 * K, 8 * K):
            yield Gating(model, tokens, dtype)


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


def attention() -> Iterator[Problem]:
    """Named by heads, new tokens and context; or for a decode, of 16 heads, by requests x tokens."""
    real = [(8 * K, 8 * K), (8 * K, 128 * K), (8 * K, M), (512, 128 * K)]
    mixed = [*[(1, 20_000)] * 15, (1500, 6000), (500, 100_000)]
    for dtype in DTYPES:
        for kind, noise, shapes in (("real", REAL, real), ("scattered", SCATTERED, real[1::2])):
            for heads, (new, context) in itertools.product((16, 8), shapes):
                yield Attending(
                    f"{heads},{short(new)},{short(context)} {kind}", dtype, heads, [(new, context)], noise
                )
        yield Attending("8,2K,mixed real", dtype, 8, mixed, REAL)
        for requests, tokens in ((1, 1), (1, 4), (4, 4), (16, 1), (16, 4), (64, 1), (64, 4)):
            yield Attending(
                f"decode {requests}x{tokens}", dtype, 16, [(tokens, 8 * K - 40)] * requests, DRAFTS
            )


SUITES: dict[str, Callable[[], Iterator[Problem]]] = {
    "router": router,
    "decode": decode,
    "prefill": prefill,
    "topk": topk,
    "attention": attention,
    "gate": gate,
}
