"""Selection for latency: a CTA of eight warps a row, and no step that waits for the previous choice.

Of 64 groups, all pairs are compared at once and the best 16 kept. Each of those splits in four, which
gives 64 groups again, until a group is one column.

This is Gluon, because the layout must stay fixed: left to choose, Triton spreads each comparison over
several warps, and the result is slower than `warp_per_row`. The interpreter cannot run it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .window import Output, Window, group_keys, keys_at, write

KEPT = tl.constexpr(16)
LEVELS = tl.constexpr(4)
MAX_COLUMNS = 4 * KEPT.value * 4**LEVELS.value
WARPS = 8

_PAIRS = gl.BlockedLayout([1, 4], [8, 4], [WARPS, 1], [1, 0])
DOWN = tl.constexpr(gl.SliceLayout(1, _PAIRS))
"""A candidate for every four threads."""
ACROSS = tl.constexpr(gl.SliceLayout(0, _PAIRS))
"""All the candidates, shared out among those four."""
FLAT = tl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))


@gluon.jit
def arange(COUNT: tl.constexpr) -> tl.tensor:
    return gl.arange(0, COUNT, FLAT)


@gluon.jit
def _others(values: tl.tensor) -> tl.tensor:
    return gl.convert_layout(values, ACROSS)[None, :]


@gluon.jit
def _standing(keys: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """How many candidates are better than each. One that is `earlier` wins a tie."""
    return gl.sum((_others(keys) + earlier.to(tl.int32) > keys[:, None]).to(tl.int32), axis=1)


@gluon.jit
def _kept(window: Window, group: tl.tensor, others: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The best of these groups of `SIZE` columns, each in four lanes."""
    place = _standing(group_keys(window, group, gl.arange(0, SIZE, ACROSS)), others < group[:, None])
    return gl.sum(gl.where(_others(place) == gl.arange(0, 4 * KEPT, DOWN)[:, None] // 4, others, 0), axis=1)


@gluon.jit
def select(window: Window, k: tl.tensor, ids: Output) -> None:
    lane = gl.arange(0, 4 * KEPT, DOWN)
    group = gl.arange(0, 4 * KEPT, DOWN)
    others = gl.arange(0, 4 * KEPT, ACROSS)[None, :]
    for level in gl.static_range(LEVELS, 0, -1):
        if window.end > KEPT * 4**level:
            if level == LEVELS and window.end <= 2 * KEPT * 4**level:
                # Half-size groups keep every thread busy. They split in two, and spare lanes go past the end.
                kept = _kept(window, group, others, 4**level // 2)
                group = gl.where(lane % 4 < 2, kept * 2 + lane % 4, 8 * KEPT + lane)
            else:
                group = _kept(window, group, others, 4**level) * 4 + lane % 4
            others = _others(group)
    earlier = others < group[:, None]
    won = _standing(keys_at(window, group), earlier) < k
    write(ids, group, gl.sum(gl.where(earlier, _others(won.to(tl.int32)), 0), axis=1), won)
