"""Schedule a decode program and prefetch its first pages to L2, while the previous kernel still runs (PDL).

That kernel may yet write the lengths and the block table, so this is speculative. The loads bypass L1, so
that it keeps no stale value, and every page is bounds-checked. After its wait, the scorer keeps the schedule
only if `schedule_holds`. A wrong guess wastes a read and changes no result.
"""

import torch
import triton
import triton.language as tl

from ..common.device import provided
from ..common.paging import LANES, entry_ptr, table_row
from .qk import Keys
from .scheduler import ScoreParams, find_owner, request_work, scored_blocks
from .shared_prefix import PROBED_BLOCK

PREFETCH_BYTES = 2**15
"""For each program. More would slow the previous kernel down. Measured on an H100."""

_FIRST_WARP_PREFETCHES = tl.constexpr(
    """{
    .reg .pred go;
    mov.u32 $0, %tid.x;
    setp.lt.u32 go, $0, 32;
    setp.ne.and.u32 go, $2, 0, go;
    @go cp.async.bulk.prefetch.L2.global [$1], $2;
    }"""
)


def arguments(key_pages: torch.Tensor, num_requests: int) -> dict[str, int]:
    """A bulk prefetch needs contiguous, aligned pages, and the schedule needs a lane for each request."""
    size = key_pages.itemsize * key_pages.shape[1] * key_pages.shape[2]
    contiguous = key_pages.stride()[1:] == (key_pages.shape[2], 1)
    aligned = key_pages.data_ptr() % 16 == 0 and key_pages.stride(0) * key_pages.itemsize % 16 == 0
    possible = contiguous and aligned and num_requests <= LANES.value
    return {"page_bytes": size, "prefetch_pages": PREFETCH_BYTES // size if possible else 0}


@triton.jit
def speculate(
    params: ScoreParams, keys: Keys, may_share: tl.tensor, page_bytes: tl.tensor, prefetch_pages: tl.tensor
) -> tl.tuple:
    """Returns each request's scored blocks, and what `find_request` would return if each had one tile.

    It prefetches this program's first pages. If others share the first request's pages, the programs
    prefetch those between them instead.
    """
    lengths, table = params.batch.seq_lens, params.table
    lane = tl.arange(0, LANES)
    real = provided(lane < params.batch.requests, prefetch_pages > 0)
    length = tl.load(lengths.ptr + lane * lengths.stride, mask=real, other=0, cache_modifier=".cg")
    rows = table_row(table.rows, lane, real, ".cg")
    probes = entry_ptr(table, rows, PROBED_BLOCK)
    probed = tl.load(probes, mask=provided(real, may_share), other=0, cache_modifier=".cg").to(tl.int32)

    blocks = scored_blocks(params, length.to(tl.int32) - 1)
    request, index, split_size = tl.cast(LANES, tl.int32), tl.cast(0, tl.int32), tl.cast(1, tl.int32)
    if tl.sum(blocks) > 0:
        split_size = tl.cdiv(tl.sum(blocks), params.num_splits)
        request, index = find_owner(tl.cdiv(blocks, split_size), tl.program_id(0))
        like_first = (probed == tl.sum(tl.where(lane == 0, probed, 0))) & (blocks > PROBED_BLOCK)
        shared = may_share & (tl.sum(like_first.to(tl.int32)) > 1)
        owner = lane == tl.where(shared, 0, request)
        block = tl.where(shared, tl.program_id(0) * prefetch_pages, index * split_size) + lane
        wanted = lane < tl.where(shared, prefetch_pages, tl.minimum(split_size, prefetch_pages))
        wanted &= block < tl.sum(tl.where(owner, blocks, 0))
        entries = entry_ptr(table, tl.sum(tl.where(owner, rows, 0)), block)
        page = (tl.load(entries, mask=wanted, cache_modifier=".cg") // table.entries_per_page).to(tl.int64)
        size = tl.where(wanted & (page >= 0) & (page < keys.num_pages), page_bytes, 0)
        ranges = [keys.ptr + page * keys.stride_page, size]
        tl.inline_asm_elementwise(_FIRST_WARP_PREFETCHES, "=&r,l,r", ranges, tl.int32, is_pure=False, pack=1)
    return blocks, (request, index, split_size)


@triton.jit
def schedule_holds(params: ScoreParams, guessed_blocks: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Whether each request has at most one query tile, and as much work as `speculate` assumed."""
    tiles, blocks = request_work(params, tl.arange(0, LANES), BLOCK_M)
    return tl.sum(((tiles > 1) | (tiles * blocks != guessed_blocks)).to(tl.int32)) == 0
