"""The attention's self-test, on pages of its own that are laid out as the engine's are."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import reference
from ...common.layout import BlockIds, Layout
from ...common.limits import ATTENTION_SCRATCH_BYTES, BLOCK_SIZE, HEAD_DIM, MAX_TOP_K
from ...reference.order import ascending, choose
from ..sparse_attention import FP8, SparseAttentionPlan, warm_sparse_attention
from . import steps
from .base import Draw, Pair, SelfTest, name_of

ROUNDINGS = 2
"""The error allowed, in units of the last place. A lost or wrong block gives ten times as much."""
GPU_COPIES = 32
"""Of a prefill, so that no tile is split and each program takes several."""
WIDEST_STRIDE = 2**21
"""A cache can put all layers in a page, or all pages under a head. Such gaps are closed."""

Strides = tuple[int, ...]


@dataclass(frozen=True)
class SparseAttention(SelfTest):
    heads: int
    kv_heads: int
    top_k: int
    query: torch.dtype
    cache: torch.dtype
    key_strides: Strides
    value_strides: Strides
    layout: Layout = Layout.TOKEN_MAJOR
    length_dtypes: tuple[torch.dtype, ...] = (torch.int32,)
    """A decode's."""
    slot_table: bool = False
    scratch: int = ATTENTION_SCRATCH_BYTES

    @classmethod
    def like(
        cls, keys: torch.Tensor, values: torch.Tensor, heads: int, top_k: int, query: torch.dtype, **rest: Any
    ) -> "SparseAttention":
        """For an engine's pages, which are neither read nor kept."""
        strides = (_without_gaps(keys), _without_gaps(values))
        return cls(keys.device, heads, keys.shape[1], top_k, query, keys.dtype, *strides, **rest)

    def __str__(self) -> str:
        dtypes = f"{name_of(self.query)} queries, {name_of(self.cache)} cache"
        return f"{self.heads} heads on {self.kv_heads}, {dtypes}"

    def warm(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """An engine's pages may be given: every request has length 0."""
        warm_sparse_attention(
            keys.new_zeros((1, self.heads, HEAD_DIM), dtype=self.query),
            keys,
            values,
            self.top_k,
            self.length_dtypes,
            slot_table=self.slot_table,
            scratch=self.scratch,
        )

    def pairs(self, draw: Draw) -> Iterator[Pair]:
        shape = (steps.PAGES, self.kv_heads, BLOCK_SIZE, HEAD_DIM)
        keys, values = (steps.pages(draw.around_zero(4, *shape) / 2) for _ in range(2))
        caches = (self._laid_out(keys, self.key_strides), self._laid_out(values, self.value_strides))
        self.warm(*caches)
        scales: dict[str, Any] = {"k_scale": 0.5, "v_scale": 2.0} if self.cache == FP8 else {}
        for phase, step, runs in self._steps(draw):
            query, ids = draw.around_zero(4, step.tokens, self.heads, HEAD_DIM) / 2, self._choose(draw, step)
            expected = reference.sparse_attention(
                query, keys, values, BlockIds(ids, Layout.TOKEN_MAJOR), **step.requests()._asdict(), **scales
            )
            for copies, dtype in runs:
                requests = step.requests(self.device, copies, dtype, self.slot_table)
                requests = requests._replace(max_query_len=None if phase == "prefill" else step.each)
                queries = query.repeat(copies, 1, 1).to(self.query)
                blocks = BlockIds(ids.repeat(copies, 1, 1), Layout.TOKEN_MAJOR).view(self.layout).contiguous()
                result = SparseAttentionPlan(requests).run(
                    queries.to(self.device),
                    *caches,
                    BlockIds(blocks.to(self.device), self.layout),
                    out=torch.full_like(queries, torch.nan).to(self.device),
                    scratch=self.scratch,
                    **scales,
                )
                yield Pair(
                    f"the results of {phase}", result, expected, ROUNDINGS * torch.finfo(self.query).eps
                )

    def _steps(self, draw: Draw) -> Iterator[tuple[str, steps.Step, list[tuple[int, torch.dtype]]]]:
        """Each with its runs: how many copies, and the lengths' dtype."""
        from ...kernels.attention.configs import FEW_TOKENS, LONGEST_DRAFT

        width, on_gpu = 2 * MAX_TOP_K, self.on_gpu
        for phase, each in (("decode", 1), ("verification", 2)):
            step = steps.Step.draw(draw, (self.top_k + 4, 0, 2), each, width)
            sizes = (1, FEW_TOKENS // step.tokens + 1) if on_gpu and each > 1 else (1,)
            yield phase, step, list(itertools.product(sizes, self.length_dtypes))
        # A long request's choices are scattered, and a short one's are all alike.
        step = steps.Step.draw(
            draw, (width - 32 if on_gpu else self.top_k + 4, 0, 3), LONGEST_DRAFT + 3, width
        )
        yield "prefill", step, [(copies, torch.int32) for copies in (1, GPU_COPIES)[: 1 + on_gpu]]

    def _choose(self, draw: Draw, step: steps.Step) -> torch.Tensor:
        """A token's own block, and others at random."""
        own, block = (step.positions // BLOCK_SIZE)[:, None, None], torch.arange(step.table.shape[1])
        scores = draw.below(2**16, step.tokens, self.kv_heads, len(block)).masked_fill(block == own, 2**16)
        return ascending(choose(scores, (block <= own).expand_as(scores), self.top_k), self.top_k)

    def _laid_out(self, pages: torch.Tensor, strides: Strides) -> torch.Tensor:
        size = 1 + sum((length - 1) * stride for length, stride in zip(pages.shape, strides, strict=True))
        memory = torch.full((size,), torch.nan, dtype=self.cache)
        memory.as_strided(pages.shape, strides).copy_(pages)
        return memory.to(self.device).as_strided(pages.shape, strides)


def _without_gaps(pages: torch.Tensor) -> Strides:
    """Kernels are compiled for the strides within a head's page, and take the other two as arguments."""
    page, head, slot, dim = pages.stride()
    if max(page, head) > WIDEST_STRIDE:
        head = min(head, BLOCK_SIZE * slot)
        page = max(BLOCK_SIZE * slot, pages.shape[1] * head)
    return page, head, slot, dim
