"""What `bench attention` times: seeded caches and choices for each shape, and its error against fp64."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ... import reference
from ...common.layout import BlockIds, Layout
from ...common.limits import BLOCK_SIZE
from .problems import DIM, ROTATED_BYTES, TOP_BLOCKS, Paged, Work
from .timing import MOST_CALLS

REAL, DRAFTS, SCATTERED = 0.14, 0.3, 1e3
"""A token's own noise, beside a shared score. At `REAL`, four neighbours at 128K choose 22 blocks."""
SHARED_RUN = 256
"""Tokens that share a score."""
CHECKED_TOKENS = 16
MOST_ERROR = 0.05
"""Only against a wrong result: the error itself is reported."""


@dataclass
class Attending(Paged):
    """On one KV head."""

    noise: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._page_bytes = 2 * BLOCK_SIZE * DIM * self.dtype.itemsize
        read = len(self.requests) * TOP_BLOCKS * self._page_bytes
        self._turns = min(MOST_CALLS, -(-ROTATED_BYTES // read)) if self.decode else 1

    @cached_property
    def work(self) -> Work:
        """Each chosen block is read once. The products are in 16 bits, whatever the cache."""
        each = self.ids[:, 0].split([new for new, _ in self.requests])
        pages = sum(len(ids[ids >= 0].unique()) for ids in each)
        keys = ((self.ids[:, 0] >= 0).sum(1) - 1) * BLOCK_SIZE + self.positions % BLOCK_SIZE + 1
        return Work(pages * self._page_bytes + 2 * self.query.nbytes, 4 * int(keys.sum()) * self.heads * DIM)

    @cached_property
    def query(self) -> torch.Tensor:
        return torch.randn(len(self.positions), self.heads, DIM, dtype=torch.bfloat16, device="cuda")

    @cached_property
    def cache(self) -> torch.Tensor:
        """As vLLM has it: a key, then its value."""
        shape = (self._turns * sum(self._blocks), 1, BLOCK_SIZE, 2 * DIM)
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(self.dtype)

    @cached_property
    def tables(self) -> list[torch.Tensor]:
        """One for each turn. Decode takes turns, as a model's layers do, to stay out of L2."""
        turns = torch.randperm(len(self.cache)).int().split(sum(self._blocks))
        return [
            torch.nn.utils.rnn.pad_sequence([*pages.split(self._blocks)], batch_first=True).cuda()
            for pages in turns
        ]

    @cached_property
    def ids(self) -> torch.Tensor:
        """Token-major."""
        rows = []
        for (new, context), blocks in zip(self.requests, self._blocks, strict=True):
            token, block = (
                torch.arange(new, device="cuda"),
                torch.arange(max(blocks, TOP_BLOCKS), device="cuda"),
            )
            shared = torch.randn(new // SHARED_RUN + 1, len(block), device="cuda")[token // SHARED_RUN]
            own = ((context - new + token) // BLOCK_SIZE)[:, None]
            scores = (shared + self.noise * torch.randn_like(shared)).masked_fill(block == own, torch.inf)
            ids = scores.masked_fill(block > own, -torch.inf).topk(TOP_BLOCKS).indices.sort().values
            rows.append(ids.masked_fill(ids > own, -1))
        return torch.cat(rows).int()[:, None]

    @cached_property
    def _exact(self) -> torch.Tensor:
        """Of the last request's last tokens, in the first turn."""
        count = min(CHECKED_TOKENS, self.requests[-1][0])
        keys, values = self.cache.split(DIM, 3)
        blocks = BlockIds(self.ids[-count:], Layout.TOKEN_MAJOR)
        step = (self.tables[0][-1:], self.seq_lens[-1:], torch.tensor([0, count]))
        return reference.sparse_attention(
            self.query[-count:].double(), keys, values, blocks, step[0], step[1], step[2]
        )

    def error(self, output: torch.Tensor) -> float:
        return float((output[-len(self._exact) :] - self._exact).norm() / self._exact.norm())

    def accepts(self, output: torch.Tensor) -> bool:
        return self.error(output) < MOST_ERROR
