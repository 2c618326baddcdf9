"""A tile's KV block list: each block that any of its tokens chose, once, with a mask of those tokens.

The list stays in registers, 32 entries to a warp, so that reading an entry needs no barrier and no load.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import reduce_or
from ..common.paging import LANES, visible_blocks

MAX_LIST_LEN = tl.constexpr(64)
OWN_BLOCKS = tl.constexpr(2)
"""The most blocks that a tile's own positions span."""


class Tile(NamedTuple):
    first: tl.tensor
    count: tl.tensor
    position: tl.tensor  # Of the first token.
    table_row: tl.tensor  # Its request's row of the block table, or -1 if the table has no such row.


class SelectedBlocks(NamedTuple):
    """One KV head's block ids."""

    ptr: tl.tensor
    stride_token: tl.tensor
    stride_slot: tl.tensor
    top_k: tl.tensor
    max_blocks: tl.tensor


class BlockList(NamedTuple):
    index: tl.tensor  # The entry's place in the list, or -1 if it is not listed.
    block: tl.tensor
    page: tl.tensor
    token_mask: tl.tensor  # Bit `i` is set if the tile's token `i` chose the block.


@triton.jit
def load_ids(selected: SelectedBlocks, tile: Tile, tile_token: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The ids in these slots of the tile's tokens, and -1 for any that the token cannot see."""
    row = selected.ptr + (tile.first + tile_token).to(tl.int64) * selected.stride_token
    ptrs = row + slot * selected.stride_slot
    ids = tl.load(ptrs, mask=tl.where(tile_token < tile.count, slot < selected.top_k, False), other=-1)
    visible = tl.minimum(visible_blocks(tile.position + tile_token), selected.max_blocks)
    return tl.where(ids < visible, ids, -1)


@triton.jit
def is_repeat(ids: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Which of one token's ids also stand in an earlier slot. It takes only shuffles within a warp."""
    repeat = slot < 0
    for flip in tl.static_range(1, ids.shape[0]):
        repeat |= (tl.gather(ids, slot ^ flip, 0) == ids) & ((slot ^ flip) < slot)
    return repeat


@triton.jit
def token_masks(ids: tl.tensor, selected: SelectedBlocks, tile: Tile, TOP_K_PAD: tl.constexpr) -> tl.tuple:
    """For each of the tile's ids: the mask of the tokens that chose it, and whether it is a repeat."""
    BLOCK_Q: tl.constexpr = ids.shape[0] // TOP_K_PAD
    slot, entry = tl.arange(0, TOP_K_PAD), tl.arange(0, BLOCK_Q * TOP_K_PAD)
    if BLOCK_Q == 1:
        return tl.full([TOP_K_PAD], 1, tl.int32), is_repeat(ids, slot)
    else:
        bits = tl.zeros([TOP_K_PAD, BLOCK_Q * TOP_K_PAD], tl.int32)
        for tile_token in tl.range(BLOCK_Q, loop_unroll_factor=4):
            token_ids = load_ids(selected, tile, tl.cast(tile_token, tl.int32), slot)
            bits |= tl.where(token_ids[:, None] == ids[None, :], 1 << tile_token, 0)
        # Masks have 16 bits, so bit 16 can carry a match in an earlier slot through the same reduction.
        own_token = bits >> (entry // TOP_K_PAD)[None, :] & 1
        bits = reduce_or(bits | tl.where(slot[:, None] < (entry % TOP_K_PAD)[None, :], own_token << 16, 0))
        return bits & 0xFFFF, bits >> 16 != 0


@triton.jit
def is_common(token_mask: tl.tensor) -> tl.tensor:
    """Whether enough tokens chose a block for it to stay in the list when the tile overflows.

    The threshold on the mask's population count is the lowest at which all such blocks, with the tile's own,
    are sure to fit in the list.
    """
    pairs = token_mask - (token_mask >> 1 & 0x5555)
    fours = (pairs & 0x3333) + (pairs >> 2 & 0x3333)
    eights = (fours + (fours >> 4)) & 0x0F0F
    return ((eights + (eights >> 8)) & 0x1F) * (MAX_LIST_LEN - OWN_BLOCKS) >= token_mask.shape[0]


@triton.jit
def _pack_warp(entries: BlockList, FIRST: tl.constexpr) -> BlockList:
    index = FIRST + tl.arange(0, LANES)
    entry = tl.arange(0, entries.index.shape[0])
    at = tl.sum(tl.where(entries.index[:, None] == index[None, :], entry[:, None], 0), axis=0)
    return BlockList(
        index,
        tl.gather(entries.block, at, 0),
        tl.gather(entries.page, at, 0),
        tl.gather(entries.token_mask, at, 0),
    )


@triton.jit
def pack_list(entries: BlockList) -> tl.tuple:
    """The listed entries, in one or two vectors of a warp's width, for `list_entry` to read."""
    if entries.index.shape[0] <= LANES:
        return (entries,)
    else:
        return _pack_warp(entries, 0), _pack_warp(entries, LANES)


@triton.jit
def list_entry(block_list: tl.tuple, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    value = tl.where(block_list[0].index == index, block_list[0][FIELD], 0)
    if len(block_list) > 1:
        value = tl.where(block_list[1].index == index, block_list[1][FIELD], value)
    return tl.sum(value)
