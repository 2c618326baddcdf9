"""Selection for throughput: one warp a row.

A short window is chosen from directly, in the smallest tile that holds it. A long one is first narrowed
to one tile's worth of groups.
"""

import triton
import triton.language as tl

from .order import ABSENT, best_first, rank
from .span import group_keys, keys_at, write

TILE = tl.constexpr(1024)
"""The most scores that a warp chooses among at once: 32 registers a thread."""

STEPS = tl.constexpr(16)
"""Tiles whose groups compete in one selection."""


@triton.jit
def select(span: tl.tuple, k: tl.tensor, target: tl.tuple, SLOTS: tl.constexpr) -> None:
    end = span[4]
    if end <= TILE // 16:
        chosen = best_first(keys_at(span, tl.arange(0, TILE // 16)), k, SLOTS)
    elif end <= TILE // 4:
        chosen = best_first(keys_at(span, tl.arange(0, TILE // 4)), k, SLOTS)
    elif end <= TILE:
        chosen = best_first(keys_at(span, tl.arange(0, TILE)), k, SLOTS)
    else:
        SIZE: tl.constexpr = TILE // SLOTS
        groups = _best_groups(span, SLOTS)
        members = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        within = best_first(tl.reshape(keys_at(span, members), [TILE]), k, SLOTS)
        group = tl.gather(groups, within // SIZE % SLOTS, 0)
        chosen = tl.where(within < TILE, group * SIZE + within % SIZE, end)
    write(target, chosen, rank(chosen), tl.arange(0, SLOTS) < k)


@triton.jit
def _best_groups(span: tl.tuple, SLOTS: tl.constexpr) -> tl.tensor:
    """The best `SLOTS` groups, ascending. The winners so far compete again with each new stretch."""
    SIZE: tl.constexpr = TILE // SLOTS
    slot = tl.arange(0, SLOTS)
    step = tl.arange(0, STEPS)
    groups = tl.cdiv(span[4], SIZE)
    kept = tl.arange(0, SLOTS)
    for first in range(SLOTS, groups, (STEPS - 1) * SLOTS):
        maxima = tl.full([STEPS, SLOTS], ABSENT, tl.int32)
        for i in range(tl.minimum(STEPS, 1 + tl.cdiv(groups - first, SLOTS))):
            group = tl.where(i == 0, kept, slot + (first + (i - 1) * SLOTS))
            keys = group_keys(span, group, tl.arange(0, SIZE))
            maxima = tl.where(step[:, None] == i, keys[None, :], maxima)
        won = best_first(tl.reshape(maxima, [STEPS * SLOTS]), SLOTS, SLOTS)
        won = tl.sum(tl.where(rank(won)[:, None] == slot[None, :], won[:, None], 0), axis=0)
        kept = tl.where(won < SLOTS, tl.gather(kept, won % SLOTS, 0), won + (first - SLOTS))
    return kept
