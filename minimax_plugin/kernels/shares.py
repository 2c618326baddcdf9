"""How the scorer's programs divide the work, from the lengths on the device.

All the work is cut into equal runs of blocks, and each program finds its own by counting. So a ragged
batch is balanced, and a graph captured for the longest context costs only what is live.

`batch` and `choice` are bundles of the scorer's arguments. `lane` is `0 .. LANES - 1`, made by the caller
because Gluon and Triton make it differently.
"""

import triton
import triton.language as tl

from .. import limits

BLOCK = tl.constexpr(limits.BLOCK_SIZE)
LANES = tl.constexpr(32)
"""Things are counted a warp's width at a time, which needs no barrier."""
ANY_VALUE = (
    *("pages", "table", "table_row", "table_column", "table_rows", "table_rows_stride"),
    *("query_start", "start_stride", "seq_lens", "lens_stride", "requests", "first_token", "end_token"),
    *("top_k", "local_blocks", "max_blocks", "shares"),
)
"""The scorers' arguments whose values must not cause a compile."""


@triton.jit
def visible_blocks(position: tl.tensor) -> tl.tensor:
    """How many blocks a token sees: none at a negative position."""
    return tl.maximum(position + BLOCK, 0) // BLOCK


@triton.jit
def scored_blocks(position: tl.tensor, choice: tl.tuple) -> tl.tensor:
    top_k, local_blocks, max_blocks = choice
    visible = tl.minimum(visible_blocks(position), max_blocks)
    return tl.where(visible > top_k, visible - local_blocks, 0)


@triton.jit
def request_tokens(batch: tl.tuple, request: tl.tensor) -> tl.tuple:
    """A request's tokens in this pass, and what to add to a token's index to get its position."""
    query_start, start_stride, seq_lens, lens_stride, requests, first_token, end_token = batch
    real = request < requests
    begin = tl.load(query_start + request * start_stride, mask=real, other=0).to(tl.int32)
    end = tl.load(query_start + (request + 1) * start_stride, mask=real, other=0).to(tl.int32)
    length = tl.load(seq_lens + request * lens_stride, mask=real, other=0).to(tl.int32)
    return tl.maximum(begin, first_token), tl.minimum(end, end_token), length - end


@triton.jit
def _work(
    batch: tl.tuple,
    choice: tl.tuple,
    request: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
) -> tl.tuple:
    """The query tiles, and the scored blocks in whole flushes, of these requests."""
    begin, end, to_position = request_tokens(batch, request)
    tiles = tl.cdiv(tl.maximum(end - begin, 0) * HEADS, ROWS)
    return tiles, tl.cdiv(scored_blocks(end - 1 + to_position, choice), FLUSH) * FLUSH


@triton.jit
def work_is(
    blocks: tl.tensor, batch: tl.tuple, choice: tl.tuple, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Whether each of the first `LANES` requests scores this many blocks, for one tile of queries."""
    tiles, scored = _work(batch, choice, tl.arange(0, LANES), HEADS, ROWS, 1)
    return tl.sum(((tiles > 1) | (tiles * scored != blocks)).to(tl.int32)) == 0


@triton.jit
def count_off(programs: tl.tensor, number: tl.tensor) -> tl.tuple:
    """How many owners of these programs come wholly before program `number`, and its number after them."""
    earlier = tl.cumsum(programs) <= number
    return tl.sum(earlier.to(tl.int32)), number - tl.sum(tl.where(earlier, programs, 0))


@triton.jit
def find_request(
    batch: tl.tuple,
    choice: tl.tuple,
    lane: tl.tensor,
    requests: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
) -> tl.tuple:
    """Cut the work into `shares` runs, and at most one short run more for each tile.

    Returns this program's request (`requests` or more if it has none), its number among that
    request's programs, and the length of a run.
    """
    tiles, blocks = _work(batch, choice, lane, HEADS, ROWS, FLUSH)
    work = tiles * blocks
    for first in range(LANES, requests, LANES):
        later_tiles, later_blocks = _work(batch, choice, first + lane, HEADS, ROWS, FLUSH)
        work += later_tiles * later_blocks
    run = tl.maximum(tl.cdiv(tl.sum(work), shares), FLUSH)

    request, number = count_off(tiles * tl.cdiv(blocks, run), tl.program_id(0))
    counted = tl.cast(LANES, tl.int32)
    while (request == counted) & (counted < requests):
        more_tiles, more_blocks = _work(batch, choice, counted + lane, HEADS, ROWS, FLUSH)
        passed, number = count_off(more_tiles * tl.cdiv(more_blocks, run), number)
        request += passed
        counted += LANES
    return request, number, run


@triton.jit
def find_run(
    begin: tl.tensor,
    end: tl.tensor,
    to_position: tl.tensor,
    choice: tl.tuple,
    lane: tl.tensor,
    number: tl.tensor,
    run: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
) -> tl.tuple:
    """The first row of queries, and the first and the end block, for a request's program `number`.

    Neighbouring programs take the same run for different tiles, and so meet its keys in L2. Early tiles
    do not see late runs. Those pairs are left out of the count, so the idle programs all come last.
    """
    top_k, local_blocks, _ = choice
    tiles = tl.cdiv((end - begin) * HEADS, ROWS)
    part = number
    tile = tl.cast(0, tl.int32)
    if tiles > 1:
        # Every tile takes the runs that the first token scores.
        part = tl.minimum(number // tiles, scored_blocks(begin + to_position, choice) // run)
        number -= part * tiles
        parts = tl.cdiv(scored_blocks(end - 1 + to_position, choice) + FLUSH, run)
        counted = part + 0
        while (part == counted) & (counted < parts):
            first_block = (counted + lane) * run // FLUSH * FLUSH
            first_token = tl.maximum(first_block + local_blocks, top_k) * BLOCK - to_position
            first_tile = tl.maximum(first_token - begin, 0) * HEADS // ROWS
            passed, number = count_off(tl.where(first_token < end, tiles - first_tile, 0), number)
            part += passed
            counted += LANES
        tile = tl.maximum(tiles - 1 - number, 0)
    first_row = begin * HEADS + tile * ROWS
    last_token = tl.minimum((first_row + ROWS - 1) // HEADS, end - 1)
    end_block = tl.minimum((part + 1) * run // FLUSH * FLUSH, scored_blocks(last_token + to_position, choice))
    return first_row, part * run // FLUSH * FLUSH, end_block
