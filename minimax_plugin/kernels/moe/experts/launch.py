"""Choose the kernels for a call of `fused_experts`, and bind their arguments."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from ....common.limits import MAX_GEMV_TOKENS
from ....common.settings import Experts
from ....formats import fp8_block, stacked
from ....runtime.launch import Launch, Values
from ....runtime.op import Program
from ...common.device import Gpu, cdiv, describe
from . import configs
from .gemv import _experts_gemv_down, _experts_gemv_up
from .gemv_tile import count_chunks
from .grouped import _experts_grouped_down, _experts_grouped_up
from .matrix import Matrix
from .rows import BLOCK_COLUMNS, BLOCK_GROUPS, _experts_quantize, _experts_sum
from .sort import _experts_count, _experts_place
from .workspace import MIN_BLOCK_M, QUANT_GROUP, SORT_CHUNK, Offsets, Shape, lay_out, max_tiles

MAX_PASS_PAIRS = 2**19
"""Keeps the sort quick, and the indices of rows and scales within 32 bits."""
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def plan(settings: Experts, tensors: Values, shape: Shape, scratch_limit: int) -> Program:
    hidden, expert_map = tensors["hidden"], tensors["expert_map"]
    gpu, tokens = describe(hidden.device), len(hidden)
    w13 = _matrix(settings, tensors, "w13", (2 * shape.width, shape.hidden), gpu)
    w2 = _matrix(settings, tensors, "w2", (shape.hidden, shape.width), gpu)
    map_length = 0 if expert_map is None else len(expert_map)
    call = _Call(settings, shape, w13, w2, map_length, hidden.dtype, hidden.device, gpu)

    grouped = tokens > MAX_GEMV_TOKENS and settings.weight_layout != "humming"
    layout = partial(lay_out, shape, grouped=grouped, quantized=grouped and call.quantizes)
    sizes = range(1, min(tokens, MAX_PASS_PAIRS // shape.slots) + 1)
    per_pass = bisect_right(sizes, scratch_limit, key=lambda size: layout(size)[1])
    if not per_pass:
        raise ValueError(
            f"scratch must have at least {layout(1)[1]} bytes, for one token, got {scratch_limit}"
        )
    # Each pass reads all the weights, so a short one gains nothing. Make them equal.
    per_pass = cdiv(tokens, cdiv(tokens, per_pass))
    (offsets, scratch_bytes), launches = layout(per_pass), []
    for first in range(0, tokens, per_pass):
        count = min(per_pass, tokens - first)
        launches += call.grouped(first, count, offsets) if grouped else call.gemv(first, count)
    work = launches if gpu.has_fp8 else partial(_launch_on_bytes, launches)
    return Program(work, {"scratch": ((scratch_bytes,), torch.uint8)})


def _matrix(settings: Experts, tensors: Values, name: str, size: tuple[int, int], gpu: Gpu) -> Matrix:
    values, scales, global_scales = (tensors[name + suffix] for suffix in ("", "_scale", "_global_scale"))
    bits, group, _ = stacked.FORMATS[settings.weight_format]
    block = (1, group or 1)
    if settings.weight_format == "fp8_block":
        block = (
            fp8_block.block_size(size[0], scales.shape[1]),
            fp8_block.block_size(size[1], scales.shape[2]),
        )
    return Matrix(
        format=settings.weight_format,
        layout=settings.weight_layout,
        experts=len(values),
        rows=size[0],
        columns=size[1],
        values_per_word=32 // bits,
        stride_expert=values.stride(0) * values.itemsize // 4,
        stride_row=values.stride(1) * values.itemsize // 4,
        scale_strides=() if scales is None else scales.stride(),
        block_rows=block[0],
        block_columns=block[1],
        global_scale_strides=() if global_scales is None else global_scales.stride(),
        has_cvt=gpu.has_fp8 and gpu.takes_ptx,
    )


def _launch_on_bytes(launches: list[Launch], values: Values) -> None:
    """Before Ada, Triton refuses a pointer to fp8. The kernels decode the bits themselves."""
    is_fp8 = {name for name, each in values.items() if getattr(each, "dtype", None) == torch.float8_e4m3fn}
    as_bytes = {**values} | {name: values[name].view(torch.uint8) for name in is_fp8}
    for launch in launches:
        launch(as_bytes)


@dataclass(frozen=True)
class _Call:
    """What all of a call's launches share. Its methods give the launches for one pass."""

    settings: Experts
    shape: Shape
    w13: Matrix
    w2: Matrix
    map_length: int
    dtype: torch.dtype
    device: torch.device
    gpu: Gpu

    @property
    def quantizes(self) -> bool:
        """Whether the grouped GEMMs multiply in fp8. That needs whole blocks of 128 by 128."""
        sides = {side for each in (self.w13, self.w2) for side in (each.block_rows, each.block_columns)}
        whole = self.shape.hidden % QUANT_GROUP.value == self.shape.width % QUANT_GROUP.value == 0
        return self.gpu.has_fp8 and sides == {QUANT_GROUP.value} and whole

    @property
    def takes_sm90(self) -> bool:
        """TMA reads all experts as one matrix, and the down kernel takes two blocks of rows at a time."""
        stacked_evenly = all(
            each.stride_expert == each.rows * each.stride_row for each in (self.w13, self.w2)
        )
        in_twos = self.shape.hidden % (2 * QUANT_GROUP.value) == 0
        return self.gpu.takes_sm90 and self.quantizes and stacked_evenly and in_twos

    def _launch(self, kernel: Any, grid: tuple[int, ...], per_call: str, **fixed: Any) -> Launch:
        options = {"enable_fp_fusion": True, **self.gpu.pdl_options}
        return Launch(kernel, grid, self.device, per_call.split(), **options, **fixed)

    def gemv(self, first: int, tokens: int) -> list[Launch]:
        shape, slot_programs = self.shape, configs.slot_programs(self.w2, self.shape.slots)
        up, down = configs.gemv_configs(self.gpu, self.w13, self.w2, shape.slots)

        def shared(matrix: Matrix, config: configs.GemvConfig) -> dict[str, Any]:
            return {
                "first_token": first,
                "W2": self.w2,
                "SLOTS": shape.slots,
                "MAP_LENGTH": self.map_length,
                "CHUNKS": count_chunks(matrix, config.rows),
                "ROWS": config.rows,
                "THREADS": 32 * config.warps,
                "DEPTH": config.depth,
                "num_warps": config.warps,
                "num_stages": 1,
            }

        return [
            self._launch(
                _experts_gemv_up,
                (tokens * slot_programs, shape.width // up.rows),
                "hidden topk_weights topk_ids expert_map scratch "
                "w13 w13_scale w13_global_scale w2_global_scale",
                scale=self.settings.scale,
                W13=self.w13,
                SWIGLU=self.settings.swiglu,
                SLOT_PROGRAMS=slot_programs,
                **shared(self.w13, up),
            ),
            self._launch(
                _experts_gemv_down,
                (tokens, shape.hidden // down.rows),
                "topk_ids expert_map w2 w2_scale scratch out",
                **shared(self.w2, down),
            ),
        ]

    def grouped(self, first: int, tokens: int, offsets: Offsets) -> list[Launch]:
        shape, block_m = self.shape, QUANT_GROUP.value if self.takes_sm90 else MIN_BLOCK_M
        pairs, groups = tokens * shape.slots, shape.hidden // QUANT_GROUP.value
        tiles, chunks = max_tiles(pairs, shape.experts, block_m), (cdiv(pairs, SORT_CHUNK.value),)
        sort = {"offsets": offsets, "pairs": pairs, "EXPERTS_PAD": triton.next_power_of_2(shape.experts)}
        launches = [
            self._launch(
                _experts_count,
                chunks,
                "topk_ids expert_map scratch",
                first_pair=first * shape.slots,
                EXPERTS=shape.experts,
                MAP_LENGTH=self.map_length,
                num_warps=8,
                **sort,
            ),
            self._launch(
                _experts_place,
                chunks,
                "scratch",
                max_tiles=tiles,
                SLOTS=shape.slots,
                BLOCK_M=block_m,
                num_warps=8,
                **sort,
            ),
        ]
        if self.quantizes:
            quantize = self._launch(
                _experts_quantize,
                (cdiv(tokens * groups, BLOCK_GROUPS.value),),
                "hidden scratch",
                offsets=offsets,
                first_group=first * groups,
                groups=tokens * groups,
            )
            launches.append(quantize)
        launches += self._gemms_sm90(offsets) if self.takes_sm90 else self._gemms(first, tiles, offsets)
        add_up = self._launch(
            _experts_sum,
            (tokens * cdiv(shape.hidden, BLOCK_COLUMNS.value),),
            "topk_weights scratch out",
            offsets=offsets,
            first_token=first,
            scale=self.settings.scale,
            HIDDEN=shape.hidden,
            SLOTS=shape.slots,
            FRAGMENT_ORDER=self.takes_sm90,
        )
        return [*launches, add_up]

    def _gemms(self, first: int, tiles: int, offsets: Offsets) -> list[Launch]:
        def gemm(kernel: Any, per_call: str, rows: int, columns: int, **fixed: Any) -> Launch:
            config = configs.grouped_config(self.gpu, rows, columns, self.quantizes)
            return self._launch(
                kernel,
                (tiles * rows // config.block_n,),
                per_call,
                offsets=offsets,
                QUANTIZED=self.quantizes,
                BLOCK_M=config.block_m,
                BLOCK_N=config.block_n,
                BLOCK_K=config.block_k,
                num_warps=config.warps,
                num_stages=config.stages,
                **fixed,
            )

        hidden, width = self.shape.hidden, self.shape.width
        up = {"first_token": first, "W13": self.w13, "SWIGLU": self.settings.swiglu}
        down = {"W2": self.w2, "DTYPE": DTYPES[self.dtype]}
        return [
            gemm(_experts_grouped_up, "hidden w13 w13_scale w13_global_scale scratch", width, hidden, **up),
            gemm(_experts_grouped_down, "w2 w2_scale w2_global_scale scratch", hidden, width, **down),
        ]

    def _gemms_sm90(self, offsets: Offsets) -> list[Launch]:
        from .grouped_sm90 import _experts_grouped_down_sm90, _experts_grouped_up_sm90, weights_descriptor

        def gemm(kernel: Any, name: str, matrix: Matrix, **fixed: Any) -> Launch:
            descriptors = {name: partial(weights_descriptor, matrix)}
            per_call = f"{name} {name}_scale scratch"
            return self._launch(
                kernel, (self.gpu.num_sms,), per_call, descriptors=descriptors, offsets=offsets, **fixed
            )

        return [
            gemm(_experts_grouped_up_sm90, "w13", self.w13, W13=self.w13, SWIGLU=self.settings.swiglu),
            gemm(_experts_grouped_down_sm90, "w2", self.w2, W2=self.w2),
        ]
