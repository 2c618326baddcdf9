"""Paged addressing: from a token to its request, from there to its row of the table, and on to a page.

A kernel builds these tuples from its flat arguments. `lane` is `0 .. LANES - 1`, made by the caller because
Gluon and Triton make it differently.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common import limits
from ...common.batch import Requests
from .device import provided

BLOCK = tl.constexpr(limits.BLOCK_SIZE)
LANES = tl.constexpr(32)
"""Scans take a warp's width at a time, which needs no barrier."""


class Vector(NamedTuple):
    ptr: tl.tensor
    stride: tl.tensor


class Batch(NamedTuple):
    query_start: Vector
    seq_lens: Vector
    requests: tl.tensor
    first_token: tl.tensor
    end_token: tl.tensor  # One launch may serve only some of the tokens.


class TableRows(NamedTuple):
    """Each request's row of the block table. Without `ptr`, that is the request's own index."""

    ptr: tl.tensor | None
    stride: tl.tensor
    height: tl.tensor


class BlockTable(NamedTuple):
    ptr: tl.tensor
    stride_row: tl.tensor
    stride_block: tl.tensor
    entries_per_page: tl.tensor
    rows: TableRows


def batch_arguments(requests: Requests, tokens: range) -> dict[str, int]:
    """The integers from which a kernel builds its `Batch`, by the names of its parameters."""
    return {
        "stride_query_start": requests.query_start.stride(0),
        "stride_seq_lens": requests.seq_lens.stride(0),
        "num_requests": len(requests.seq_lens),
        "first_token": tokens.start,
        "end_token": tokens.stop,
    }


def table_arguments(requests: Requests, num_pages: int) -> dict[str, int]:
    """The integers of a kernel's `BlockTable`, and the bound on its pages, by its parameters' names."""
    table, rows = requests.block_table, requests.table_rows
    return {
        "stride_table_row": table.stride(0),
        "stride_table_block": table.stride(1) * requests.entries_per_page,
        "stride_table_rows": 0 if rows is None else rows.stride(0),
        "table_height": len(table),
        "ENTRIES_PER_PAGE": requests.entries_per_page,
        "num_pages": num_pages,
    }


@triton.jit
def visible_blocks(position: tl.tensor) -> tl.tensor:
    """How many blocks a token sees: none at a negative position."""
    return tl.maximum(position + BLOCK, 0) // BLOCK


@triton.jit
def request_tokens(batch: Batch, request: tl.tensor) -> tl.tuple:
    """A request's tokens in this launch, and what to add to a token's index to get its position."""
    starts, lengths, real = batch.query_start, batch.seq_lens, request < batch.requests
    begin = tl.load(starts.ptr + request * starts.stride, mask=real, other=0).to(tl.int32)
    end = tl.load(starts.ptr + (request + 1) * starts.stride, mask=real, other=0).to(tl.int32)
    length = tl.load(lengths.ptr + request * lengths.stride, mask=real, other=0).to(tl.int32)
    return tl.maximum(begin, batch.first_token), tl.minimum(end, batch.end_token), length - end


@triton.jit
def find_token(batch: Batch, token: tl.tensor, lane: tl.tensor) -> tl.tuple:
    """A token's request, and its position there: negative if it is padding."""
    starts, lengths, request = batch.query_start, batch.seq_lens, -1
    for first in range(0, batch.requests + 1, LANES):
        ptrs = starts.ptr + (first + lane) * starts.stride
        start = tl.load(ptrs, mask=first + lane <= batch.requests, other=2**31 - 1)
        request += tl.sum((start <= token).to(tl.int32))
    real = (request >= 0) & (request < batch.requests)
    end = tl.load(starts.ptr + (request + 1) * starts.stride, mask=real, other=0).to(tl.int32)
    length = tl.load(lengths.ptr + request * lengths.stride, mask=real, other=0).to(tl.int32)
    return request, tl.where(real, length - end + token, -1)


@triton.jit
def table_row(rows: TableRows, request: tl.tensor, real: tl.tensor, CACHE: tl.constexpr) -> tl.tensor:
    """A request's row of the block table. A padding request's may be garbage, so it is clamped."""
    if rows.ptr is None:
        return request
    else:
        row = tl.load(rows.ptr + request * rows.stride, mask=real, other=0, cache_modifier=CACHE)
        return tl.minimum(tl.maximum(row.to(tl.int32), 0), rows.height - 1)


@triton.jit
def entry_ptr(table: BlockTable, row: tl.tensor, block: tl.tensor) -> tl.tensor:
    return table.ptr + row.to(tl.int64) * table.stride_row + block * table.stride_block


@triton.jit
def checked_row(rows: TableRows, request: tl.tensor, real: tl.tensor) -> tl.tensor:
    """A request's row of the block table for `load_pages`, or -1 if the table has no such row."""
    if rows.ptr is None:
        return request
    else:
        row = tl.load(rows.ptr + request * rows.stride, mask=real, other=0)
        return tl.where((row >= 0) & (row < rows.height), row, -1).to(tl.int32)


@triton.jit
def load_pages(
    table: BlockTable, row: tl.tensor, block: tl.tensor, mask: tl.tensor, num_pages: tl.tensor
) -> tl.tuple:
    """The blocks' pages, and which blocks in `mask` have none. Those get page 0, which is safe to read."""
    entry = tl.load(entry_ptr(table, row, block), mask=provided(mask, row >= 0), other=-1)
    page = entry // table.entries_per_page
    exists = (entry >= 0) & (page < num_pages) & (entry % table.entries_per_page == 0)
    return tl.where(exists, page, 0).to(tl.int32), mask & ~exists
