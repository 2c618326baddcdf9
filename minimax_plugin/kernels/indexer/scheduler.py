"""How the scorer's programs divide the work, from the lengths on the device.

All the work is cut into equal splits of blocks, and each program finds its own by counting. So a ragged
batch is balanced, and a graph captured for the longest context costs only what is live.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.paging import BLOCK, LANES, Batch, BlockTable, request_tokens, table_row, visible_blocks

UNSPECIALIZED = (
    *("table_ptr", "table_rows_ptr", "stride_table_row", "stride_table_block", "stride_rows", "table_height"),
    *("query_start_ptr", "seq_lens_ptr", "stride_start", "stride_len", "requests", "first_token"),
    *("end_token", "pages", "top_k", "local_blocks", "max_blocks", "num_splits"),
)
"""The scorers' arguments whose values must not cause a compile."""


class Scoring(NamedTuple):
    """What is scored, and where it goes."""

    batch: Batch
    table: BlockTable
    top_k: tl.tensor
    local_blocks: tl.tensor
    max_blocks: tl.tensor
    num_splits: tl.tensor
    scores_ptr: tl.tensor
    stride_scores: tl.tensor


class Split(NamedTuple):
    """One program's work: a tile of one request's queries, against some of its blocks."""

    first_row: tl.tensor
    end_token: tl.tensor
    to_position: tl.tensor
    table_row: tl.tensor
    first_block: tl.tensor
    end_block: tl.tensor


@triton.jit
def scored_blocks(job: Scoring, position: tl.tensor) -> tl.tensor:
    visible = tl.minimum(visible_blocks(position), job.max_blocks)
    return tl.where(visible > job.top_k, visible - job.local_blocks, 0)


@triton.jit
def work_of(
    job: Scoring, request: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr, FLUSH: tl.constexpr
) -> tl.tuple:
    """The query tiles, and the scored blocks in whole flushes, of these requests."""
    begin, end, to_position = request_tokens(job.batch, request)
    tiles = tl.cdiv(tl.maximum(end - begin, 0) * HEADS, ROWS)
    return tiles, tl.cdiv(scored_blocks(job, end - 1 + to_position), FLUSH) * FLUSH


@triton.jit
def count_off(programs: tl.tensor, number: tl.tensor) -> tl.tuple:
    """How many owners of these programs come wholly before program `number`, and its number after them."""
    earlier = tl.cumsum(programs) <= number
    return tl.sum(earlier.to(tl.int32)), number - tl.sum(tl.where(earlier, programs, 0))


@triton.jit
def find_request(
    job: Scoring, lane: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr, FLUSH: tl.constexpr
) -> tl.tuple:
    """Cut the work into `num_splits`, and at most one short split more for each tile.

    Returns this program's request (past the last if it has none), its number among that request's
    programs, and the size of a split.
    """
    tiles, blocks = work_of(job, lane, HEADS, ROWS, FLUSH)
    work = tiles * blocks
    for first in range(LANES, job.batch.requests, LANES):
        later_tiles, later_blocks = work_of(job, first + lane, HEADS, ROWS, FLUSH)
        work += later_tiles * later_blocks
    size = tl.maximum(tl.cdiv(tl.sum(work), job.num_splits), FLUSH)

    request, number = count_off(tiles * tl.cdiv(blocks, size), tl.program_id(0))
    counted = tl.cast(LANES, tl.int32)
    while (request == counted) & (counted < job.batch.requests):
        more_tiles, more_blocks = work_of(job, counted + lane, HEADS, ROWS, FLUSH)
        passed, number = count_off(more_tiles * tl.cdiv(more_blocks, size), number)
        request += passed
        counted += LANES
    return request, number, size


@triton.jit
def find_split(
    job: Scoring,
    found: tl.tuple,
    lane: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
) -> Split:
    """From what `find_request` found. An idle program's split has no blocks.

    Neighbouring programs take the same blocks for different tiles, and so meet their keys in L2. Early tiles
    do not see late blocks. Those pairs are left out of the count, so the idle programs all come last.
    """
    request, number, size = found
    begin, end, to_position = request_tokens(job.batch, request)
    row = table_row(job.table, request, request < job.batch.requests, "")
    tiles = tl.cdiv((end - begin) * HEADS, ROWS)
    part = number
    tile = tl.cast(0, tl.int32)
    if tiles > 1:
        # Every tile takes the splits that the first token scores.
        part = tl.minimum(number // tiles, scored_blocks(job, begin + to_position) // size)
        number -= part * tiles
        parts = tl.cdiv(scored_blocks(job, end - 1 + to_position) + FLUSH, size)
        counted = part + 0
        while (part == counted) & (counted < parts):
            first_block = (counted + lane) * size // FLUSH * FLUSH
            first_token = tl.maximum(first_block + job.local_blocks, job.top_k) * BLOCK - to_position
            first_tile = tl.maximum(first_token - begin, 0) * HEADS // ROWS
            passed, number = count_off(tl.where(first_token < end, tiles - first_tile, 0), number)
            part += passed
            counted += LANES
        tile = tl.maximum(tiles - 1 - number, 0)
    first_row = begin * HEADS + tile * ROWS
    last_token = tl.minimum((first_row + ROWS - 1) // HEADS, end - 1)
    end_block = tl.minimum((part + 1) * size // FLUSH * FLUSH, scored_blocks(job, last_token + to_position))
    return Split(first_row, end, to_position, row, part * size // FLUSH * FLUSH, end_block)
