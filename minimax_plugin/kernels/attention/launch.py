"""Attend for as many tokens at a time as the scratch memory holds partial results for."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from ...batch import Requests
from ...limits import HEAD_DIM
from ...settings import Scales
from ..common.device import describe
from ..common.launcher import Launch
from ..common.paging import batch_scalars, table_scalars
from . import configs
from .by_block import _attend_by_block
from .by_tile import _attend_by_tile
from .merge import _attend_merge
from .union import CAPACITY

ALIGN = 32
"""Each piece of the scratch starts on a cache line."""
MERGED = 64
"""Partial results that a program of the merge holds at a time."""


class Room(NamedTuple):
    """What one token of one KV head needs of the scratch."""

    group: int
    slots: int
    handed: int
    """Bytes, in whole words: one for each block."""
    listed: int

    def cut(self, count: int) -> list[int]:
        """For this many, in words: where the lse, partials, handed table and lists start, and the end."""
        each = (
            2,
            (self.slots + 1) * self.group,
            self.slots * self.group * HEAD_DIM // 2,
            self.handed // 4,
            self.listed,
        )
        return list(itertools.accumulate(triton.cdiv(count * words, ALIGN) * ALIGN for words in each))

    def holds(self, words: int) -> int:
        return (words - 5 * ALIGN) // (self.cut(ALIGN)[-1] // ALIGN)


def plan(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    ids: torch.Tensor,
    out: torch.Tensor,
    requests: Requests,
    scales: Scales,
    scratch_bytes: int,
) -> tuple[Callable[..., None], int]:
    """Returns a function of tensors like these, and the size of its fp32 scratch. `ids` is token-major."""
    (tokens, kv_heads, top_k), device = ids.shape, query.device
    gpu, group, count = describe(device), query.shape[1] // kv_heads, len(requests.seq_lens)
    width, slots = triton.next_power_of_2(group), max(configs.MOST_SPLITS, triton.next_power_of_2(top_k))
    longest, max_blocks = max(requests.longest_query(tokens), 1), requests.max_blocks
    config, tile = configs.tile_for(gpu, tokens * kv_heads, longest, width, slots)
    hands_over = not config.decode and min(max_blocks, tile * top_k) > CAPACITY.value
    splits = configs.splits_for(gpu, config, max(count, 1) * triton.cdiv(longest, tile) * kv_heads, top_k)
    programs = max(1, configs.BY_BLOCK.occupancy * gpu.num_sms // kv_heads)
    room = (
        Room(group, top_k, triton.cdiv(max_blocks, 4) * 4, programs)
        if hands_over
        else Room(group, splits - 1, 0, 0)
    )
    fit = room.holds(scratch_bytes // 4) // kv_heads
    if fit < 1:
        least = 4 * (5 * ALIGN + kv_heads * (room.cut(ALIGN)[-1] // ALIGN))
        raise ValueError(
            f"scratch must hold one token's partial results, which take {least} bytes, got {scratch_bytes}"
        )
    at_a_time = triton.cdiv(tokens, triton.cdiv(tokens, fit))
    lse_at, partial_at, handed_at, lists_at, words = room.cut(at_a_time * kv_heads)

    shared: dict[str, Any] = {"GROUP": group, "enable_fp_fusion": True, **gpu.pdl_options}
    paged = {**shared, "WIDTH": width, "PER_PAGE": requests.entries_per_page}
    paged["PAGE_STRIDES"] = (*key_pages.stride()[2:], *value_pages.stride()[2:])
    passes = []
    for first in range(0, tokens, at_a_time):
        some = range(first, min(first + at_a_time, tokens))
        common: tuple[float, ...] = (
            *query.stride(),
            *key_pages.stride()[:2],
            *value_pages.stride()[:2],
            len(key_pages),
        )
        common += (
            *batch_scalars(requests, some),
            *table_scalars(requests),
            lse_at,
            partial_at,
            handed_at,
            room.slots,
        )
        common += (room.handed, scales.scale * scales.k_scale * math.log2(math.e), scales.v_scale)
        tiles = count if config.decode and longest <= tile and count else len(some) // tile + count + 1
        visits = configs.MOST_VISITS if hands_over else 2**30
        by_tile = Launch(
            _attend_by_tile,
            (tiles, splits, kv_heads),
            device,
            (*common, *ids.stride(), *out.stride(), top_k, max_blocks, visits),
            TOKENS=tile,
            SLOTS=slots,
            KEYS=config.keys,
            DECODE=config.decode,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **paged,
        )
        by_block = merge = None
        if hands_over:
            scalars = (
                *common,
                max_blocks,
                lists_at,
                min(configs.chunk_for(programs, len(some), max_blocks), len(some)),
                tile,
            )
            sizes: dict[str, Any] = {"ROWS": configs.BY_BLOCK.rows, "num_warps": configs.BY_BLOCK.num_warps}
            stages = configs.BY_BLOCK.num_stages if gpu.shared_bytes >= 2**17 else 1
            by_block = Launch(
                _attend_by_block,
                (programs, 1, kv_heads),
                device,
                scalars,
                num_stages=stages,
                **sizes,
                **paged,
            )
        if room.slots:
            heads = MERGED // slots
            shares = max(1, min(triton.cdiv(group, heads), 4 * gpu.num_sms // (len(some) * kv_heads)))
            scalars = (*out.stride(), some.start, some.stop, lse_at, partial_at, room.slots)
            merge = Launch(
                _attend_merge,
                (len(some), shares, kv_heads),
                device,
                scalars,
                SLOTS=slots,
                HEADS=heads,
                **shared,
            )
        passes.append((by_tile, by_block, merge))

    def run(
        tensors: tuple[torch.Tensor, ...],
        ids: torch.Tensor,
        out: torch.Tensor,
        requests: Requests,
        scratch: torch.Tensor,
    ) -> None:
        pointers = (
            *tensors,
            scratch,
            requests.query_start,
            requests.seq_lens,
            requests.block_table,
            requests.table_rows,
        )
        for by_tile, by_block, merge in passes:
            by_tile(ids, out, *pointers)
            if by_block:
                by_block(*pointers)
            if merge:
                merge(out, scratch)

    return run, words
