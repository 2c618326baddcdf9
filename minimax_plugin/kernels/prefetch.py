"""Plan a decode step, and start its first pages on their way to L2, while the kernel before it still runs.

That kernel may yet write the lengths and the table, so this is a guess. It is read past L1, which must
keep nothing stale, and held in bounds. A wrong guess costs a read and changes no result.
"""

import torch
import triton
import triton.language as tl

from .device import provided
from .shared_pages import PROBED_BLOCK
from .shares import LANES, count_off, scored_blocks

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
def guess(
    batch: tl.tuple,
    choice: tl.tuple,
    key_source: tl.tuple,
    table_source: tl.tuple,
    table_rows: tl.tensor,
    table_height: tl.tensor,
    shares: tl.tensor,
    sharers: tl.tensor,
    page_bytes: tl.tensor,
    pages_ahead: tl.tensor,
    ENTRIES_PER_PAGE: tl.constexpr,
) -> tl.tuple:
    """Each request's scored blocks, and what `find_request` would make of them with one tile a request.

    It prefetches this program's first pages, or the first request's where others share those.
    """
    _, _, seq_lens, lens_stride, requests, _, _ = batch
    keys, page_stride, _, _, pages = key_source
    table, row_stride, column_stride, rows_stride = table_source
    lane = tl.arange(0, LANES)
    real = provided(lane < requests, pages_ahead > 0)
    length = tl.load(seq_lens + lane * lens_stride, mask=real, other=0, cache_modifier=".cg")
    rows = lane.to(tl.int64)
    if table_rows is not None:
        rows = tl.load(table_rows + lane * rows_stride, mask=real, other=0, cache_modifier=".cg").to(tl.int64)
    rows = tl.minimum(tl.maximum(rows, 0), table_height - 1)
    probes = table + rows * row_stride + PROBED_BLOCK * column_stride
    probed = tl.load(probes, mask=provided(real, sharers > 0), other=0, cache_modifier=".cg").to(tl.int32)

    blocks = scored_blocks(length.to(tl.int32) - 1, choice)
    request, number, run = tl.cast(LANES, tl.int32), tl.cast(0, tl.int32), tl.cast(1, tl.int32)
    if tl.sum(blocks) > 0:
        run = tl.cdiv(tl.sum(blocks), shares)
        request, number = count_off(tl.cdiv(blocks, run), tl.program_id(0))
        alike = (probed == tl.sum(tl.where(lane == 0, probed, 0))) & (blocks > PROBED_BLOCK)
        shared = (sharers > 0) & (tl.sum(alike.to(tl.int32)) > 1)
        owner = lane == tl.where(shared, 0, request)
        block = tl.where(shared, tl.program_id(0) * pages_ahead, number * run) + lane
        wanted = lane < tl.where(shared, pages_ahead, tl.minimum(run, pages_ahead))
        wanted &= block < tl.sum(tl.where(owner, blocks, 0))
        row = tl.sum(tl.where(owner, rows.to(tl.int32), 0)).to(tl.int64)
        entry = tl.load(table + row * row_stride + block * column_stride, mask=wanted, cache_modifier=".cg")
        page = (entry // ENTRIES_PER_PAGE).to(tl.int64)
        size = tl.where(wanted & (page >= 0) & (page < pages), page_bytes, 0)
        pieces = [keys + page * page_stride, size]
        tl.inline_asm_elementwise(_FIRST_WARP_PREFETCHES, "=&r,l,r", pieces, tl.int32, is_pure=False, pack=1)
    return blocks, (request, number, run)
