"""The online softmax and the store of its result, shared by the Triton and Gluon kernels."""

import triton
import triton.language as tl

from ..common.device import widen
from .tensors import Heads, Partials, head_ptrs, partial_rows

M_INIT = tl.constexpr(-3e38)
"""The running maximum starts finite, so that a row without keys gets no NaN from `-inf - -inf`."""


@triton.jit
def to_fp16(q: tl.tensor) -> tl.tuple:
    """Scale each row of a bf16 query by a power of two, so that it fits fp16 exactly.

    fp8 keys convert fastest to fp16, so the query must match. Returns it, and each row's inverse scale.
    """
    exponent = tl.max(widen(q).to(tl.int32, bitcast=True) & 0x7F800000, axis=1) >> 23
    shift = tl.minimum(tl.maximum(127 + 14 - exponent, -100), 40)
    up = ((127 + shift) << 23).to(tl.float32, bitcast=True)
    return (widen(q) * up[:, None]).to(tl.float16), ((127 - shift) << 23).to(tl.float32, bitcast=True)


@triton.jit
def initial_sum(invalid: tl.tensor) -> tl.tensor:
    """`l_i` before the first key: 0, or NaN for a row whose token's arguments are invalid.

    The NaN reaches that row's result and no other, and the loop over the keys needs no check.
    """
    return tl.where(invalid, float("nan"), 0.0)


@triton.jit
def online_softmax(
    qk: tl.tensor, scale: tl.tensor, chose: tl.tensor, m_i: tl.tensor, l_i: tl.tensor
) -> tl.tuple:
    """One step of the online softmax. Returns the weights `p`, the rescale `alpha`, and the new `m_i` and
    `l_i`.

    `scale` includes log2(e). Rows where `chose` is false did not select these keys, and get weights of 0.
    """
    m_new = tl.where(chose, tl.maximum(m_i, tl.max(qk, axis=1) * scale), m_i)
    p = tl.exp2(qk * scale[:, None] - tl.where(chose, m_new, float("inf"))[:, None])
    alpha = tl.exp2(m_i - m_new)
    return p, alpha, m_new, l_i * alpha + tl.sum(p, axis=1)


@triton.jit
def store_result(
    result: tl.tensor, out: Heads, partials: Partials, split: tl.tensor, place: tl.tuple, mask: tl.tensor
) -> None:
    """Split 0 writes its result to `out`, so it needs no workspace. Split `n` writes to slot `n - 1`."""
    token, head, dim = place
    if split > 0:
        partial_values = partial_rows(partials, token, split - 1, head)
        tl.store(partial_values[:, None] + dim[None, :], result, mask=mask[:, None])
    else:
        tl.store(head_ptrs(out, token, head, dim), result, mask=mask[:, None])
