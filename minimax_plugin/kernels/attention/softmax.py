"""The running softmax of a tile's rows, and where its result goes. Triton and Gluon both call these."""

import triton
import triton.language as tl

from ..common.device import widen
from .tensors import Heads, Scratch, head_ptrs, partial_rows

LOWEST = tl.constexpr(-3e38)


@triton.jit
def to_fp16(q: tl.tensor) -> tl.tuple:
    """fp8 widens fastest to fp16. A bf16 query fits there too, once a power of two brings it into range.

    Returns it so, and each row's inverse of that power.
    """
    exponent = tl.max(widen(q).to(tl.int32, bitcast=True) & 0x7F800000, axis=1) >> 23
    shift = tl.minimum(tl.maximum(127 + 14 - exponent, -100), 40)
    up = ((127 + shift) << 23).to(tl.float32, bitcast=True)
    return (widen(q) * up[:, None]).to(tl.float16), ((127 - shift) << 23).to(tl.float32, bitcast=True)


@triton.jit
def weigh(qk: tl.tensor, scale: tl.tensor, chose: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """One more run of keys: their weights, what the earlier ones shrink by, and the new top and total.

    `scale` turns a row's products into powers of two. A row that did not choose the keys gives them 0.
    """
    new_top = tl.where(chose, tl.maximum(top, tl.max(qk, axis=1) * scale), top)
    weights = tl.exp2(qk * scale[:, None] - tl.where(chose, new_top, float("inf"))[:, None])
    shrink = tl.exp2(top - new_top)
    return weights, shrink, new_top, total * shrink + tl.sum(weights, axis=1)


@triton.jit
def store_result(
    result: tl.tensor,
    out: Heads,
    scratch: Scratch,
    split: tl.tensor,
    place: tl.tuple,
    ours: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """A tile's first split writes to `out`, and the others to their slots."""
    token, head, dim = place
    if split > 0:
        partials = partial_rows(scratch, token, split - 1, head, GROUP)
        tl.store(partials[:, None] + dim[None, :], result, mask=ours[:, None])
    else:
        tl.store(head_ptrs(out, token, head, dim, GROUP), result, mask=ours[:, None])
