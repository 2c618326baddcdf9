"""The benchmark's shapes. A rank of TP4 or TP8 has one index head."""

import itertools
from collections.abc import Iterator

import torch

from .attention import DRAFTS, REAL, SCATTERED, AttentionProblem
from .gate import GateProblem
from .problems import FP8, IndexerProblem, RouterProblem, TopkProblem, short

Problem = RouterProblem | TopkProblem | IndexerProblem | AttentionProblem
K, M = 2**10, 2**20
DTYPES = (torch.bfloat16, FP8)


def router() -> Iterator[Problem]:
    for model in ("M2", "M3"):
        for tokens in (1, 64, 512, 8 * K):
            yield RouterProblem(model, tokens)


def gate() -> Iterator[Problem]:
    """SGLang rounds M3's gate to bf16."""
    for model, dtype in (("M2", torch.float32), ("M3", torch.float32), ("M3", torch.bfloat16)):
        for tokens in (1, 16, 64, 256, 2 * K, 8 * K):
            yield GateProblem(model, tokens, dtype)


def decode() -> Iterator[Problem]:
    """Named by heads, requests and context."""
    single = [(1, 1, context) for context in (2 * K, 16 * K, 128 * K, M)]
    even = [*single, (1, 16, 16 * K), (1, 16, 128 * K), (4, 1, 128 * K)]
    contexts = (512 * K, 100_000, 33_333, 9000, 2500, 700, 20_000, 5000)
    mixed = [(1, context) for context in contexts for _ in range(2)]
    for dtype in DTYPES:
        for heads, requests, context in even:
            name = f"{heads},{requests},{short(context)}"
            yield IndexerProblem(name, dtype, heads, [(1, context)] * requests)
        yield IndexerProblem("1,1,128K verify 4", dtype, 1, [(4, 128 * K)])
        yield IndexerProblem("1,16,128K 90% shared", dtype, 1, [(1, 128 * K)] * 16, shared=0.9)
        yield IndexerProblem("1,16,mixed", dtype, 1, mixed)


def prefill() -> Iterator[Problem]:
    """Named by heads, new tokens and context."""
    even = [(1, 8 * K, 8 * K), (1, 512, 128 * K), (1, 8 * K, 128 * K), (1, 8 * K, M), (4, 8 * K, 128 * K)]
    mixed = [(4000, 100_000), (2500, 2500), (1000, 30_000), (500, 250_000), (150, 9000), (42, 700)]
    for dtype in DTYPES:
        for heads, new, context in even:
            yield IndexerProblem(f"{heads},{short(new)},{short(context)}", dtype, heads, [(new, context)])
        yield IndexerProblem("1,8K,mixed", dtype, 1, mixed)


def topk() -> Iterator[Problem]:
    """Named by rows, columns and k."""
    for rows, columns in ((8, K), (64, 8 * K), (128 * K, K), (32 * K, 4 * K)):
        yield TopkProblem(rows, columns, 16)
    for rows, columns in ((1, 128 * K), (1, M), (16, 32 * K), (64, 128 * K), (4 * K, 32 * K)):
        yield TopkProblem(rows, columns, 2048)
    yield TopkProblem(2 * K, 128 * K, 512)
    for rows, columns in ((1, M), (4 * K, 32 * K)):
        for kind in ("equal", "close"):
            yield TopkProblem(rows, columns, 2048, kind)


def attention() -> Iterator[Problem]:
    """Named by heads, new tokens and context. A decode has 16 heads, and is named requests x tokens."""
    real = [(8 * K, 8 * K), (8 * K, 128 * K), (8 * K, M), (512, 128 * K)]
    mixed = [*[(1, 20_000)] * 15, (1500, 6000), (500, 100_000)]
    for dtype in DTYPES:
        for kind, noise, shapes in (("real", REAL, real), ("scattered", SCATTERED, real[1::2])):
            for heads, (new, context) in itertools.product((16, 8), shapes):
                name = f"{heads},{short(new)},{short(context)} {kind}"
                yield AttentionProblem(name, dtype, heads, [(new, context)], noise=noise)
        yield AttentionProblem("8,2K,mixed real", dtype, 8, mixed)
        for requests, tokens in ((1, 1), (1, 4), (4, 4), (16, 1), (16, 4), (64, 1), (64, 4)):
            batch = [(tokens, 8 * K - 40)] * requests
            yield AttentionProblem(f"decode {requests}x{tokens}", dtype, 16, batch, noise=DRAFTS)


SUITES = {suite.__name__: suite for suite in (router, decode, prefill, topk, attention, gate)}
