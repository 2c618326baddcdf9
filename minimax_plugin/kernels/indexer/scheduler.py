"""How the scorer's programs divide the work, from the lengths on the device.

A unit of work is one query tile against one block. The batch's work is cut into splits of equal size, and
each program finds its split with a prefix sum over the requests. So a ragged batch is balanced, and a CUDA
graph captured for the longest context costs only as much as the live lengths need.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.paging import BLOCK, LANES, Batch, BlockTable, request_tokens, table_row, visible_blocks
from .qk import Queries

UNSPECIALIZED = (
    *("query_start_ptr", "seq_lens_ptr", "stride_query_start", "stride_seq_lens", "num_requests"),
    *("block_table_ptr", "table_rows_ptr", "stride_table_row", "stride_table_block", "stride_table_rows"),
    *("table_height", "first_token", "end_token", "num_pages"),
    *("top_k", "local_blocks", "max_blocks", "num_splits"),
)
"""Both scorers' parameters whose values must not cause a recompile."""


class Scores(NamedTuple):
    ptr: tl.tensor
    stride_row: tl.tensor
    store_blocks: tl.tensor  # `STORE_BLOCKS`. Splits start and end on multiples of it.


class ScoreParams(NamedTuple):
    batch: Batch
    table: BlockTable
    queries: Queries
    out: Scores
    top_k: tl.tensor
    local_blocks: tl.tensor
    max_blocks: tl.tensor
    num_splits: tl.tensor


class Split(NamedTuple):
    """One program's work: a query tile of one request, against a range of that request's blocks."""

    first_row: tl.tensor
    end_token: tl.tensor
    position_offset: tl.tensor  # A token's position is its index in the batch plus this.
    table_row: tl.tensor
    first_block: tl.tensor
    end_block: tl.tensor


@triton.jit
def scored_blocks(params: ScoreParams, position: tl.tensor) -> tl.tensor:
    """How many blocks a token needs scores for: not its local ones, and none if it takes all that it sees."""
    visible = tl.minimum(visible_blocks(position), params.max_blocks)
    return tl.where(visible > params.top_k, visible - params.local_blocks, 0)


@triton.jit
def request_work(params: ScoreParams, request: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Each request's query tiles, and its scored blocks rounded up to a multiple of `STORE_BLOCKS`."""
    begin, end, position_offset = request_tokens(params.batch, request)
    tiles = tl.cdiv(tl.maximum(end - begin, 0) * params.queries.heads, BLOCK_M)
    blocks = scored_blocks(params, end - 1 + position_offset)
    return tiles, tl.cdiv(blocks, params.out.store_blocks) * params.out.store_blocks


@triton.jit
def find_owner(counts: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Lane `i` owns the next `counts[i]` items. Returns the lane of item `index`, and its index in that lane.

    Past the last item it returns `LANES` and what remains of `index`, so that the search can go on.
    """
    earlier = tl.cumsum(counts) <= index
    return tl.sum(earlier.to(tl.int32)), index - tl.sum(tl.where(earlier, counts, 0))


@triton.jit
def find_request(params: ScoreParams, lane: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Cut the work into `num_splits` splits, plus at most one shorter split for each tile.

    Returns this program's request (past the last one if it is idle), its index among that request's
    programs, and the blocks in a split.
    """
    tiles, blocks = request_work(params, lane, BLOCK_M)
    work = tiles * blocks
    for first in range(LANES, params.batch.requests, LANES):
        later_tiles, later_blocks = request_work(params, first + lane, BLOCK_M)
        work += later_tiles * later_blocks
    split_size = tl.maximum(tl.cdiv(tl.sum(work), params.num_splits), params.out.store_blocks)

    request, index = find_owner(tiles * tl.cdiv(blocks, split_size), tl.program_id(0))
    searched = tl.cast(LANES, tl.int32)
    while (request == searched) & (searched < params.batch.requests):
        more_tiles, more_blocks = request_work(params, searched + lane, BLOCK_M)
        skipped, index = find_owner(more_tiles * tl.cdiv(more_blocks, split_size), index)
        request += skipped
        searched += LANES
    return request, index, split_size


@triton.jit
def find_split(params: ScoreParams, found: tl.tuple, lane: tl.tensor, BLOCK_M: tl.constexpr) -> Split:
    """This program's tile and blocks, from the result of `find_request`. An idle program gets no blocks.

    Neighbouring programs take the same blocks for different tiles, so they find the keys in L2. Early tiles
    cannot see late blocks. Those pairs get no program, so a request's idle programs all come last.
    """
    request, index, size = found
    heads, store_blocks = params.queries.heads, params.out.store_blocks
    begin, end, position_offset = request_tokens(params.batch, request)
    row = table_row(params.table.rows, request, request < params.batch.requests, "")
    tiles = tl.cdiv((end - begin) * heads, BLOCK_M)
    split = index
    tile = tl.cast(0, tl.int32)
    if tiles > 1:
        # Every tile needs the splits that the request's first token scores.
        split = tl.minimum(index // tiles, scored_blocks(params, begin + position_offset) // size)
        index -= split * tiles
        # Each later split is needed from some tile on. Search those, `LANES` at a time.
        splits = tl.cdiv(scored_blocks(params, end - 1 + position_offset) + store_blocks, size)
        searched = split + 0
        while (split == searched) & (searched < splits):
            first_block = (searched + lane) * size // store_blocks * store_blocks
            first_position = tl.maximum(first_block + params.local_blocks, params.top_k) * BLOCK
            first_token = first_position - position_offset
            first_tile = tl.maximum(first_token - begin, 0) * heads // BLOCK_M
            skipped, index = find_owner(tl.where(first_token < end, tiles - first_tile, 0), index)
            split += skipped
            searched += LANES
        tile = tl.maximum(tiles - 1 - index, 0)
    first_row = begin * heads + tile * BLOCK_M
    last_token = tl.minimum((first_row + BLOCK_M - 1) // heads, end - 1)
    split_end = (split + 1) * size // store_blocks * store_blocks
    end_block = tl.minimum(split_end, scored_blocks(params, last_token + position_offset))
    return Split(first_row, end, position_offset, row, split * size // store_blocks * store_blocks, end_block)
