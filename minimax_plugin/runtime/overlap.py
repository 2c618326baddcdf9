"""Refuse an output that shares memory with another argument."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_WORK = 10**6
"""The candidates that numpy may try for one pair. Slices, chunks and transposes take a few."""


class _Extent(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    itemsize: int
    span: int
    """The bytes from the first element to the end of the last."""

    def array_at(self, address: int) -> np.ndarray:
        """An array that is only there to be asked about its addresses. Nothing may read it."""
        described = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__={**described, "data": (address, True)}))


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> _Extent:
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return _Extent(tuple(shape), tuple(each * itemsize for each in strides), itemsize, (last + 1) * itemsize)


class OverlapCheck:
    """Made once for tensors of given shapes and strides, and called with the addresses of each call.

    Most pairs lie wholly apart, which one comparison shows. Views that interleave, such as the query and the
    output in one buffer, are compared element by element.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], written: Collection[str]) -> None:
        real = {name: tensor for name, tensor in tensors.items() if tensor.numel() and not tensor.is_meta}
        self._extents = {name: _extent(t.shape, t.stride(), t.itemsize) for name, t in real.items()}
        spans = {name: extent.span for name, extent in self._extents.items()}
        outputs = [name for name in written if name in spans]
        self.pairs = [
            (output, other, -spans[other], spans[output])
            for place, output in enumerate(outputs)
            for other in spans
            if other not in outputs[: place + 1]
        ]

    def __call__(self, addresses: Mapping[str, Any]) -> None:
        for output, other, low, high in self.pairs:
            if low < addresses[other] - addresses[output] < high:
                distance = addresses[other] - addresses[output]
                if _share_memory(self._extents[output], self._extents[other], distance):
                    raise ValueError(f"{output} must not overlap {other} in memory; give it its own tensor")


@lru_cache(maxsize=1024)
def _share_memory(first: _Extent, second: _Extent, distance: int) -> bool:
    """`second` starts `distance` bytes after `first`. Strides too tangled to tell count as shared."""
    arrays = (first.array_at(2**48), second.array_at(2**48 + distance))
    try:
        return bool(np.shares_memory(*arrays, MAX_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # numpy's TooHardError, which has moved between its versions.
        return True
