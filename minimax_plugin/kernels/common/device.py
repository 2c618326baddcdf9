"""What differs between the places where a kernel runs: GPUs of several kinds, and Triton's interpreter.

Gluon is experimental, and the plain Triton kernels must not depend on it. So keep Gluon kernels in files of
their own, and import such a file only inside a branch on `Gpu.takes_gluon` or `Gpu.takes_sm90`.
"""

import importlib
import logging
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from ... import tuning
from ...common.card import card_of
from ...tuning.tiles import Tile

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
REGISTERS_PER_SM = 2**16


class Gpu(NamedTuple):
    """The traits by which kernels and tiles are chosen. The defaults are the interpreter's."""

    num_sms: int = 2  # Two, so that work is split.
    shared_bytes: int = 2**18
    has_fp8: bool = True
    has_pdl: bool = False
    has_tma: bool = False
    has_wgmma: bool = False
    takes_ptx: bool = False
    takes_gluon: bool = False
    has_only_mma_sync: bool = False
    """Whether every `tl.dot` uses `mma.sync`, as on sm_8x and sm_12x. Others have a wider instruction."""
    tiles: dict[str, Tile] = tuning.shipped().values.tiles
    """From the tuned file."""

    @property
    def takes_sm90(self) -> bool:
        """Whether the Gluon kernels for Hopper can run."""
        return self.has_wgmma and self.takes_gluon

    @property
    def pdl_options(self) -> dict[str, Any]:
        return {"USE_PDL": True, "launch_pdl": True} if self.has_pdl else {"USE_PDL": False}


@cache
def describe(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu()
    card = card_of(device)
    major = card.capability[0]
    return Gpu(
        card.num_sms,
        card.shared_bytes,
        has_fp8=card.capability >= (8, 9),
        has_pdl=major >= 9,
        has_tma=major >= 9,
        has_wgmma=card.is_hopper,
        takes_ptx=major > 0,
        takes_gluon=major >= 9 and _gluon_imports(),
        has_only_mma_sync=major in (8, 12),
        tiles=tuning.for_gpu(card.name, card.is_hopper).values.tiles,
    )


@cache
def _gluon_imports() -> bool:
    try:
        importlib.import_module(".gluon", __package__)
    except (ImportError, AttributeError) as error:
        logging.getLogger("minimax_plugin").warning(
            "minimax_plugin: this Triton's Gluon cannot be imported (%s), so slower Triton kernels run.",
            error,
        )
        return False
    return True


def cdiv(count: int, size: int) -> int:
    """For plans. On the host, `triton.cdiv` takes microseconds, and a step's plan makes dozens of calls."""
    return -(-count // size)


def register_limit(resident_warps: int) -> dict[str, int]:
    """The launch option that lets this many warps share an SM, where one is needed."""
    each = REGISTERS_PER_SM // (32 * resident_warps) // 8 * 8
    return {"maxnreg": each} if each < 256 and torch.version.hip is None else {}


@triton.jit
def wait_for_inputs(USE_PDL: tl.constexpr) -> None:
    """Wait until earlier kernels are done, then let the next kernel launch early (PDL)."""
    if USE_PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(ptrs: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [ptrs], tl.int32, is_pure=False, pack=1)


@triton.jit
def provided(mask: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    """`mask & scalar`, which in Triton 3.9's interpreter gives integers that no load accepts."""
    return tl.where(scalar, mask, False)


@triton.jit
def reduce_or(bits: tl.tensor) -> tl.tensor:
    """The bitwise OR of non-negative int32 along the first axis. The interpreter's own is a Python loop."""
    if INTERPRETED:
        bit = tl.arange(0, 32)
        return tl.sum(tl.max(tl.expand_dims(bits, -1) >> bit & 1, axis=0) << bit, axis=-1)
    else:
        return tl.reduce_or(bits, 0)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` in fp32, exactly. The interpreter's own conversion loses bf16 subnormals and fp8 NaNs."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif INTERPRETED and x.dtype == tl.float8e4nv:
        bits = x.to(tl.int8, bitcast=True).to(tl.int32)
        size = ((bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
        wide = tl.where((bits & 0x7F) == 0x7F, float("nan"), tl.where(bits < 0, -size, size))
    else:
        wide = x.to(tl.float32)
    if INTERPRETED:
        wide = tl.where(wide == wide, wide, float("nan"))  # Its maximum skips only quiet NaNs.
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 rounded to the nearest `DTYPE`. The interpreter's own conversions to bf16 and fp8 do not round."""
    if INTERPRETED and DTYPE == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.int16).to(DTYPE, bitcast=True)
    elif INTERPRETED and DTYPE == tl.float8e4nv:
        bits = (tl.minimum(tl.abs(x), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20, 0x7F)
        return (rounded | tl.where(x < 0, 0x80, 0)).to(tl.uint8).to(DTYPE, bitcast=True)
    else:
        return x.to(DTYPE)
