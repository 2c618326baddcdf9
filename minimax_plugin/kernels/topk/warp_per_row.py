"""Top-k for throughput: one warp for each row.

A short window is loaded whole, into the smallest tile that holds it. A longer one is first narrowed to its
best groups, and the top k are then taken from the members of those.
"""

import triton
import triton.language as tl

from ..common.order import ABSENT, best_first, rank
from .window import Output, Window, group_keys, keys_at, store_indices

SHORT = tl.constexpr(256)
"""The longest window that is loaded whole."""

TILE = tl.constexpr(1024)
"""The most scores that a warp holds at once: 32 registers in each thread."""

TILES_PER_PASS = tl.constexpr(16)
"""`_best_groups` gathers the groups' maxima from this many tiles before it selects among them."""


@triton.jit
def select(window: Window, k: tl.tensor, out: Output, K_PAD: tl.constexpr, LONG: tl.constexpr) -> None:
    """Without `LONG`, the window must end within `SHORT` columns. That variant needs far fewer registers."""
    if window.end <= SHORT // 4:
        selected = best_first(keys_at(window, tl.arange(0, SHORT // 4)), k, K_PAD)
    elif LONG:
        selected = _best_of_any_length(window, k, K_PAD)
    else:
        selected = best_first(keys_at(window, tl.arange(0, SHORT)), k, K_PAD)
    store_indices(out, selected, rank(selected), tl.arange(0, K_PAD) < k)


@triton.jit
def _best_of_any_length(window: Window, k: tl.tensor, K_PAD: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = TILE // SHORT
    if window.end <= SHORT:
        selected = best_first(keys_at(window, tl.arange(0, SHORT)), k, K_PAD)
    elif window.end <= TILE:
        # The window may touch fewer than `k` groups, and then all of them are kept.
        touched = tl.cdiv(window.end, SIZE) - window.begin // SIZE
        keys = group_keys(window, tl.arange(0, SHORT), tl.arange(0, SIZE))
        selected = _best_members(window, _ascending(best_first(keys, tl.minimum(k, touched), K_PAD)), k, SIZE)
    else:
        selected = _best_members(window, _best_groups(window, K_PAD), k, TILE // K_PAD)
    return selected


@triton.jit
def _ascending(distinct: tl.tensor) -> tl.tensor:
    slot = tl.arange(0, distinct.shape[0])
    return tl.sum(tl.where(rank(distinct)[:, None] == slot[None, :], distinct[:, None], 0), axis=0)


@triton.jit
def _best_members(window: Window, groups: tl.tensor, k: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The best `k` columns in these groups, which must ascend. The entries after them are past the window."""
    K_PAD: tl.constexpr = groups.shape[0]
    members = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    within = best_first(tl.reshape(keys_at(window, members), [K_PAD * SIZE]), k, K_PAD)
    group = tl.gather(groups, within // SIZE % K_PAD, 0)
    return tl.where(within < K_PAD * SIZE, group * SIZE + within % SIZE, window.end)


@triton.jit
def _best_groups(window: Window, K_PAD: tl.constexpr) -> tl.tensor:
    """The best `K_PAD` groups, ascending. Each iteration selects among the best so far and the next tiles."""
    SIZE: tl.constexpr = TILE // K_PAD
    slot = tl.arange(0, K_PAD)
    tile = tl.arange(0, TILES_PER_PASS)
    groups = tl.cdiv(window.end, SIZE)
    kept = tl.arange(0, K_PAD)
    for first in range(K_PAD, groups, (TILES_PER_PASS - 1) * K_PAD):
        maxima = tl.full([TILES_PER_PASS, K_PAD], ABSENT, tl.int32)
        for i in range(tl.minimum(TILES_PER_PASS, 1 + tl.cdiv(groups - first, K_PAD))):
            group = tl.where(i == 0, kept, slot + (first + (i - 1) * K_PAD))
            keys = group_keys(window, group, tl.arange(0, SIZE))
            maxima = tl.where(tile[:, None] == i, keys[None, :], maxima)
        best = _ascending(best_first(tl.reshape(maxima, [TILES_PER_PASS * K_PAD]), K_PAD, K_PAD))
        kept = tl.where(best < K_PAD, tl.gather(kept, best % K_PAD, 0), best + (first - K_PAD))
    return kept
