"""Selection for throughput: one warp a row.

A short window is chosen from directly, in the smallest tile that holds it. A longer one is first
narrowed to its best groups.
"""

import triton
import triton.language as tl

from ..common.order import ABSENT, best_first, rank
from .window import Output, Window, group_keys, keys_at, write

SHORT = tl.constexpr(256)
"""The longest window that is chosen from directly."""

TILE = tl.constexpr(1024)
"""The most scores that a warp holds at once: 32 registers a thread."""

STEPS = tl.constexpr(16)
"""Tiles whose groups compete in one selection."""


@triton.jit
def select(window: Window, k: tl.tensor, ids: Output, K_PAD: tl.constexpr, LONG: tl.constexpr) -> None:
    """Without `LONG` the window must be short, and the kernel needs far fewer registers."""
    if window.end <= SHORT // 4:
        chosen = best_first(keys_at(window, tl.arange(0, SHORT // 4)), k, K_PAD)
    elif LONG:
        chosen = _best_of_any(window, k, K_PAD)
    else:
        chosen = best_first(keys_at(window, tl.arange(0, SHORT)), k, K_PAD)
    write(ids, chosen, rank(chosen), tl.arange(0, K_PAD) < k)


@triton.jit
def _best_of_any(window: Window, k: tl.tensor, K_PAD: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = TILE // SHORT
    if window.end <= SHORT:
        chosen = best_first(keys_at(window, tl.arange(0, SHORT)), k, K_PAD)
    elif window.end <= TILE:
        # The window may touch fewer than `k` groups, and then all of them are kept.
        touched = tl.cdiv(window.end, SIZE) - window.begin // SIZE
        keys = group_keys(window, tl.arange(0, SHORT), tl.arange(0, SIZE))
        chosen = _best_members(window, _ascending(best_first(keys, tl.minimum(k, touched), K_PAD)), k, SIZE)
    else:
        chosen = _best_members(window, _best_groups(window, K_PAD), k, TILE // K_PAD)
    return chosen


@triton.jit
def _ascending(distinct: tl.tensor) -> tl.tensor:
    place = tl.arange(0, distinct.shape[0])
    return tl.sum(tl.where(rank(distinct)[:, None] == place[None, :], distinct[:, None], 0), axis=0)


@triton.jit
def _best_members(window: Window, groups: tl.tensor, k: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The best columns in these ascending groups. Unused slots lie past the window."""
    K_PAD: tl.constexpr = groups.shape[0]
    members = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    within = best_first(tl.reshape(keys_at(window, members), [K_PAD * SIZE]), k, K_PAD)
    group = tl.gather(groups, within // SIZE % K_PAD, 0)
    return tl.where(within < K_PAD * SIZE, group * SIZE + within % SIZE, window.end)


@triton.jit
def _best_groups(window: Window, K_PAD: tl.constexpr) -> tl.tensor:
    """The best `K_PAD` groups, ascending. The best so far compete again with each new stretch."""
    SIZE: tl.constexpr = TILE // K_PAD
    slot = tl.arange(0, K_PAD)
    step = tl.arange(0, STEPS)
    groups = tl.cdiv(window.end, SIZE)
    kept = tl.arange(0, K_PAD)
    for first in range(K_PAD, groups, (STEPS - 1) * K_PAD):
        maxima = tl.full([STEPS, K_PAD], ABSENT, tl.int32)
        for i in range(tl.minimum(STEPS, 1 + tl.cdiv(groups - first, K_PAD))):
            group = tl.where(i == 0, kept, slot + (first + (i - 1) * K_PAD))
            keys = group_keys(window, group, tl.arange(0, SIZE))
            maxima = tl.where(step[:, None] == i, keys[None, :], maxima)
        won = _ascending(best_first(tl.reshape(maxima, [STEPS * K_PAD]), K_PAD, K_PAD))
        kept = tl.where(won < K_PAD, tl.gather(kept, won % K_PAD, 0), won + (first - K_PAD))
    return kept
