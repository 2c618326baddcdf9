"""From the router's ids to this rank's experts."""

import triton
import triton.language as tl

SKIPPED = tl.constexpr(-1)
INVALID = tl.constexpr(-2)
"""For an id that names no expert. Its token's result becomes NaN."""


@triton.jit
def _checked(ids: tl.tensor, END: tl.constexpr) -> tl.tensor:
    return tl.where((ids >= SKIPPED) & (ids < END), ids, INVALID).to(tl.int32)


@triton.jit
def local_experts(
    ids: tl.tensor, expert_map_ptr: tl.tensor, EXPERTS: tl.constexpr, MAP_LENGTH: tl.constexpr
) -> tl.tensor:
    """Each id's index into the weights, or `SKIPPED`, or `INVALID`."""
    if expert_map_ptr is None:
        return _checked(ids, EXPERTS)
    else:
        known = _checked(ids, MAP_LENGTH)
        mapped = tl.load(expert_map_ptr + tl.maximum(known, 0))
        return tl.where(known < 0, known, _checked(mapped, EXPERTS))
