"""Plan a decode step, and start its first pages on their way to L2, while the kernel before it still runs.

That kernel may yet write the lengths and the table, so this is a guess. It is read past L1, which must
keep nothing stale, and held in bounds. A wrong guess costs a read and changes no result.
"""

import torch
import triton
import triton.language as tl

from ..common.device import provided
from ..common.paging import LANES, entry_ptr, table_row
from .qk import Keys
from .scheduler import Scoring, count_off, scored_blocks
from .shared_prefix import PROBED_BLOCK

AHEAD_BYTES = 2**15
"""For each program. More would hold up the kernel before. Measured on an H100."""

_FIRST_WARP_PREFETCHES = tl.constexpr(
    """{
    .reg .pred go;
    mov.u32 $0, %tid.x;
    setp.lt.u32 go, $0, 32;
    setp.ne.and.u32 go, $2, 0, go;
    @go cp.async.bulk.prefetch.L2.global [$1], $2;
    }"""
)


def extent(key_pages: torch.Tensor, requests: int) -> tuple[int, int]:
    """A page's bytes and the pages for each program: none unless a page is one aligned piece of memory."""
    size = key_pages.itemsize * key_pages.shape[1] * key_pages.shape[2]
    whole = key_pages.stride()[1:] == (key_pages.shape[2], 1)
    aligned = key_pages.data_ptr() % 16 == 0 and key_pages.stride(0) * key_pages.itemsize % 16 == 0
    return size, AHEAD_BYTES // size if whole and aligned and requests <= LANES.value else 0


@triton.jit
def guess(job: Scoring, keys: Keys, sharing: tl.tensor, page_bytes: tl.tensor, ahead: tl.tensor) -> tl.tuple:
    """Each request's scored blocks, and what `find_request` would make of them with one tile a request.

    It prefetches this program's first `ahead` pages, or the first request's where others share those.
    """
    batch, table = job.batch, job.table
    lane = tl.arange(0, LANES)
    real = provided(lane < batch.requests, ahead > 0)
    length = tl.load(batch.seq_lens_ptr + lane * batch.stride_len, mask=real, other=0, cache_modifier=".cg")
    rows = table_row(table, lane, real, ".cg")
    probes = entry_ptr(table, rows, PROBED_BLOCK)
    probed = tl.load(probes, mask=provided(real, sharing), other=0, cache_modifier=".cg").to(tl.int32)

    blocks = scored_blocks(job, length.to(tl.int32) - 1)
    request, number, size = tl.cast(LANES, tl.int32), tl.cast(0, tl.int32), tl.cast(1, tl.int32)
    if tl.sum(blocks) > 0:
        size = tl.cdiv(tl.sum(blocks), job.num_splits)
        request, number = count_off(tl.cdiv(blocks, size), tl.program_id(0))
        alike = (probed == tl.sum(tl.where(lane == 0, probed, 0))) & (blocks > PROBED_BLOCK)
        shared = sharing & (tl.sum(alike.to(tl.int32)) > 1)
        owner = lane == tl.where(shared, 0, request)
        block = tl.where(shared, tl.program_id(0) * ahead, number * size) + lane
        wanted = lane < tl.where(shared, ahead, tl.minimum(size, ahead))
        wanted &= block < tl.sum(tl.where(owner, blocks, 0))
        entries = entry_ptr(table, tl.sum(tl.where(owner, rows, 0)), block)
        page = (tl.load(entries, mask=wanted, cache_modifier=".cg") // table.entries_per_page).to(tl.int64)
        fetched = tl.where(wanted & (page >= 0) & (page < keys.pages), page_bytes, 0)
        pieces = [keys.ptr + page * keys.stride_page, fetched]
        tl.inline_asm_elementwise(_FIRST_WARP_PREFETCHES, "=&r,l,r", pieces, tl.int32, is_pure=False, pack=1)
    return blocks, (request, number, size)
