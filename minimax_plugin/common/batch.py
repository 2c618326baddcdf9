"""One step's requests, as one value that every layer shares."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from .limits import BLOCK_SIZE

MAX_DECODE_TOKENS = 2**17
REQUEST_TENSORS = ("query_start", "seq_lens", "block_table", "table_rows")
"""The per-call arguments of a kernel that reads the block table. Its parameters add `_ptr` to each name."""


class Requests(NamedTuple):
    """The fields are the arguments of `select_blocks` that have the same names."""

    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start: torch.Tensor
    table_rows: torch.Tensor | None = None
    slot_table: bool = False
    max_query_len: int | None = None
    max_seq_len: int | None = None

    def tensors(self) -> dict[str, torch.Tensor | None]:
        return {name: getattr(self, name) for name in REQUEST_TENSORS}

    @property
    def entries_per_page(self) -> int:
        return BLOCK_SIZE if self.slot_table else 1

    @property
    def max_blocks(self) -> int:
        capacity = self.block_table.shape[1] * (1 if self.slot_table else BLOCK_SIZE)
        return -(-(capacity if self.max_seq_len is None else min(capacity, self.max_seq_len)) // BLOCK_SIZE)

    def longest_query(self, tokens: int) -> int:
        return tokens if self.max_query_len is None else min(self.max_query_len, tokens)


@lru_cache(maxsize=256)
def even_starts(requests: int, tokens_each: int, device: torch.device) -> torch.Tensor:
    """`query_start` for requests of equal size, as a view, so that a step launches nothing for it."""
    return _counting(device)[: requests * tokens_each + 1 : tokens_each]


@cache
def _counting(device: torch.device) -> torch.Tensor:
    return torch.arange(MAX_DECODE_TOKENS + 1, dtype=torch.int32, device=device)
