"""The blocks that a tile's tokens chose, each once, with a bit for each token that chose it.

The list stays in registers, a warp's width at a time, so that reading an entry needs no barrier and no load.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.paging import LANES, visible_blocks

CAPACITY = tl.constexpr(64)
OWN_BLOCKS = tl.constexpr(2)
"""The most blocks that a tile's own tokens lie in."""


class Tile(NamedTuple):
    first: tl.tensor
    count: tl.tensor
    position: tl.tensor  # Of the first token.


class Choices(NamedTuple):
    """One KV head's block ids."""

    ptr: tl.tensor
    stride_token: tl.tensor
    stride_slot: tl.tensor
    top_k: tl.tensor
    max_blocks: tl.tensor


class Visits(NamedTuple):
    turn: tl.tensor
    block: tl.tensor
    page: tl.tensor
    choosers: tl.tensor


@triton.jit
def chosen(choices: Choices, tile: Tile, member: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The ids in these slots of the tile's tokens, and -1 for any that the token cannot see."""
    ptrs = (
        choices.ptr + (tile.first + member).to(tl.int64) * choices.stride_token + slot * choices.stride_slot
    )
    ids = tl.load(ptrs, mask=tl.where(member < tile.count, slot < choices.top_k, False), other=-1)
    return tl.where(ids < tl.minimum(visible_blocks(tile.position + member), choices.max_blocks), ids, -1)


@triton.jit
def choosers_of(ids: tl.tensor, choices: Choices, tile: Tile, SLOTS: tl.constexpr) -> tl.tensor:
    TOKENS: tl.constexpr = ids.shape[0] // SLOTS
    if TOKENS == 1:
        return tl.full([SLOTS], 1, tl.int32)
    else:
        bits = tl.zeros([SLOTS, TOKENS * SLOTS], tl.int32)
        for member in tl.range(TOKENS, loop_unroll_factor=4):
            theirs = chosen(choices, tile, tl.cast(member, tl.int32), tl.arange(0, SLOTS))
            bits |= tl.where(theirs[:, None] == ids[None, :], 1 << member, 0)
        return tl.sum(bits, axis=0)


@triton.jit
def is_common(choosers: tl.tensor) -> tl.tensor:
    """Whether so many chose a block that all such blocks, and the tile's own, must fit in the list."""
    pairs = choosers - (choosers >> 1 & 0x5555)
    fours = (pairs & 0x3333) + (pairs >> 2 & 0x3333)
    eights = (fours + (fours >> 4)) & 0x0F0F
    return ((eights + (eights >> 8)) & 0x1F) * (CAPACITY - OWN_BLOCKS) >= choosers.shape[0]


@triton.jit
def _warp_of(entries: Visits, FIRST: tl.constexpr) -> Visits:
    turn = FIRST + tl.arange(0, LANES)
    entry = tl.arange(0, entries.turn.shape[0])
    at = tl.sum(tl.where(entries.turn[:, None] == turn[None, :], entry[:, None], 0), axis=0)
    return Visits(
        turn,
        tl.gather(entries.block, at, 0),
        tl.gather(entries.page, at, 0),
        tl.gather(entries.choosers, at, 0),
    )


@triton.jit
def list_visits(entries: Visits) -> tl.tuple:
    if entries.turn.shape[0] <= LANES:
        return (entries,)
    else:
        return _warp_of(entries, 0), _warp_of(entries, LANES)


@triton.jit
def at_turn(visits: tl.tuple, turn: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    value = tl.where(visits[0].turn == turn, visits[0][FIELD], 0)
    if len(visits) > 1:
        value = tl.where(visits[1].turn == turn, visits[1][FIELD], value)
    return tl.sum(value)
