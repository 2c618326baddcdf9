"""How the attention's scratch memory is cut up. All sizes are in words of four bytes."""

import itertools
from typing import NamedTuple

import triton

from ...common.limits import HEAD_DIM

ALIGN = 32
"""Each piece starts on a cache line."""


class Cuts(NamedTuple):
    """Where each piece starts. The tokens' `parts` come first."""

    lse_at: int
    partial_at: int
    flags_at: int
    handed_at: int
    lists_at: int
    records_at: int
    end: int


class Room(NamedTuple):
    """What one token of one KV head needs."""

    group: int
    slots: int
    handed: int
    """Bytes, in whole words: one for each block."""
    listed: int
    recorded: int
    spare: int
    """Beside what the tokens need: the records of tiles that are not full."""

    def cut(self, count: int) -> Cuts:
        lse, partials = (self.slots + 1) * self.group, self.slots * self.group * HEAD_DIM // 2
        sizes = [count * each for each in (2, lse, partials, 1, self.handed // 4, self.listed, self.recorded)]
        sizes[-1] += self.spare
        return Cuts(*itertools.accumulate(triton.cdiv(size, ALIGN) * ALIGN for size in sizes))

    def least(self, count: int) -> int:
        """Enough for this many, however the pieces fall."""
        return (
            count * (self._replace(spare=0).cut(ALIGN).end // ALIGN) + self.spare + len(Cuts._fields) * ALIGN
        )

    def holds(self, words: int) -> int:
        return (words - self.least(0)) // (self.least(1) - self.least(0))
