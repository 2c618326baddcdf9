"""The former home of `runtime.op`, for the operations that do not use `Op` yet."""

from collections.abc import Hashable

import torch

from ..common.batch import Requests
from ..runtime.op import (
    MAX_PROGRAMS as MOST_PLANS,
    BoundedCache as Plans,
    custom_op,
    runs_kernels,
    signature,
)

__all__ = ["MOST_PLANS", "Plans", "custom_op", "runs_kernels", "signature"]


def requests_signature(requests: Requests) -> Hashable:
    return *map(signature, requests[:4]), requests.slot_table, requests.max_query_len, requests.max_blocks


def fp32_scratch(query: torch.Tensor, scratch: torch.Tensor | int | None, count: int) -> torch.Tensor:
    """At least `count` values: in the caller's tensor, if it gave one."""
    if not isinstance(scratch, torch.Tensor):
        return query.new_empty(count, dtype=torch.float32)
    if scratch.dtype == torch.float32:
        return scratch
    return scratch.view(-1).view(torch.uint8)[: 4 * count].view(torch.float32)
