"""Selection for throughput: one warp a row.

A short window is chosen from directly, in the smallest tile that holds it. A longer one is first
narrowed to its best groups.
"""

import triton
import triton.language as tl

from ..common.order import ABSENT, best_first, rank
from .span import Ids, Span, group_keys, keys_at, write

SHORT = tl.constexpr(256)
"""The longest window that is chosen from directly."""

TILE = tl.constexpr(1024)
"""The most scores that a warp holds at once: 32 registers a thread."""

STEPS = tl.constexpr(16)
"""Tiles whose groups compete in one selection."""


@triton.jit
def select(span: Span, k: tl.tensor, ids: Ids, SLOTS: tl.constexpr, LONG: tl.constexpr) -> None:
    """Without `LONG` the window must be short, and the kernel needs far fewer registers."""
    if span.end <= SHORT // 4:
        chosen = best_first(keys_at(span, tl.arange(0, SHORT // 4)), k, SLOTS)
    elif LONG:
        chosen = _best_of_any(span, k, SLOTS)
    else:
        chosen = best_first(keys_at(span, tl.arange(0, SHORT)), k, SLOTS)
    write(ids, chosen, rank(chosen), tl.arange(0, SLOTS) < k)


@triton.jit
def _best_of_any(span: Span, k: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = TILE // SHORT
    if span.end <= SHORT:
        chosen = best_first(keys_at(span, tl.arange(0, SHORT)), k, SLOTS)
    elif span.end <= TILE:
        # The window may touch fewer than `k` groups, and then all of them are kept.
        touched = tl.cdiv(span.end, SIZE) - span.begin // SIZE
        keys = group_keys(span, tl.arange(0, SHORT), tl.arange(0, SIZE))
        chosen = _best_members(span, _ascending(best_first(keys, tl.minimum(k, touched), SLOTS)), k, SIZE)
    else:
        chosen = _best_members(span, _best_groups(span, SLOTS), k, TILE // SLOTS)
    return chosen


@triton.jit
def _ascending(distinct: tl.tensor) -> tl.tensor:
    place = tl.arange(0, distinct.shape[0])
    return tl.sum(tl.where(rank(distinct)[:, None] == place[None, :], distinct[:, None], 0), axis=0)


@triton.jit
def _best_members(span: Span, groups: tl.tensor, k: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The best columns in these ascending groups. Unused slots lie past the window."""
    SLOTS: tl.constexpr = groups.shape[0]
    members = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    within = best_first(tl.reshape(keys_at(span, members), [SLOTS * SIZE]), k, SLOTS)
    group = tl.gather(groups, within // SIZE % SLOTS, 0)
    return tl.where(within < SLOTS * SIZE, group * SIZE + within % SIZE, span.end)


@triton.jit
def _best_groups(span: Span, SLOTS: tl.constexpr) -> tl.tensor:
    """The best `SLOTS` groups, ascending. The best so far compete again with each new stretch."""
    SIZE: tl.constexpr = TILE // SLOTS
    slot = tl.arange(0, SLOTS)
    step = tl.arange(0, STEPS)
    groups = tl.cdiv(span.end, SIZE)
    kept = tl.arange(0, SLOTS)
    for first in range(SLOTS, groups, (STEPS - 1) * SLOTS):
        maxima = tl.full([STEPS, SLOTS], ABSENT, tl.int32)
        for i in range(tl.minimum(STEPS, 1 + tl.cdiv(groups - first, SLOTS))):
            group = tl.where(i == 0, kept, slot + (first + (i - 1) * SLOTS))
            keys = group_keys(span, group, tl.arange(0, SIZE))
            maxima = tl.where(step[:, None] == i, keys[None, :], maxima)
        won = _ascending(best_first(tl.reshape(maxima, [STEPS * SLOTS]), SLOTS, SLOTS))
        kept = tl.where(won < SLOTS, tl.gather(kept, won % SLOTS, 0), won + (first - SLOTS))
    return kept
