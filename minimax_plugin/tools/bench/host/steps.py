"""A mixed step of an M3 rank: fifteen decodes and one prefill of about 300 tokens, each on a 4K context."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from ....common.limits import BLOCK_SIZE
from ..problems import DIM

LAYERS = 57
DECODES = 15
CONTEXT = 4096
PAGES = 40
"""For each request."""
HEADS = 8
WIDTH, EXPERTS, TOP_K, SCALE = 6144, 128, 4, 2.0


class MixedStep(NamedTuple):
    new: int
    """The prefill's tokens, which follow the decodes'."""
    max_seq_len: int
    query: torch.Tensor
    """The indexer's queries."""
    table: torch.Tensor
    seq_lens: torch.Tensor
    query_start: torch.Tensor
    logits: torch.Tensor
    heads: torch.Tensor
    """The attention's queries."""
    hidden: torch.Tensor


Runner = Callable[[MixedStep, bool], AbstractContextManager[Callable[[int], object]]]
"""Given a step and whether the plugin is on, it yields a function that runs the layer with a given number."""


def mixed_step(index: int, device: str) -> MixedStep:
    new = 300 + index
    return MixedStep(
        new,
        CONTEXT + new,
        torch.randn(DECODES + new, 1, DIM, dtype=torch.bfloat16, device=device),
        torch.arange(PAGES, dtype=torch.int32, device=device).repeat(DECODES + 1, 1),
        torch.tensor([CONTEXT + 1] * DECODES + [CONTEXT + new], dtype=torch.int32, device=device),
        torch.tensor([*range(DECODES + 1), DECODES + new], dtype=torch.int32, device=device),
        torch.randn(DECODES + new, EXPERTS, device=device),
        torch.randn(DECODES + new, HEADS, DIM, dtype=torch.bfloat16, device=device),
        torch.randn(DECODES + new, WIDTH, dtype=torch.bfloat16, device=device),
    )


def key_caches(device: str) -> list[torch.Tensor]:
    return [torch.randn(PAGES, BLOCK_SIZE, DIM, dtype=torch.bfloat16, device=device) for _ in range(LAYERS)]
