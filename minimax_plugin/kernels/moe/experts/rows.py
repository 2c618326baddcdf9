"""The passes over the tokens that go before and after the grouped GEMMs: quantising, and summing."""

import triton
import triton.language as tl

from ....formats import packing
from ...common.device import narrow, wait_for_inputs, widen
from .ids import INVALID
from .workspace import QUANT_GROUP, Offsets, region

E4M3_MAX = tl.constexpr(packing.E4M3_MAX)
SMALLEST_PEAK = tl.constexpr(2.0**-100)
"""Keeps a group of zeros from getting the scale 0."""
BLOCK_GROUPS = tl.constexpr(32)
BLOCK_COLUMNS = tl.constexpr(1024)


@triton.jit
def quantize_rows(x: tl.tensor) -> tl.tuple:
    """Each row in e4m3, and its scale."""
    scales = tl.maximum(tl.max(tl.abs(x), 1), SMALLEST_PEAK) / E4M3_MAX
    return narrow(x * (1.0 / scales)[:, None], tl.float8e4nv), scales


@triton.jit(do_not_specialize=["first_group", "groups"])
def _experts_quantize(
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    offsets: Offsets,
    first_group: tl.tensor,
    groups: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    offset, inside = group[:, None] * QUANT_GROUP + tl.arange(0, QUANT_GROUP), group < groups
    wait_for_inputs(USE_PDL)
    x = tl.load(hidden_ptr + first_group.to(tl.int64) * QUANT_GROUP + offset, inside[:, None], other=0.0)
    values, scales = quantize_rows(widen(x))
    tl.store(region(scratch_ptr, offsets.inputs, tl.float8e4nv) + offset, values, inside[:, None])
    tl.store(region(scratch_ptr, offsets.input_scales, tl.float32) + group, scales, inside)


@triton.jit(do_not_specialize=["first_token"], do_not_specialize_on_alignment=["topk_weights_ptr"])
def _experts_sum(
    topk_weights_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    out_ptr: tl.tensor,
    offsets: Offsets,
    first_token: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    FRAGMENT_ORDER: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A token's weighted sum, in fp32 and slot by slot. See `grouped_sm90` for `FRAGMENT_ORDER`."""
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    results_ptr = region(scratch_ptr, offsets.results, tl.bfloat16) + column
    rows_ptr = region(scratch_ptr, offsets.sorted_rows, tl.int32) + token * SLOTS
    wait_for_inputs(USE_PDL)
    rows: tl.tuple = ()
    results: tl.tuple = ()
    for slot in tl.static_range(SLOTS):
        rows += (tl.load(rows_ptr + slot),)
    for slot in tl.static_range(SLOTS):
        wanted = column < tl.where(rows[slot] >= 0, HIDDEN, 0)
        ptrs = results_ptr + rows[slot].to(tl.int64) * HIDDEN
        results += (tl.load(ptrs, wanted, other=0.0, eviction_policy="evict_first"),)
    total = tl.zeros((BLOCK_COLUMNS,), tl.float32)
    for slot in tl.static_range(SLOTS):
        weight = widen(tl.load(topk_weights_ptr + (first_token + token) * SLOTS + slot))
        weight = tl.where(rows[slot] >= 0, weight, tl.where(rows[slot] == INVALID, float("nan"), 0.0))
        total += weight * widen(results[slot])
    total = narrow(total * scale, DTYPE)
    if FRAGMENT_ORDER:
        total = tl.reshape(
            tl.permute(tl.reshape(total, (BLOCK_COLUMNS // 32, 4, 4, 2)), (0, 2, 1, 3)), total.shape
        )
    tl.store(out_ptr + (first_token + token) * HIDDEN + column, total, column < HIDDEN)
