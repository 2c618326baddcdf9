"""The layout of the attention's workspace, which is the caller's `scratch`. Sizes are in 4-byte words."""

import itertools
from typing import NamedTuple

from ...common.limits import HEAD_DIM
from ..common.device import cdiv

ALIGN = 32
"""Each region starts on a cache line."""


class Offsets(NamedTuple):
    """Where each region starts. The first, at 0, has each token's mask of the slots in use."""

    lse: int
    partials: int
    flags: int
    overflow: int
    token_lists: int
    records: int
    end: int


class WorkspaceLayout(NamedTuple):
    """What one token needs for one KV head."""

    group: int
    num_partials: int
    overflow_bytes: int
    """One for each block, rounded up to whole words."""
    token_list_words: int
    record_words: int
    spare_words: int
    """Needed once, not for each token: the records of the tiles that are not full."""

    def offsets(self, count: int) -> Offsets:
        """For `count` tokens times KV heads."""
        lse, partials = (self.num_partials + 1) * self.group, self.num_partials * self.group * HEAD_DIM // 2
        each = (2, lse, partials, 1, self.overflow_bytes // 4, self.token_list_words, self.record_words)
        sizes = [count * words for words in each]
        sizes[-1] += self.spare_words
        return Offsets(*itertools.accumulate(cdiv(size, ALIGN) * ALIGN for size in sizes))

    def words_for(self, count: int) -> int:
        """An upper bound on `offsets(count).end` that is linear in `count`."""
        each = self._replace(spare_words=0).offsets(ALIGN).end // ALIGN
        return count * each + self.spare_words + len(Offsets._fields) * ALIGN

    def tokens_per_pass(self, tokens: int, kv_heads: int, scratch_bytes: int) -> int:
        """For the fewest passes, of about equal size, that fit in the scratch."""
        fixed = self.words_for(0)
        if (fit := (scratch_bytes // 4 - fixed) // (self.words_for(kv_heads) - fixed)) < 1:
            raise ValueError(
                f"scratch must hold one token's partial results, which take {4 * self.words_for(kv_heads)} "
                f"bytes, got {scratch_bytes}"
            )
        return cdiv(tokens, cdiv(tokens, fit))
