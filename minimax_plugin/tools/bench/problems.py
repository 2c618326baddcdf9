"""What is timed: the inputs for each shape, its minimum work, and the check that an output must pass."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch

from ... import reference
from ...common.limits import BLOCK_SIZE
from .timing import MAX_CALLS

FP8 = torch.float8_e4m3fn
DIM = 128
TOP_BLOCKS = 16
MAX_CONTEXT = 2**20
ROTATED_BYTES = 2**28
"""Decode cycles through this much of the cache, as a model's layers do, so that it does not run from L2."""
CHECKED_ROWS = 32

Calls = list[Callable[[], object]]


@dataclass(frozen=True)
class Work:
    """The minimum work of any kernel for a problem."""

    bytes_moved: float
    operations: float = 0.0
    dtype: torch.dtype = torch.bfloat16


def short(count: int) -> str:
    if count % 2**20 == 0:
        return f"{count // 2**20}M"
    return f"{count // 1024}K" if count % 1024 == 0 else str(count)


@dataclass
class RouterProblem:
    model: str
    tokens: int

    def __post_init__(self) -> None:
        self.experts, self.top_k, self.scale = (256, 8, 1.0) if self.model == "M2" else (128, 4, 2.0)
        self.label = f"{self.model} {short(self.tokens)}"
        self.work = Work(self.tokens * (self.experts * 4 + self.top_k * 8))

    @cached_property
    def logits(self) -> torch.Tensor:
        return torch.randn(self.tokens, self.experts, device="cuda")

    @cached_property
    def bias(self) -> torch.Tensor:
        return torch.randn(self.experts, device="cuda") * 0.1

    def accepts(self, output: tuple[torch.Tensor, torch.Tensor], tolerance: float = 1e-5) -> bool:
        weights, ids = output[0], output[1].long()
        scores = reference.expert_scores(self.logits, "sigmoid")
        biased, chosen = scores + self.bias, scores.gather(1, ids)
        best = biased.topk(self.top_k).values
        return torch.allclose(
            biased.gather(1, ids).sort(descending=True).values, best, rtol=tolerance
        ) and torch.allclose(weights, chosen / chosen.sum(1, keepdim=True) * self.scale, rtol=10 * tolerance)


@dataclass
class TopkProblem:
    """Scores are `random`, all `equal`, or `close`: each one bit above the one before."""

    rows: int
    columns: int
    k: int
    kind: str = "random"

    def __post_init__(self) -> None:
        self.label = f"{short(self.rows)},{short(self.columns)},{self.k} {self.kind}".removesuffix(" random")
        self.work = Work(self.rows * self.columns * 4)

    @cached_property
    def scores(self) -> torch.Tensor:
        if self.kind == "random":
            return torch.randn(self.rows, self.columns, device="cuda")
        step = 2.0**-23 if self.kind == "close" else 0.0
        return (1 + step * torch.arange(self.columns, device="cuda")).repeat(self.rows, 1)

    def accepts(self, output: torch.Tensor) -> bool:
        ids = output.long().clamp(0, self.columns - 1)
        chosen = self.scores.gather(1, ids).sort(descending=True).values
        return bool(ids.sort().values.diff().all()) and torch.equal(chosen, self.scores.topk(self.k).values)


@dataclass
class PagedProblem:
    """A batch on a paged cache of `dtype`. `requests` are pairs of new tokens and context length."""

    name: str
    dtype: torch.dtype
    heads: int
    requests: list[tuple[int, int]]
    shared: float = 0.0
    """The fraction of their pages that the requests have in common, as a prefix."""
    page_shape: ClassVar[tuple[int, ...]]

    def __post_init__(self) -> None:
        self.label = f"{'fp8' if self.dtype == FP8 else 'bf16'} {self.name}"
        self.max_query_len, self.max_seq_len = (max(column) for column in zip(*self.requests, strict=True))
        self.decode = self.max_query_len <= 8
        self._blocks = [-(-context // BLOCK_SIZE) for _, context in self.requests]
        self._common = int(self.shared * min(self._blocks))
        self._pages = self._common + sum(count - self._common for count in self._blocks)
        self._page_bytes = math.prod(self.page_shape) * self.dtype.itemsize

    def _pages_read(self) -> int:
        return self._pages

    @cached_property
    def cache(self) -> torch.Tensor:
        """For decode, it has several copies of the batch's pages. See `ROTATED_BYTES`."""
        copies = math.ceil(ROTATED_BYTES / (self._pages_read() * self._page_bytes)) if self.decode else 1
        shape = (min(MAX_CALLS, copies) * self._pages, *self.page_shape)
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(self.dtype)

    @cached_property
    def tables(self) -> list[torch.Tensor]:
        """One block table for each copy, as wide as the live context."""
        tables = []
        for pages in torch.randperm(len(self.cache)).split(self._pages):
            common, *own = pages.split([self._common, *(count - self._common for count in self._blocks)])
            rows = [torch.cat([common, part]) for part in own]
            tables.append(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).int().cuda())
        return tables

    @cached_property
    def seq_lens(self) -> torch.Tensor:
        return torch.tensor([context for _, context in self.requests], dtype=torch.int32, device="cuda")

    @cached_property
    def query_start(self) -> torch.Tensor:
        starts = [0, *itertools.accumulate(new for new, _ in self.requests)]
        return torch.tensor(starts, dtype=torch.int32, device="cuda")

    @cached_property
    def positions(self) -> torch.Tensor:
        each = [torch.arange(context - new, context) for new, context in self.requests]
        return torch.cat(each).int().cuda()


class IndexerProblem(PagedProblem):
    page_shape = (BLOCK_SIZE, DIM)

    @property
    def work(self) -> Work:
        pairs = sum(new * (context - new / 2) for new, context in self.requests)
        return Work(self._pages * self._page_bytes, 2 * pairs * self.heads * DIM, self.dtype)

    @cached_property
    def query(self) -> torch.Tensor:
        """It is followed by spare rows, because FlashInfer reads past the end."""
        tokens = sum(new for new, _ in self.requests)
        return torch.randn(tokens + BLOCK_SIZE, self.heads, DIM, device="cuda").to(self.dtype)[:tokens]

    @cached_property
    def padded_tables(self) -> list[torch.Tensor]:
        """Padded to the maximum context, as in a server's CUDA graph."""
        spare = MAX_CONTEXT // BLOCK_SIZE - max(self._blocks)
        return [torch.nn.functional.pad(table, (0, spare)) for table in self.tables]

    @cached_property
    def _expected(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Some of each request's tokens, with their scores on the first table. Forced blocks score inf."""
        samples = []
        for request, (start, end) in enumerate(itertools.pairwise(self.query_start.tolist())):
            tokens = torch.linspace(start, end - 1, min(CHECKED_ROWS, end - start), device="cuda").long()
            pages = self.cache[self.tables[0][request, : self._blocks[request]]]
            scores = reference.block_scores(self.query[tokens], pages, self.positions[tokens])
            local = (self.positions[tokens] // BLOCK_SIZE).long()[:, None, None].expand(-1, self.heads, 1)
            scores = scores.nan_to_num(-1e9).scatter(2, local, torch.inf)
            samples.append((tokens, torch.nn.functional.pad(scores, (0, TOP_BLOCKS), value=-1e9)))
        return samples

    def accepts(self, output: torch.Tensor) -> bool:
        """`output` is token-major. A token's blocks may be in any order."""
        for tokens, scores in self._expected:
            ids, best = output[tokens].long(), scores.topk(TOP_BLOCKS).values
            chosen = scores.gather(2, ids.clamp(0, scores.shape[2] - 1)).masked_fill(ids < 0, -1e9)
            tolerance = 4e-3 if self.dtype == FP8 else 2e-5
            if not torch.allclose(chosen.sort(descending=True).values, best, rtol=tolerance):
                return False
        return True
