"""The attention's self-test, on pages of its own that are laid out as the engine's are."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from ... import reference
from ...common.batch import Requests
from ...common.layout import BlockIds, Layout
from ...common.limits import ATTENTION_SCRATCH_BYTES, BLOCK_SIZE, HEAD_DIM, MAX_TOP_K
from ...reference.order import ascending, choose
from ...runtime.op import signature
from ..sparse_attention import FP8, SparseAttentionPlan
from . import steps
from .base import Case, Draw, Expected, SelfTest, name_of

ROUNDINGS = 2
"""The error allowed, in units of the last place. A lost or wrong block gives ten times as much."""
GPU_COPIES = 32
"""The copies of a prefill that make it large enough for each program to take several unsplit tiles."""
WIDEST_STRIDE = 2**21
"""An engine may interleave all layers' pages, with huge strides. The test's own pages close such gaps."""

Strides = tuple[int, ...]
_WARMED = set[Hashable]()
"""Every layer asks for the warm-up, and most have the same pages."""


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
    """The dtypes of `seq_lens` in a decode. A prefill's is int32."""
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

    def warm(self, *pages: torch.Tensor) -> None:
        """Compile for an engine's key and value pages, whose strides may pick other variants than ours."""
        if self.on_gpu and (key := (self, *map(signature, pages))) not in _WARMED:
            with torch.device("cpu"), torch.no_grad():
                for case in self.cases(Draw(), pages):
                    case.run()
            _WARMED.add(key)

    def cases(self, draw: Draw, engines_pages: Sequence[torch.Tensor] = ()) -> Iterator[Case]:
        """With an engine's pages, every request has length 0, so that nothing reads them."""
        shape = (steps.PAGES, self.kv_heads, BLOCK_SIZE, HEAD_DIM)
        keys, values = (steps.pages(draw.around_zero(4, *shape) / 2) for _ in range(2))
        caches = engines_pages or (
            self._laid_out(keys, self.key_strides),
            self._laid_out(values, self.value_strides),
        )
        for phase, step, runs in self._steps(draw):
            if engines_pages:
                step = step._replace(lengths=step.lengths * 0)
            query, ids = draw.around_zero(4, step.tokens, self.heads, HEAD_DIM) / 2, self._choose(draw, step)
            expected = cache(partial(self._expected, phase, step, query, keys, values, ids))
            for copies, dtype in runs:
                requests = step.requests(self.device, copies, dtype, self.slot_table)
                requests = requests._replace(max_query_len=None if phase == "prefill" else step.each)
                inputs = (query.repeat(copies, 1, 1).to(self.query), ids.repeat(copies, 1, 1))
                yield Case(partial(self._attend, requests, caches, *inputs), expected)

    @property
    def _scales(self) -> dict[str, Any]:
        return {"k_scale": 0.5, "v_scale": 2.0} if self.cache == FP8 else {}

    def _attend(
        self, requests: Requests, caches: Sequence[torch.Tensor], query: torch.Tensor, ids: torch.Tensor
    ) -> list[torch.Tensor]:
        ids = BlockIds(ids, Layout.TOKEN_MAJOR).view(self.layout).contiguous().to(self.device)
        out, (keys, values) = torch.full_like(query, torch.nan).to(self.device), caches
        inputs = (query.to(self.device), keys, values, BlockIds(ids, self.layout))
        return [SparseAttentionPlan(requests).run(*inputs, out=out, scratch=self.scratch, **self._scales)]

    def _expected(self, phase: str, step: steps.Step, *tensors: torch.Tensor) -> list[Expected]:
        query, keys, values, ids = tensors
        blocks, requests = BlockIds(ids, Layout.TOKEN_MAJOR), step.requests()._asdict()
        result = reference.sparse_attention(query, keys, values, blocks, **requests, **self._scales)
        return [Expected(f"the results of {phase}", result, ROUNDINGS * torch.finfo(self.query).eps)]

    def _steps(self, draw: Draw) -> Iterator[tuple[str, steps.Step, list[tuple[int, torch.dtype]]]]:
        """Each step with its runs: how many copies of it, and the dtype of the lengths."""
        from ...kernels.attention.configs import MAX_DRAFT_LEN, MAX_SPLIT_KV_DRAFTS

        width, on_gpu = 2 * MAX_TOP_K, self.on_gpu
        for phase, each in (("decode", 1), ("verification", 2)):
            step = steps.Step.draw(draw, (self.top_k + 4, 0, 2), each, width)
            sizes = (1, MAX_SPLIT_KV_DRAFTS // step.tokens + 1) if on_gpu and each > 1 else (1,)
            yield phase, step, list(itertools.product(sizes, self.length_dtypes))
        # The long request's choices scatter, so its tiles overflow. The short one's are all alike.
        step = steps.Step.draw(
            draw, (width - 32 if on_gpu else self.top_k + 4, 0, 3), MAX_DRAFT_LEN + 3, width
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
