"""Bind the arguments of the kernels that `schedule` chose.

If the workspace cannot hold all tokens' partial results, the tokens are served in several passes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from ...common.batch import Requests
from ...runtime.launch import Launch
from ..common.device import register_limit
from ..common.paging import LANES, REQUEST_TENSORS, batch_arguments, table_arguments
from . import configs, kv_major
from .merge import _attend_merge, _attend_merge_splits
from .q_major import _attend_q_major
from .schedule import Schedule, choose_schedule
from .tiles import _attend_plan_tiles
from .workspace import Offsets

INPUTS = ("query", "key_pages", "value_pages", "qk_scale", "v_scale")


def plan(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    blocks: torch.Tensor,
    out: torch.Tensor,
    requests: Requests,
    scratch_bytes: int,
) -> tuple[list[Launch], int]:
    """The launches for tensors like these, and how many fp32 words of scratch they use.

    `blocks` is token-major, with a row for each token.
    """
    schedule = choose_schedule(key_pages, value_pages, blocks, query.shape[1], requests)
    layout, (tokens, kv_heads, _) = schedule.workspace(requests), blocks.shape
    if (fit := layout.capacity(scratch_bytes // 4) // kv_heads) < 1:
        raise ValueError(
            f"scratch must hold one token's partial results, which take {4 * layout.words_for(kv_heads)} "
            f"bytes, got {scratch_bytes}"
        )
    per_pass = triton.cdiv(tokens, triton.cdiv(tokens, fit))
    offsets, launches = layout.offsets(per_pass * kv_heads), list[Launch]()
    for first in range(0, tokens, per_pass):
        some = range(first, min(first + per_pass, tokens))
        launches += _Pass(
            schedule, requests, some, offsets, query, key_pages, value_pages, blocks, out
        ).launches()
    return launches, offsets.end


@dataclass
class _Pass:
    """The launches for one range of tokens. Each `_*_arguments` method serves several kernels."""

    schedule: Schedule
    requests: Requests
    tokens: range
    offsets: Offsets
    query: torch.Tensor
    key_pages: torch.Tensor
    value_pages: torch.Tensor
    blocks: torch.Tensor
    out: torch.Tensor

    def launches(self) -> list[Launch]:
        schedule = self.schedule
        if schedule.split_kv:
            return [self._split_kv(), self._merge_splits()] if schedule.num_partials else [self._split_kv()]
        launches = [self._plan_tiles(), self._q_major_sm90()] if schedule.sm90 else [self._q_major()]
        if schedule.can_overflow:
            launches.append(self._kv_major())
        if schedule.num_partials:
            launches.append(self._merge())
        return launches

    def _split_kv(self) -> Launch:
        from .split_kv_sm90 import _attend_split_kv_sm90

        return self._launch(
            _attend_split_kv_sm90,
            (len(self.tokens), self.schedule.splits),
            (*INPUTS, "blocks", "out", *REQUEST_TENSORS),
            **self._input_arguments(),
            **self._request_arguments(),
            **self._blocks_arguments(),
            **self._out_arguments(),
        )

    def _q_major(self) -> Launch:
        config = self.schedule.config
        return self._launch(
            _attend_q_major,
            (self._num_tiles(), self.schedule.splits),
            (*INPUTS, "blocks", "out", *REQUEST_TENSORS),
            **self._input_arguments(),
            **self._tile_arguments(),
            GROUP_PAD=self.schedule.group_pad,
            BLOCK_N=config.block_n,
            DECODE=config.decode,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    def _plan_tiles(self) -> Launch:
        return self._launch(
            _attend_plan_tiles,
            (self._num_tiles(), 1),
            ("blocks", "out", *REQUEST_TENSORS),
            **self._tile_arguments(),
            records_offset=self.offsets.records,
            splits=self.schedule.splits,
            num_warps=max(1, self.schedule.block_q * self.schedule.top_k_pad // 64),
        )

    def _q_major_sm90(self) -> Launch:
        from .q_major_sm90 import _attend_q_major_sm90

        schedule, tiles = self.schedule, self._num_tiles()
        return self._launch(
            _attend_q_major_sm90,
            (min(tiles * schedule.splits, max(1, schedule.gpu.num_sms // schedule.kv_heads)), 1),
            (*INPUTS, "out"),
            **self._input_arguments(),
            **self._out_arguments(),
            **self._token_arguments(),
            records_offset=self.offsets.records,
            tiles=tiles,
            splits=schedule.splits,
            GROUP_PAD=schedule.group_pad,
            BLOCK_Q=schedule.block_q,
            **register_limit(resident_warps=12),
        )

    def _kv_major(self) -> Launch:
        schedule, max_blocks = self.schedule, self.requests.max_blocks
        kernel, helpers = kv_major.KERNEL, kv_major.HELPERS
        if schedule.sm90:
            from . import kv_major_sm90

            kernel, helpers = kv_major_sm90.KERNEL, kv_major_sm90.HELPERS
        return self._launch(
            kernel,
            (schedule.kv_major_programs, 1),
            (*INPUTS, *REQUEST_TENSORS),
            **self._input_arguments(),
            **self._request_arguments(),
            **self._overflow_arguments(),
            **helpers,
            token_lists_offset=self.offsets.token_lists,
            chunk=configs.chunk_for(schedule.kv_major_programs, len(self.tokens), max_blocks),
            block_q=schedule.block_q,
            GROUP_PAD=schedule.group_pad,
            num_stages=1,
        )

    def _merge(self) -> Launch:
        schedule, tokens = self.schedule, len(self.tokens)
        block_h = min(schedule.group_pad, configs.MERGE_BLOCK_H)
        head_blocks = triton.cdiv(schedule.group, block_h)
        to_fill_gpu = (
            configs.MERGE_PROGRAMS_PER_SM * schedule.gpu.num_sms // (head_blocks * schedule.kv_heads)
        )
        programs = min(tokens, max(to_fill_gpu, triton.cdiv(tokens, LANES.value)))
        arguments = self._out_arguments() | self._token_arguments()
        return self._launch(
            _attend_merge, (programs, head_blocks), ("out",), **arguments, BLOCK_H=block_h, num_warps=1
        )

    def _merge_splits(self) -> Launch:
        grid = (len(self.tokens), self.schedule.group)
        arguments = self._out_arguments() | self._token_arguments()
        return self._launch(
            _attend_merge_splits, grid, ("out",), **arguments, MAX_SPLITS=configs.MAX_SPLITS, num_warps=2
        )

    def _num_tiles(self) -> int:
        """One for each request if each fits in a tile. Otherwise, enough for any way to divide the tokens."""
        schedule, num_requests = self.schedule, len(self.requests.seq_lens)
        if schedule.config.decode and schedule.max_query_len <= schedule.block_q and num_requests:
            return num_requests
        return len(self.tokens) // schedule.block_q + num_requests + 1

    def _launch(self, kernel: Any, grid: tuple[int, int], per_call: tuple[str, ...], **fixed: Any) -> Launch:
        """Adds what every kernel has: the workspace, and the KV heads on the last axis of the grid."""
        return Launch(
            kernel,
            (*grid, self.schedule.kv_heads),
            self.query.device,
            (*per_call, "scratch"),
            lse_offset=self.offsets.lse,
            partials_offset=self.offsets.partials,
            num_partials=self.schedule.num_partials,
            GROUP=self.schedule.group,
            enable_fp_fusion=True,
            **self.schedule.gpu.pdl_options,
            **fixed,
        )

    def _input_arguments(self) -> dict[str, Any]:
        keys, values = self.key_pages.stride(), self.value_pages.stride()
        return {
            **_strides("q", self.query, "token", "head", "dim"),
            **_strides("k", self.key_pages, "page", "head"),
            **_strides("v", self.value_pages, "page", "head"),
            "PAGE_STRIDES": (*keys[2:], *values[2:]),
        }

    def _out_arguments(self) -> dict[str, Any]:
        return _strides("out", self.out, "token", "head", "dim")

    def _token_arguments(self) -> dict[str, Any]:
        return {"first_token": self.tokens.start, "end_token": self.tokens.stop}

    def _request_arguments(self) -> dict[str, Any]:
        return {
            **batch_arguments(self.requests, self.tokens),
            **table_arguments(self.requests),
            "num_pages": len(self.key_pages),
            "max_blocks": self.requests.max_blocks,
            "ENTRIES_PER_PAGE": self.requests.entries_per_page,
        }

    def _blocks_arguments(self) -> dict[str, Any]:
        strides = _strides("blocks", self.blocks, "token", "head", "slot")
        return {**strides, "top_k": self.schedule.top_k, "TOP_K_PAD": self.schedule.top_k_pad}

    def _overflow_arguments(self) -> dict[str, Any]:
        return {
            "flags_offset": self.offsets.flags,
            "overflow_offset": self.offsets.overflow,
            "stride_overflow": self.schedule.workspace(self.requests).overflow_bytes,
        }

    def _tile_arguments(self) -> dict[str, Any]:
        """For the two kernels that build the tiles' KV block lists."""
        return {
            **self._request_arguments(),
            **self._blocks_arguments(),
            **self._out_arguments(),
            **self._overflow_arguments(),
            "max_list_len": configs.OVERFLOW_LIST_LEN if self.schedule.can_overflow else 2**30,
            "BLOCK_Q": self.schedule.block_q,
        }


def _strides(name: str, tensor: torch.Tensor, *axes: str) -> dict[str, Any]:
    """`stride_{name}_{axis}` for the tensor's first axes."""
    return {f"stride_{name}_{axis}": stride for axis, stride in zip(axes, tensor.stride(), strict=False)}
