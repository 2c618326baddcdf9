"""Top-k for low latency: one CTA of eight warps for each row.

The row is cut into 64 groups. All pairs of groups are compared at once, so no step waits for the previous
pick, and the best 16 are kept. Each of those is split in four, which gives 64 groups again. This repeats
until a group is one column.

It is written in Gluon because the layout must stay fixed. Triton would spread each comparison over several
warps, which is slower than `warp_per_row`. Triton's interpreter cannot run it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .configs import CTA_LEVELS, CTA_MAX_K, CTA_WARPS
from .window import Output, Window, group_keys, keys_at, store_indices

CANDIDATES = tl.constexpr(4 * CTA_MAX_K.value)
_PAIRS = gl.BlockedLayout([1, 4], [8, 4], [CTA_WARPS, 1], [1, 0])
"""The layout of the `[CANDIDATES, CANDIDATES]` matrix of comparisons."""
ROWS = tl.constexpr(gl.SliceLayout(1, _PAIRS))
"""Four threads hold each candidate."""
COLUMNS = tl.constexpr(gl.SliceLayout(0, _PAIRS))
"""Those four threads hold all the candidates between them."""
FLAT = tl.constexpr(gl.BlockedLayout([1], [32], [CTA_WARPS], [0]))


@gluon.jit
def arange(COUNT: tl.constexpr) -> tl.tensor:
    return gl.arange(0, COUNT, FLAT)


@gluon.jit
def _transposed(values: tl.tensor) -> tl.tensor:
    """From one value for each row of the matrix of comparisons to one for each column."""
    return gl.convert_layout(values, COLUMNS)[None, :]


@gluon.jit
def _rank(keys: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """How many candidates beat each one. `earlier[i, j]` says that `j` precedes `i`, and so wins a tie."""
    return gl.sum((_transposed(keys) + earlier.to(tl.int32) > keys[:, None]).to(tl.int32), axis=1)


@gluon.jit
def _best_groups(window: Window, group: tl.tensor, others: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The best `CTA_MAX_K` of these groups of `SIZE` columns, each repeated four times."""
    rank = _rank(group_keys(window, group, gl.arange(0, SIZE, COLUMNS)), others < group[:, None])
    return gl.sum(
        gl.where(_transposed(rank) == gl.arange(0, CANDIDATES, ROWS)[:, None] // 4, others, 0), axis=1
    )


@gluon.jit
def select(window: Window, k: tl.tensor, out: Output) -> None:
    lane = gl.arange(0, CANDIDATES, ROWS)
    group = gl.arange(0, CANDIDATES, ROWS)
    others = gl.arange(0, CANDIDATES, COLUMNS)[None, :]  # Always `group`, transposed.
    for level in gl.static_range(CTA_LEVELS, 0, -1):
        if window.end > CTA_MAX_K * 4**level:
            if level == CTA_LEVELS and window.end <= 2 * CTA_MAX_K * 4**level:
                # The window would fill only half of the groups, so they are made half as long. Each then
                # splits in two, not four, and the spare lanes get groups past the window's end.
                kept = _best_groups(window, group, others, 4**level // 2)
                group = gl.where(lane % 4 < 2, kept * 2 + lane % 4, 2 * CANDIDATES + lane)
            else:
                group = _best_groups(window, group, others, 4**level) * 4 + lane % 4
            others = _transposed(group)
    earlier = others < group[:, None]
    selected = _rank(keys_at(window, group), earlier) < k
    slot = gl.sum(gl.where(earlier, _transposed(selected.to(tl.int32)), 0), axis=1)
    store_indices(out, group, slot, selected)
