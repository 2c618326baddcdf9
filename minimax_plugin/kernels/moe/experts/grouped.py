"""The grouped GEMMs in plain Triton. A program multiplies one tile of an expert's sorted rows.

With `QUANTIZED`, both operands are fp8, and each 128 columns' product is scaled before it is added. Otherwise
the weights are dequantised to the dtype of the hidden states.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.device import INTERPRETED, narrow, wait_for_inputs, widen
from ..activation import activate
from .matrix import decode_scales, gate_and_up_rows, global_scale, scale_ptrs, unpack
from .rows import quantize_rows
from .sort import read_tile
from .workspace import QUANT_GROUP, Offsets, region


class Operand(NamedTuple):
    values_ptr: tl.tensor
    scales_ptr: tl.tensor


@triton.jit
def _interleave(values: tl.tuple) -> tl.tensor:
    """One matrix, whose columns take turns among those of `values`."""
    if len(values) == 1:
        return values[0]
    else:
        even: tl.tuple = ()
        odd: tl.tuple = ()
        for index in tl.static_range(0, len(values), 2):
            even += (values[index],)
            odd += (values[index + 1],)
        return tl.interleave(_interleave(even), _interleave(odd))


@triton.jit
def _load_weights(
    weights: Operand,
    expert: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    DTYPE: tl.constexpr,
    W: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`BLOCK_K` columns of these rows. They are scaled, unless `DTYPE` is fp8."""
    words_before = expert.to(tl.int64) * W.stride_expert + row[:, None].to(tl.int64) * W.stride_row
    if W.format == "plain" or DTYPE == tl.float8e4nv:
        return tl.load(weights.values_ptr + words_before * W.values_per_word + first + tl.arange(0, BLOCK_K))
    else:
        word = first // W.values_per_word + tl.arange(0, BLOCK_K // W.values_per_word)
        values = unpack(
            tl.load(weights.values_ptr.to(tl.pointer_type(tl.int32)) + words_before + word), None, W
        )
        scales_ptr = weights.scales_ptr
        if W.format != "fp8_block":
            scales_ptr = scales_ptr.to(tl.pointer_type(tl.uint8))
        stored = tl.load(scale_ptrs(scales_ptr, expert, row[:, None], word[None, :] * W.values_per_word, W))
        scales = decode_scales(stored, W)
        scaled: tl.tuple = ()
        for index in tl.static_range(len(values)):
            scaled += (values[index] * scales,)
        return narrow(_interleave(scaled), DTYPE)


@triton.jit
def _dot(x: tl.tensor, weights: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        x, weights = widen(x), widen(weights)
    return tl.dot(x, tl.trans(weights), acc)


@triton.jit
def _multiply(
    inputs: Operand,
    input_row: tl.tensor,
    weights: Operand,
    expert: tl.tensor,
    rows: tl.tuple,
    W: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """The inputs times each of the sets of weight `rows`: gate's and up's, or just one."""
    DTYPE: tl.constexpr = inputs.values_ptr.dtype.element_ty
    accs = (tl.zeros((input_row.shape[0], rows[0].shape[0]), tl.float32),) * len(rows)
    input_ptrs = inputs.values_ptr + input_row[:, None].to(tl.int64) * W.columns + tl.arange(0, BLOCK_K)
    for first in range(0, W.columns, BLOCK_K):
        x = tl.load(input_ptrs + first)
        updated: tl.tuple = ()
        if DTYPE == tl.float8e4nv:
            x_scale = tl.load(
                inputs.scales_ptr + input_row * (W.columns // QUANT_GROUP) + first // QUANT_GROUP
            )
        for which in tl.static_range(len(rows)):
            w = _load_weights(weights, expert, rows[which], first, DTYPE, W, BLOCK_K)
            if DTYPE == tl.float8e4nv:
                w_scale = tl.load(scale_ptrs(weights.scales_ptr, expert, tl.min(rows[which]), first, W))
                updated += (accs[which] + _dot(x, w, None) * (x_scale * w_scale)[:, None],)
            else:
                updated += (_dot(x, w, accs[which]),)
        accs = updated
    return accs


@triton.jit(do_not_specialize=["first_token"])
def _experts_grouped_up(
    hidden_ptr: tl.tensor,
    w13_ptr: tl.tensor,
    w13_scale_ptr: tl.tensor,
    w13_global_scale_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    offsets: Offsets,
    first_token: tl.tensor,
    W13: tl.constexpr,
    SWIGLU: tl.constexpr,
    QUANTIZED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = tl.float8e4nv if QUANTIZED else hidden_ptr.dtype.element_ty
    WIDTH: tl.constexpr = W13.rows // 2
    tile, block = tl.program_id(0) // (WIDTH // BLOCK_N), tl.program_id(0) % (WIDTH // BLOCK_N)
    wait_for_inputs(USE_PDL)
    expert, first_row, count = read_tile(region(scratch_ptr, offsets.tiles, tl.int32), tile)
    if count > 0:
        row, inside = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_M) < count
        token = tl.load(region(scratch_ptr, offsets.tokens, tl.int32) + row, inside, other=0)
        if QUANTIZED:
            scales_ptr = region(scratch_ptr, offsets.input_scales, tl.float32)
            inputs = Operand(region(scratch_ptr, offsets.inputs, DTYPE), scales_ptr)
        else:
            inputs = Operand(hidden_ptr + first_token.to(tl.int64) * W13.columns, None)
        column = block * BLOCK_N + tl.arange(0, BLOCK_N)
        weights, rows = Operand(w13_ptr, w13_scale_ptr), gate_and_up_rows(column, W13)
        gate, up = _multiply(inputs, token, weights, expert, rows, W13, BLOCK_K)
        gate *= global_scale(w13_global_scale_ptr, expert, 0, W13)
        result = activate(gate, up * global_scale(w13_global_scale_ptr, expert, 1, W13), SWIGLU)
        if QUANTIZED:
            values, scales = quantize_rows(result)
            scales_ptr = region(scratch_ptr, offsets.activation_scales, tl.float32)
            tl.store(scales_ptr + row * (WIDTH // QUANT_GROUP) + block, scales, inside)
        else:
            values = narrow(result, DTYPE)
        out_ptr = region(scratch_ptr, offsets.activations, DTYPE)
        tl.store(out_ptr + row[:, None].to(tl.int64) * WIDTH + column, values, inside[:, None])


@triton.jit
def _experts_grouped_down(
    w2_ptr: tl.tensor,
    w2_scale_ptr: tl.tensor,
    w2_global_scale_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    offsets: Offsets,
    W2: tl.constexpr,
    DTYPE: tl.constexpr,
    QUANTIZED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tile, block = tl.program_id(0) // (W2.rows // BLOCK_N), tl.program_id(0) % (W2.rows // BLOCK_N)
    wait_for_inputs(USE_PDL)
    expert, first_row, count = read_tile(region(scratch_ptr, offsets.tiles, tl.int32), tile)
    if count > 0:
        row = first_row + tl.minimum(tl.arange(0, BLOCK_M), count - 1)
        inputs = Operand(
            region(scratch_ptr, offsets.activations, tl.float8e4nv if QUANTIZED else DTYPE),
            region(scratch_ptr, offsets.activation_scales, tl.float32),
        )
        column = block * BLOCK_N + tl.arange(0, BLOCK_N)
        result = _multiply(inputs, row, Operand(w2_ptr, w2_scale_ptr), expert, (column,), W2, BLOCK_K)[0]
        result *= global_scale(w2_global_scale_ptr, expert, 0, W2)
        out_ptrs = (
            region(scratch_ptr, offsets.results, tl.bfloat16) + row[:, None].to(tl.int64) * W2.rows + column
        )
        tl.store(out_ptrs, narrow(result, tl.bfloat16), (tl.arange(0, BLOCK_M) < count)[:, None])
