"""Where an operation runs, how `torch.compile` sees it, and the plans that are kept for it."""

import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from ..common.batch import Requests

T = TypeVar("T")
MOST_PLANS = 4096
"""For each operation. A plan is a few integers for each launch, and holds no tensor."""


def runs_kernels(tensor: torch.Tensor) -> bool:
    """CUDA tensors run the Triton kernels, and so do CPU tensors in Triton's interpreter."""
    return tensor.is_cuda or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


def signature(value: object) -> Hashable:
    """All that a check, a plan or Triton's choice of a variant may read of a tensor."""
    if value is None:  # Quicker than asking torch's metaclass.
        return None
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    place = value.get_device() if value.is_cuda else (value.device, runs_kernels(value))
    return value.dtype, value.shape, value.stride(), place, value.data_ptr() % 16


def requests_signature(requests: Requests) -> Hashable:
    return *map(signature, requests[:4]), requests.slot_table, requests.max_query_len, requests.max_blocks


class Plans(dict[Hashable, T]):
    """Read with `get`. A key holds the signature of each tensor, and each setting."""

    def __init__(self, most: int = MOST_PLANS) -> None:
        self._most = most

    def keep(self, key: Hashable, plan: T) -> T:
        if len(self) >= self._most:
            self.clear()
        self[key] = plan
        return plan


def custom_op(name: str, *, writes: tuple[str, ...]) -> Callable[[Callable[..., None]], Any]:
    """Make a function that fills its outputs one node to `torch.compile`.

    Eager calls go round it, since torch's dispatcher takes longer than these kernels run.
    """
    return torch.library.custom_op(f"minimax_plugin::{name}", mutates_args=writes)


def fp32_scratch(query: torch.Tensor, scratch: torch.Tensor | int | None, count: int) -> torch.Tensor:
    """At least `count` values: in the caller's tensor, if it gave one."""
    if not isinstance(scratch, torch.Tensor):
        return query.new_empty(count, dtype=torch.float32)
    if scratch.dtype == torch.float32:
        return scratch
    return scratch.view(-1).view(torch.uint8)[: 4 * count].view(torch.float32)
