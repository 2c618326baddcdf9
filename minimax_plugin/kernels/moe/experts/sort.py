"""A counting sort of the pairs by expert, and the list of tiles that the grouped GEMMs work through.

The order within an expert comes from atomics, and may vary. No result depends on it, since a GEMM computes
each row alone.
"""

import triton
import triton.language as tl

from ...common.device import wait_for_inputs
from .ids import SKIPPED, local_experts
from .workspace import SORT_CHUNK, TILE_RECORD, Offsets, region

BLOCK = tl.constexpr(16)
"""The chunks of counts, or the tiles, that a program handles at once."""
sort_kernel = triton.jit(
    do_not_specialize=["first_pair", "pairs", "max_tiles"],
    do_not_specialize_on_alignment=["topk_ids_ptr", "expert_map_ptr"],
)


@sort_kernel
def _experts_count(
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    offsets: Offsets,
    first_pair: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    MAP_LENGTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Counts a chunk's pairs for each expert. Each one's expert and rank in the chunk go to `sorted_rows`."""
    counts_ptr = region(scratch_ptr, offsets.counts, tl.int32) + tl.program_id(0) * EXPERTS_PAD
    pair = tl.program_id(0) * SORT_CHUNK + tl.arange(0, SORT_CHUNK)
    wait_for_inputs(USE_PDL)
    ids = tl.load(topk_ids_ptr + first_pair + pair, mask=pair < pairs, other=SKIPPED)
    tl.store(counts_ptr + tl.arange(0, EXPERTS_PAD), 0)
    expert = local_experts(ids, expert_map_ptr, EXPERTS, MAP_LENGTH)
    tl.debug_barrier()
    rank = tl.atomic_add(counts_ptr + expert, 1, mask=expert >= 0, sem="relaxed")
    packed = tl.where(expert >= 0, expert * SORT_CHUNK + rank, expert)
    tl.store(region(scratch_ptr, offsets.sorted_rows, tl.int32) + pair, packed, mask=pair < pairs)


@sort_kernel
def _experts_place(
    scratch_ptr: tl.tensor,
    offsets: Offsets,
    pairs: tl.tensor,
    max_tiles: tl.tensor,
    SLOTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Gives each of a chunk's pairs its sorted row. One with no expert keeps its `SKIPPED` or `INVALID`."""
    counts_ptr, chunks = region(scratch_ptr, offsets.counts, tl.int32), tl.cdiv(pairs, SORT_CHUNK)
    rows_ptr = region(scratch_ptr, offsets.sorted_rows, tl.int32)
    pair = tl.program_id(0) * SORT_CHUNK + tl.arange(0, SORT_CHUNK)
    wait_for_inputs(USE_PDL)
    packed = tl.load(rows_ptr + pair, mask=pair < pairs, other=SKIPPED)

    in_all, in_earlier = tl.zeros((BLOCK, EXPERTS_PAD), tl.int32), tl.zeros((BLOCK, EXPERTS_PAD), tl.int32)
    for first in range(0, chunks, BLOCK):
        chunk = first + tl.arange(0, BLOCK)[:, None]
        counts = tl.load(
            counts_ptr + chunk * EXPERTS_PAD + tl.arange(0, EXPERTS_PAD), chunk < chunks, other=0
        )
        in_all += counts
        in_earlier += tl.where(chunk < tl.program_id(0), counts, 0)
    totals = tl.sum(in_all, 0)
    starts = tl.cumsum(totals) - totals

    expert, rank = tl.maximum(packed, 0) // SORT_CHUNK, packed % SORT_CHUNK
    row = tl.gather(starts + tl.sum(in_earlier, 0), expert, 0) + rank
    tl.store(rows_ptr + pair, row, mask=packed >= 0)
    tl.store(region(scratch_ptr, offsets.tokens, tl.int32) + row, pair // SLOTS, mask=packed >= 0)
    _list_tiles(region(scratch_ptr, offsets.tiles, tl.int32), starts, totals, max_tiles, BLOCK_M)


@triton.jit
def _list_tiles(
    tiles_ptr: tl.tensor, starts: tl.tensor, totals: tl.tensor, max_tiles: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    """The programs share the writing. Past the last tile, the records say that they have no rows."""
    own_tiles = (totals + BLOCK_M - 1) // BLOCK_M
    tile_starts, all_tiles = tl.cumsum(own_tiles) - own_tiles, tl.sum(own_tiles)
    for first in range(tl.program_id(0) * BLOCK, max_tiles, tl.num_programs(0) * BLOCK):
        tile = first + tl.arange(0, BLOCK)
        skipped = (tile[:, None] - tile_starts) * BLOCK_M
        owns = (skipped >= 0) & (skipped < totals)
        record_ptr, inside = tiles_ptr + tile * TILE_RECORD, tile < max_tiles
        tl.store(record_ptr, tl.sum(tl.where(owns, tl.arange(0, totals.shape[0]), 0), 1), inside)
        tl.store(record_ptr + 1, tl.sum(tl.where(owns, starts + skipped, 0), 1), inside)
        tl.store(record_ptr + 2, tl.sum(tl.where(owns, tl.minimum(totals - skipped, BLOCK_M), 0), 1), inside)
        tl.store(record_ptr + 3, all_tiles, inside)


@triton.jit
def read_tile(tiles_ptr: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """Its expert, its first sorted row, and how many rows it has."""
    record_ptr = tiles_ptr + tile * TILE_RECORD
    return tl.load(record_ptr), tl.load(record_ptr + 1), tl.load(record_ptr + 2)


@triton.jit
def count_tiles(tiles_ptr: tl.tensor) -> tl.tensor:
    return tl.load(tiles_ptr + 3)
