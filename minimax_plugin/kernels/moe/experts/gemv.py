"""The experts of a few tokens, as matrix-vector products on the CUDA cores, summed in fp32.

With so few tokens the time goes into reading the weights, so each thread issues `DEPTH` tiles of loads before
it uses the first. Programs for the same rows of different pairs run side by side, so an expert that several
tokens chose is read from DRAM once.
"""

import triton
import triton.language as tl

from ...common.device import narrow, wait_for_inputs, widen
from ..activation import activate
from .gemv_tile import (
    Weights,
    accumulate,
    fold_rows,
    load_inputs,
    load_tile,
    rows_of,
    unpack_inputs,
    zero_sums,
)
from .ids import INVALID, SKIPPED, local_experts
from .matrix import gate_and_up_rows, global_scale

UNALIGNED = ["topk_weights_ptr", "topk_ids_ptr", "expert_map_ptr"]
"""Small tensors that may be slices. Their alignment must not select another compiled variant."""


@triton.jit
def _scheduling_barrier(first_token: tl.tensor) -> tl.tensor:
    """Always true, but the compiler cannot know. Arithmetic under this condition follows all earlier loads.

    Left alone, ptxas saves registers by delaying each load until its use, so that few are in flight. No load
    can move past the barrier, and no arithmetic can move out of the branch.
    """
    tl.debug_barrier()
    return first_token >= 0


@triton.jit(do_not_specialize=["first_token"], do_not_specialize_on_alignment=UNALIGNED)
def _experts_gemv_up(
    hidden_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    w13_ptr: tl.tensor,
    w13_scale_ptr: tl.tensor,
    w13_global_scale_ptr: tl.tensor,
    w2_global_scale_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    first_token: tl.tensor,
    scale: tl.tensor,
    W13: tl.constexpr,
    W2: tl.constexpr,
    SWIGLU: tl.constexpr,
    SLOTS: tl.constexpr,
    MAP_LENGTH: tl.constexpr,
    SLOT_PROGRAMS: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`ROWS` of a pair's activations, in bf16, times the router's weight, `scale` and `w2`'s global scale.

    A token's slots are shared among `SLOT_PROGRAMS`. Wide experts get fewer: see `slot_programs`.
    """
    DTYPE: tl.constexpr = hidden_ptr.dtype.element_ty
    token = (tl.program_id(0) // SLOT_PROGRAMS).to(tl.int64)
    first_column, columns = rows_of(tl.program_id(1), ROWS, W13)
    gate_row, up_row = gate_and_up_rows(first_column, W13)
    weights, inputs_ptr = Weights(w13_ptr, w13_scale_ptr), hidden_ptr + (first_token + token) * W13.columns
    wait_for_inputs(USE_PDL)
    for slot in range(tl.program_id(0) % SLOT_PROGRAMS, SLOTS, SLOT_PROGRAMS):
        pair = (first_token + token) * SLOTS + slot
        expert = local_experts(tl.load(topk_ids_ptr + pair), expert_map_ptr, W13.experts, MAP_LENGTH)
        factor = widen(tl.load(topk_weights_ptr + pair)) * scale
        if expert >= 0:
            factor *= global_scale(w2_global_scale_ptr, expert, 0, W2)
            gate_scale = global_scale(w13_global_scale_ptr, expert, 0, W13)
            up_scale = global_scale(w13_global_scale_ptr, expert, 1, W13)
            gate, up = zero_sums(ROWS, THREADS, W13), zero_sums(ROWS, THREADS, W13)
            for first in range(0, CHUNKS, DEPTH * THREADS):
                gate_tiles: tl.tuple = ()
                up_tiles: tl.tuple = ()
                inputs: tl.tuple = ()
                for step in tl.static_range(DEPTH):
                    chunk = first + step * THREADS + tl.arange(0, THREADS)
                    live = chunk < CHUNKS if CHUNKS % (DEPTH * THREADS) else None
                    gate_tiles += (load_tile(weights, expert, gate_row, chunk, live, ROWS, W13),)
                    up_tiles += (load_tile(weights, expert, up_row, chunk, live, ROWS, W13),)
                    inputs += (load_inputs(inputs_ptr, chunk, live, ROWS, W13),)
                if _scheduling_barrier(first_token):
                    x = unpack_inputs(inputs, DTYPE)
                    gate = accumulate(gate, gate_tiles, x, DTYPE, W13)
                    up = accumulate(up, up_tiles, x, DTYPE, W13)
            gate_sum, up_sum = tl.split(tl.sum(tl.join(fold_rows(gate, ROWS), fold_rows(up, ROWS)), 0))
            result = activate(gate_sum * gate_scale, up_sum * up_scale, SWIGLU) * factor
            row_ptr = scratch_ptr.to(tl.pointer_type(tl.bfloat16)) + (token * SLOTS + slot) * W2.columns
            tl.store(row_ptr + columns, narrow(result, tl.bfloat16))


@triton.jit(do_not_specialize=["first_token"], do_not_specialize_on_alignment=UNALIGNED[1:])
def _experts_gemv_down(
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    w2_scale_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_token: tl.tensor,
    W2: tl.constexpr,
    SLOTS: tl.constexpr,
    MAP_LENGTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`ROWS` of a token's result. Its live slots' rows of `w2`, end to end, are summed as one long row.

    The up kernel lets this one start only once the ids are written. So the first `DEPTH` tiles of weights,
    which at the usual widths are all, load while that kernel still runs.
    """
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    first_row, rows = rows_of(tl.program_id(1), ROWS, W2)
    ids_ptr, weights = topk_ids_ptr + (first_token + token) * SLOTS, Weights(w2_ptr, w2_scale_ptr)
    activations_ptr = scratch_ptr.to(tl.pointer_type(tl.bfloat16)) + token * SLOTS * W2.columns

    slots = tl.arange(0, 8 if SLOTS <= 8 else 16)
    ids = tl.load(ids_ptr + slots, mask=slots < SLOTS, other=SKIPPED)
    experts = local_experts(ids, expert_map_ptr, W2.experts, MAP_LENGTH)
    is_live = (experts >= 0).to(tl.int32)
    live_chunks, any_invalid = tl.sum(is_live) * CHUNKS, tl.min(experts) == INVALID
    # The live slots in order, in four bits each.
    slot_list = tl.sum((slots * is_live).to(tl.int64) << (4 * (tl.cumsum(is_live) - is_live)).to(tl.int64))

    acc = zero_sums(ROWS, THREADS, W2)
    for first in range(0, tl.maximum(live_chunks, 1), DEPTH * THREADS):
        tiles: tl.tuple = ()
        input_loads: tl.tuple = ()
        for step in tl.static_range(DEPTH):
            start, thread = first + step * THREADS, tl.arange(0, THREADS)
            if CHUNKS % THREADS == 0 and DEPTH * THREADS % CHUNKS == 0:  # As below, with constant offsets.
                place, chunk = first // CHUNKS + step * THREADS // CHUNKS, step * THREADS % CHUNKS + thread
            elif CHUNKS % THREADS == 0:  # The tile lies in one slot, so most of its addresses are scalars.
                place, chunk = start // CHUNKS, start % CHUNKS + thread
            else:
                place, chunk = (start + thread) // CHUNKS, (start + thread) % CHUNKS
            live = thread < live_chunks - start
            slot = (slot_list >> tl.cast(4 * place & 63, tl.int64)).to(tl.int32) & 15
            expert = local_experts(tl.load(ids_ptr + slot), expert_map_ptr, W2.experts, MAP_LENGTH)
            tiles += (load_tile(weights, expert, first_row, chunk, live, ROWS, W2),)
            input_loads += ((activations_ptr + slot * W2.columns, chunk, live),)
        wait_for_inputs(USE_PDL)
        inputs: tl.tuple = ()
        for step in tl.static_range(DEPTH):
            inputs += (
                load_inputs(input_loads[step][0], input_loads[step][1], input_loads[step][2], ROWS, W2),
            )
        if _scheduling_barrier(first_token):
            acc = accumulate(acc, tiles, unpack_inputs(inputs, tl.bfloat16), DTYPE, W2)
    result = tl.where(any_invalid, float("nan"), tl.sum(fold_rows(acc, ROWS), 0))
    tl.store(out_ptr + (first_token + token) * W2.rows + rows, narrow(result, DTYPE))
