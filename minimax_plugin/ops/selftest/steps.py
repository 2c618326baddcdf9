"""A small step over paged caches. A large one is many copies of it, so that one reference serves for all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...common.batch import Requests
from ...common.limits import BLOCK_SIZE
from .base import Draw

PAGES = 10
WHOLE_PAGES, LAST_PAGE, DEAD_PAGE = PAGES - 2, PAGES - 2, PAGES - 1
"""The first pages are shared among the requests. Each ends in `LAST_PAGE`, and none owns `DEAD_PAGE`."""
LAST_KEYS = 91
"""The keys in `LAST_PAGE`. Garbage follows them."""


def pages(values: torch.Tensor) -> torch.Tensor:
    """`[PAGES, ..., 128, dim]`, with NaN and huge values wherever no request has written."""
    for garbage in (values[LAST_PAGE, ..., LAST_KEYS:, :], values[DEAD_PAGE]):
        garbage[..., 0::2, :], garbage[..., 1::2, :] = torch.nan, 448.0
    return values


class Step(NamedTuple):
    table: torch.Tensor
    lengths: torch.Tensor
    each: int
    """The new tokens of every request. A request of length 0 is padding."""

    @classmethod
    def draw(cls, draw: Draw, blocks: Sequence[int], each: int, width: int, shared: bool = False) -> "Step":
        """A request of each number of `blocks`, up to `width`. With `shared`, they have one prefix."""
        counts, block = torch.tensor([min(count, width) for count in blocks]), torch.arange(width)
        table = draw.below(WHOLE_PAGES, 1 if shared else len(blocks), width)
        table = torch.where(block == counts[:, None] - 1, LAST_PAGE, table)
        lengths = ((counts - 1) * BLOCK_SIZE + LAST_KEYS).clamp(min=0)
        return cls(table.masked_fill(block >= counts[:, None], DEAD_PAGE), lengths, each)

    @property
    def tokens(self) -> int:
        return len(self.lengths) * self.each

    @property
    def positions(self) -> torch.Tensor:
        return (self.lengths[:, None] + torch.arange(-self.each, 0)).flatten()

    def requests(
        self,
        device: torch.device | str = "cpu",
        copies: int = 1,
        length_dtype: torch.dtype = torch.int32,
        slot_table: bool = False,
    ) -> Requests:
        """With `slot_table`, as SGLang has them: a slot for each position, and rows in another order."""
        count = len(self.lengths)
        starts = torch.arange(count * copies + 1, dtype=torch.int32) * self.each
        batch = (self.lengths.repeat(copies).to(length_dtype).to(device), starts.to(device))
        if not slot_table:
            return Requests(self.table.repeat(copies, 1).to(device), *batch)
        slots = (self.table[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, dtype=torch.int32)).flatten(1)
        rows = torch.arange(count).flip(0).repeat(copies)
        return Requests(slots.flip(0).to(device), *batch, rows.to(device), True)
