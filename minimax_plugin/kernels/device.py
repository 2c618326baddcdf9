"""What differs between the places where a kernel runs: GPUs of several kinds, and Triton's interpreter."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
REGISTERS = 2**16
"""Of one processor."""


class Device(NamedTuple):
    processors: int
    shared_bytes: int
    hopper_or_later: bool
    hopper: bool = False

    @property
    def launch_options(self) -> dict[str, Any]:
        """From Hopper on, a kernel may start while the one before it drains (dependent launch)."""
        return {"OVERLAP": True, "launch_pdl": True} if self.hopper_or_later else {"OVERLAP": False}


@cache
def describe(device: torch.device) -> Device:
    if INTERPRETED:
        return Device(processors=2, shared_bytes=2**18, hopper_or_later=False)  # Two, so that work is split.
    card = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(card, "shared_memory_per_block_optin", 2**16)
    generation = card.major if torch.version.hip is None else 0
    return Device(card.multi_processor_count, shared_bytes, generation >= 9, generation == 9)


def register_limit(resident_warps: int) -> dict[str, int]:
    """The launch option that lets this many warps share a processor, where one is needed."""
    each = REGISTERS // (32 * resident_warps) // 8 * 8
    return {"maxnreg": each} if each < 256 and torch.version.hip is None else {}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait until earlier kernels are done, then let the next one start on its way to its own wait."""
    if OVERLAP:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def provided(mask: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    """`mask & scalar`, which in Triton 3.9's interpreter gives integers that no load accepts."""
    return tl.where(scalar, mask, False)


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
        wide = tl.where(wide == wide, wide, float("nan"))  # Its maximum passes over quiet NaNs only.
    return wide
