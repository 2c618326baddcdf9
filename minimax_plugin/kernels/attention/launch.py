"""Attend for as many tokens at a time as the scratch memory holds partial results for."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton

from ...common.batch import Requests
from ...common.settings import Scales
from ..common.device import Gpu, describe, register_limit
from ..common.launcher import Launch
from ..common.paging import LANES, batch_scalars, table_scalars
from . import by_block, configs
from .by_tile import _attend_by_tile
from .by_tile_sm90 import _attend_by_tile_sm90
from .by_token_sm90 import _attend_by_token_sm90
from .merge import _attend_merge, _attend_merge_splits
from .room import Room
from .tiles import RECORD, _attend_plan
from .union import CAPACITY

READ, IDS, OUT, SCRATCH, STEP, SCALES = (0, 1, 2), (3,), (4,), (5,), (6, 7, 8, 9), (10, 11)
"""The places, among a call's values, of those that a kernel takes."""
LOG2_E = math.log2(math.e)


def plan(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    ids: torch.Tensor,
    out: torch.Tensor,
    requests: Requests,
    scratch_bytes: int,
) -> tuple[Callable[..., None], int]:
    """Returns a function of tensors like these, and the size of its fp32 scratch. `ids` is token-major."""
    (tokens, kv_heads, top_k), device = ids.shape, query.device
    gpu, group, count = describe(device), query.shape[1] // kv_heads, len(requests.seq_lens)
    width, slots = triton.next_power_of_2(group), max(configs.MOST_SPLITS, triton.next_power_of_2(top_k))
    longest, max_blocks = max(requests.longest_query(tokens), 1), requests.max_blocks
    hopper = _takes_sm90(gpu, key_pages, value_pages)
    by_token = hopper and configs.goes_by_token(longest, tokens * kv_heads)
    config, tile = configs.tile_for(gpu, 1 if by_token else longest, width, slots)
    sm90 = hopper and not config.decode
    hands_over = not config.decode and min(max_blocks, tile * top_k) > CAPACITY.value
    busy = min(max(count, 1) * triton.cdiv(longest, tile), tokens // tile + count) * kv_heads
    splits = configs.splits_for(gpu, config, busy, top_k)
    gatherers = max(1, configs.GATHERERS_PER_SM * gpu.num_sms // kv_heads)
    record = RECORD.value if sm90 else 0
    parked = splits if by_token and splits > 1 else splits - 1  # A tile's first split waits in `out`.
    partials, handed, listed = (
        (top_k, triton.cdiv(max_blocks, 4) * 4, gatherers) if hands_over else (parked, 0, 0)
    )
    room = Room(group, partials, handed, listed, triton.cdiv(record, tile), (count + 1) * kv_heads * record)
    fit = room.holds(scratch_bytes // 4) // kv_heads
    if fit < 1:
        raise ValueError(
            f"scratch must hold one token's partial results, which take {4 * room.least(kv_heads)} bytes, "
            f"got {scratch_bytes}"
        )
    at_a_time = triton.cdiv(tokens, triton.cdiv(tokens, fit))
    cuts = room.cut(at_a_time * kv_heads)

    every: dict[str, Any] = {"GROUP": group, "enable_fp_fusion": True, **gpu.pdl_options}
    reading = {**every, "WIDTH": width, "PAGE_STRIDES": (*key_pages.stride()[2:], *value_pages.stride()[2:])}
    tiling: dict[str, Any] = {"PER_PAGE": requests.entries_per_page, "TOKENS": tile, "SLOTS": slots}
    reads = (*query.stride(), *key_pages.stride()[:2], *value_pages.stride()[:2])
    choices = (*ids.stride(), *out.stride(), top_k, max_blocks, configs.MOST_VISITS if hands_over else 2**30)
    merged = (cuts.lse_at, cuts.partial_at, room.slots)

    def scalars_of(some: range) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those that describe the step, and those that say where its results go."""
        step = (len(key_pages), *batch_scalars(requests, some), *table_scalars(requests), *merged)
        return step, (*out.stride(), some.start, some.stop, *merged)

    def pass_by_token(some: range) -> Iterator[tuple[Launch, tuple[int, ...]]]:
        step, results = scalars_of(some)
        options = {"PAGE_STRIDES": reading["PAGE_STRIDES"], "PER_PAGE": tiling["PER_PAGE"], **every}
        grid, scalars = (len(some), splits, kv_heads), (*reads, *step, *choices[:-1])
        launch = Launch(_attend_by_token_sm90, grid, device, scalars, SLOTS=slots, **options)
        yield launch, READ + IDS + OUT + SCRATCH + STEP + SCALES
        if room.slots:
            grid, options = (len(some), group, kv_heads), {"SLOTS": configs.MOST_SPLITS, **every}
            yield Launch(_attend_merge_splits, grid, device, results, num_warps=2, **options), OUT + SCRATCH

    def pass_by_tile(some: range) -> Iterator[tuple[Launch, tuple[int, ...]]]:
        step, results = scalars_of(some)
        step += (cuts.flags_at, cuts.handed_at, room.handed)
        tiles = count if config.decode and longest <= tile and count else len(some) // tile + count + 1
        if sm90:
            scalars = (*step, *choices, cuts.records_at, splits)
            launch = Launch(
                _attend_plan,
                (tiles, 1, kv_heads),
                device,
                scalars,
                num_warps=max(1, tile * slots // 64),
                **tiling,
                **every,
            )
            yield launch, IDS + OUT + SCRATCH + STEP
            grid = (min(tiles * splits, max(1, gpu.num_sms // kv_heads)), 1, kv_heads)
            scalars = (*reads, *results, cuts.records_at, tiles, splits)
            options = {"TOKENS": tile, **register_limit(12), **reading}
            launch = Launch(_attend_by_tile_sm90, grid, device, scalars, **options)
            yield launch, READ + OUT + SCRATCH + SCALES
        else:
            options = {
                "KEYS": config.keys,
                "DECODE": config.decode,
                "num_warps": config.num_warps,
                "num_stages": config.num_stages,
            }
            scalars, options = (*reads, *step, *choices), {**options, **tiling, **reading}
            launch = Launch(_attend_by_tile, (tiles, splits, kv_heads), device, scalars, **options)
            yield launch, READ + IDS + OUT + SCRATCH + STEP + SCALES
        if hands_over:
            chunk = configs.chunk_for(gatherers, len(some), max_blocks)
            scalars = (*reads, *step, max_blocks, cuts.lists_at, chunk, tile)
            options = {"PER_PAGE": requests.entries_per_page, "SM90": sm90, "num_stages": 1, **reading}
            kernel = by_block.in_gluon if sm90 else by_block.in_triton
            launch = Launch(kernel, (gatherers, 1, kv_heads), device, scalars, **options)
            yield launch, READ + SCRATCH + STEP + SCALES
        if room.slots:
            heads = min(width, configs.MERGED_HEADS)
            shares = triton.cdiv(group, heads)
            programs = max(
                configs.MERGES_PER_SM * gpu.num_sms // (shares * kv_heads),
                triton.cdiv(len(some), LANES.value),
            )
            grid, options = (
                (min(len(some), programs), shares, kv_heads),
                {"num_warps": 1, **every},
            )
            yield Launch(_attend_merge, grid, device, results, HEADS=heads, **options), OUT + SCRATCH

    one_pass = pass_by_token if by_token else pass_by_tile
    launches = [
        (launch, operator.itemgetter(*places))
        for first in range(0, tokens, at_a_time)
        for launch, places in one_pass(range(first, min(first + at_a_time, tokens)))
    ]

    def run(
        tensors: tuple[torch.Tensor, ...],
        ids: torch.Tensor,
        out: torch.Tensor,
        requests: Requests,
        scales: Scales,
        scratch: torch.Tensor,
    ) -> None:
        table, lengths, starts, rows = requests[:4]
        qk_scale, v_scale = float(scales.scale * scales.k_scale) * LOG2_E, float(scales.v_scale)
        values = (*tensors, ids, out, scratch, starts, lengths, table, rows, qk_scale, v_scale)
        for launch, pick in launches:
            launch(*pick(values))

    return run, cuts.end


def _takes_sm90(gpu: Gpu, *caches: torch.Tensor) -> bool:
    """It copies 16 bytes at a time, where Triton can tell from the arguments that they are aligned."""
    return gpu.has_wgmma and all(
        pages.stride(3) == 1 and not any(each % 16 for each in (pages.data_ptr(), *pages.stride()[:3]))
        for pages in caches
    )
