"""What `bench attention` times: random caches and block choices, and the error against fp64."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ... import reference
from ...common.layout import BlockIds, Layout
from ...common.limits import BLOCK_SIZE
from .problems import DIM, TOP_BLOCKS, PagedProblem, Work

REAL, DRAFTS, SCATTERED = 0.14, 0.3, 1e3
"""How much noise a token adds to the block scores that it shares with its neighbours.

At `REAL`, four neighbouring tokens at 128K choose 22 different blocks, as on real weights.
"""
SHARED_RUN = 256
"""How many neighbouring tokens share their block scores."""
CHECKED_TOKENS = 16
MAX_ERROR = 0.05
"""Loose, because it only has to catch a wrong result. The error itself is reported."""


@dataclass
class AttentionProblem(PagedProblem):
    """On one KV head. As in vLLM, each token's key is followed by its value."""

    noise: float = REAL
    page_shape = (1, BLOCK_SIZE, 2 * DIM)

    def _pages_read(self) -> int:
        return len(self.requests) * TOP_BLOCKS

    @cached_property
    def work(self) -> Work:
        """Each chosen block is read once. The matmuls are in 16 bits, whatever the cache's dtype."""
        each = self.ids[:, 0].split([new for new, _ in self.requests])
        pages = sum(len(ids[ids >= 0].unique()) for ids in each)
        keys = ((self.ids[:, 0] >= 0).sum(1) - 1) * BLOCK_SIZE + self.positions % BLOCK_SIZE + 1
        return Work(pages * self._page_bytes + 2 * self.query.nbytes, 4 * int(keys.sum()) * self.heads * DIM)

    @cached_property
    def query(self) -> torch.Tensor:
        return torch.randn(len(self.positions), self.heads, DIM, dtype=torch.bfloat16, device="cuda")

    @cached_property
    def ids(self) -> torch.Tensor:
        """The chosen blocks, token-major."""
        rows = []
        for (new, context), blocks in zip(self.requests, self._blocks, strict=True):
            token = torch.arange(new, device="cuda")
            block = torch.arange(max(blocks, TOP_BLOCKS), device="cuda")
            shared = torch.randn(new // SHARED_RUN + 1, len(block), device="cuda")[token // SHARED_RUN]
            own = ((context - new + token) // BLOCK_SIZE)[:, None]
            scores = (shared + self.noise * torch.randn_like(shared)).masked_fill(block == own, torch.inf)
            ids = scores.masked_fill(block > own, -torch.inf).topk(TOP_BLOCKS).indices.sort().values
            rows.append(ids.masked_fill(ids > own, -1))
        return torch.cat(rows).int()[:, None]

    @cached_property
    def _exact(self) -> torch.Tensor:
        """The fp64 result for the last request's last tokens, on the first table."""
        count = min(CHECKED_TOKENS, self.requests[-1][0])
        keys, values = self.cache.split(DIM, 3)
        blocks = BlockIds(self.ids[-count:], Layout.TOKEN_MAJOR)
        step = (self.tables[0][-1:], self.seq_lens[-1:], torch.tensor([0, count]))
        return reference.sparse_attention(self.query[-count:].double(), keys, values, blocks, *step)

    def error(self, output: torch.Tensor) -> float:
        return float((output[-len(self._exact) :] - self._exact).norm() / self._exact.norm())

    def accepts(self, output: torch.Tensor) -> bool:
        return self.error(output) < MAX_ERROR
