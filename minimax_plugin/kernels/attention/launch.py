"""Bind the arguments of the kernels that `schedule` chose.

A name means the same in all of the attention's kernels, so each takes what it declares from one dict. If the
workspace cannot hold all tokens' partial results, the tokens are served in several passes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ...common.batch import REQUEST_TENSORS, Requests
from ...runtime.launch import Launch, Values
from ..common.device import cdiv, register_limit
from ..common.paging import LANES, batch_arguments, table_arguments
from . import configs, kv_major
from .merge import _attend_merge, _attend_merge_splits
from .q_major import _attend_q_major
from .schedule import Schedule
from .tiles import _attend_plan_tiles

TENSORS = ("query", "key_pages", "value_pages", "blocks", "out", "scratch", *REQUEST_TENSORS)
PER_CALL = {"qk_scale": "qk_scale", "v_scale": "v_scale"} | {f"{name}_ptr": name for name in TENSORS}
"""The parameters whose values come with each call, and the names of those values."""
Bind = Callable[..., Launch]


def plan(tensors: Values, requests: Requests, scratch_bytes: int) -> tuple[list[Launch], int]:
    """The launches for tensors like these, and how many fp32 words of scratch they use.

    `blocks` is token-major, with a row for each token.
    """
    query, key_pages, value_pages = tensors["query"], tensors["key_pages"], tensors["value_pages"]
    blocks, tokens = tensors["blocks"], len(query)
    schedule = Schedule(key_pages, value_pages, blocks, query.shape[1], requests)
    per_pass, offsets = schedule.workspace(tokens, scratch_bytes)
    shared = {
        "q_strides": query.stride(),
        "out_strides": tensors["out"].stride(),
        "cache_strides": (*key_pages.stride()[:2], *value_pages.stride()[:2]),
        "PAGE_STRIDES": (*key_pages.stride()[2:], *value_pages.stride()[2:]),
        **table_arguments(requests, len(key_pages)),
        "stride_blocks_token": blocks.stride(0),
        "stride_blocks_head": blocks.stride(1),
        "stride_blocks_slot": blocks.stride(2),
        "offsets": offsets,
        "stride_overflow": schedule.overflow_bytes,
        "top_k": schedule.top_k,
        "max_blocks": schedule.max_blocks,
        "max_list_len": configs.OVERFLOW_LIST_LEN if schedule.can_overflow else 2**30,
        "splits": schedule.splits,
        "num_partials": schedule.num_partials,
        "GROUP": schedule.group,
        "GROUP_PAD": schedule.group_pad,
        "TOP_K_PAD": schedule.top_k_pad,
        "BLOCK_Q": schedule.block_q,
        "BLOCK_N": schedule.config.block_n,
        "DECODE": schedule.config.decode,
    }
    launches, kernels = list[Launch](), _split_kv if schedule.split_kv else _tiled
    for first in range(0, tokens, per_pass):
        pass_tokens = range(first, min(first + per_pass, tokens))
        bind = partial(_bind, schedule, query.device, shared | batch_arguments(requests, pass_tokens))
        launches += kernels(bind, schedule, len(pass_tokens))
    return launches, offsets.end


def _bind(
    schedule: Schedule, device: torch.device, shared: dict[str, Any], kernel: Any, *grid: int, **own: Any
) -> Launch:
    """The KV heads are the last axis of every grid."""
    per_call = [PER_CALL[name] for name in kernel.arg_names if name in PER_CALL]
    fixed = {name: shared[name] for name in kernel.arg_names if name in shared} | schedule.gpu.pdl_options
    return Launch(kernel, (*grid, schedule.kv_heads), device, per_call, enable_fp_fusion=True, **fixed, **own)


def _split_kv(bind: Bind, schedule: Schedule, tokens: int) -> Iterator[Launch]:
    from .split_kv_sm90 import _attend_split_kv_sm90

    yield bind(_attend_split_kv_sm90, tokens, schedule.splits)
    if schedule.num_partials:
        yield bind(_attend_merge_splits, tokens, schedule.group, MAX_SPLITS=configs.MAX_SPLITS, num_warps=2)


def _tiled(bind: Bind, schedule: Schedule, tokens: int) -> Iterator[Launch]:
    config, tiles = schedule.config, schedule.num_tiles(tokens)
    if schedule.sm90:
        from .q_major_sm90 import _attend_q_major_sm90

        ids_per_tile = schedule.block_q * schedule.top_k_pad
        yield bind(_attend_plan_tiles, tiles, 1, num_warps=max(1, ids_per_tile // 64))
        programs = min(tiles * schedule.splits, max(1, schedule.gpu.num_sms // schedule.kv_heads))
        yield bind(_attend_q_major_sm90, programs, 1, tiles=tiles, **register_limit(resident_warps=12))
    else:
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        yield bind(_attend_q_major, tiles, schedule.splits, **options)
    if schedule.can_overflow:
        yield _kv_major(bind, schedule, tokens)
    if schedule.num_partials:
        yield _merge(bind, schedule, tokens)


def _kv_major(bind: Bind, schedule: Schedule, tokens: int) -> Launch:
    kernel, programs = kv_major.kernel_for(schedule.gpu, schedule.sm90), schedule.kv_major_programs
    chunk = configs.chunk_for(programs, tokens, schedule.max_blocks)
    return bind(kernel, programs, 1, chunk=chunk, block_q=schedule.block_q, SM90=schedule.sm90, num_stages=1)


def _merge(bind: Bind, schedule: Schedule, tokens: int) -> Launch:
    block_h = min(schedule.group_pad, configs.MERGE_BLOCK_H)
    head_blocks = cdiv(schedule.group, block_h)
    to_fill_gpu = configs.MERGE_PROGRAMS_PER_SM * schedule.gpu.num_sms // (head_blocks * schedule.kv_heads)
    programs = min(tokens, max(to_fill_gpu, cdiv(tokens, LANES.value)))
    return bind(_attend_merge, programs, head_blocks, BLOCK_H=block_h, num_warps=1)
