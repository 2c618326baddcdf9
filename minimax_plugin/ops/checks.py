"""Checks on arguments. They read shapes and settings only, so they never wait for the GPU."""

import torch

from ..common.batch import Requests
from ..common.limits import BLOCK_SIZE, SCRATCH_BYTES

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FP32_MAX = torch.finfo(torch.float32).max
INTEGERS = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    value: torch.Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    /,
    **axes: int | None,
) -> None:
    """Require a tensor with these axes, if any are named. An axis of `None` may have any size."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other arguments, got {value.device}")
    fits = not axes or value.ndim == len(axes)
    for want, got in zip(axes.values(), value.shape, strict=False):
        fits = fits and (want is None or want == got)
    if not fits:
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} must have shape [{wanted}], got {list(value.shape)}")


def check_requests(requests: Requests) -> None:
    if not isinstance(requests, Requests):
        raise TypeError(f"requests must be a Requests, got {type(requests).__name__}")
    check_tensor("seq_lens", requests.seq_lens, INTEGERS, requests=None)
    count, device = requests.seq_lens.shape[0], requests.seq_lens.device
    check_tensor("query_start", requests.query_start, INTEGERS, device, requests_plus_one=count + 1)
    if requests.table_rows is None:
        check_tensor("block_table", requests.block_table, INTEGERS, device, requests=count, max_blocks=None)
    else:
        check_tensor("block_table", requests.block_table, INTEGERS, device, rows=None, max_blocks=None)
        check_tensor("table_rows", requests.table_rows, INTEGERS, device, requests=count)
    for name, bound in (("max_seq_len", requests.max_seq_len), ("max_query_len", requests.max_query_len)):
        if bound is not None:
            check_int(name, bound, 0)


def check_lengths(requests: Requests) -> None:
    """Reads the lengths, so it is only for CPU tensors."""
    if (longest := max(requests.seq_lens.tolist(), default=0)) > requests.max_blocks * BLOCK_SIZE:
        raise ValueError(
            "seq_lens must be within max_seq_len and the width of block_table "
            f"({requests.max_blocks} blocks), got {longest}"
        )


def scratch_size(
    scratch: torch.Tensor | int | None, device: torch.device, default: int = SCRATCH_BYTES
) -> int:
    """The bytes of scratch that may be used: the tensor's size, the given limit, or the default."""
    if not isinstance(scratch, torch.Tensor):
        size = default if scratch is None else scratch
        check_int("scratch, if it is no tensor,", size, 0)
        return size
    if scratch.device != device or not scratch.is_contiguous():
        raise ValueError(f"scratch must be a contiguous tensor on {device}")
    if not torch.compiler.is_compiling() and scratch.data_ptr() % 16:
        raise ValueError("scratch must start on a multiple of 16 bytes")
    return scratch.numel() * scratch.element_size()


def check_writable(name: str, value: torch.Tensor) -> None:
    """Refuse a tensor whose elements may share memory: each stride must exceed the smaller ones' span."""
    axes = [(stride, size) for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    for axis, (stride, _) in enumerate(axes if value.numel() else ()):
        finer = (
            step * (size - 1) for other, (step, size) in enumerate(axes) if other != axis and step <= stride
        )
        if stride <= sum(finer):
            raise ValueError(
                f"{name} must have its own memory for each element, got an expanded or overlapping tensor"
            )


def check_int(name: str, value: int, low: int, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < low or (high is not None and value > high):
        wanted = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {wanted}, got {value}")


def check_finite(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -FP32_MAX <= value <= FP32_MAX:
        raise ValueError(f"{name} must be finite in fp32, got {value}")
