"""Faults in the kernels, as another GPU or Triton might bring them. Each is a context."""

import contextlib
from unittest import mock

import triton
import triton.language as tl

from minimax_plugin.runtime.launch import Launch, tritons_launcher

KERNELS = {
    "router": "_route",
    "gate": "_gate",
    "indexer": "_block_",
    "attention": "_attend",
    "topk": "_topk",
    "swiglu": "_swiglu",
    "experts": "_experts",
}
"""How the names of each part's kernels begin."""


@triton.jit
def _rejected(pointer):
    tl.store(pointer + tl.arange(0, 3), 0)  # No power of two.


@contextlib.contextmanager
def _launching(part, instead):
    """Calls `instead(launch, pointers)` for the part's kernels, with their per-call values by name."""
    original = Launch.through_triton

    def call(self, values):
        name = "_gate" if {"hidden", "partials"} <= {*values} else self.kernel.fn.__name__
        if not name.startswith(KERNELS[part]):
            return original(self, values)
        pointers = dict(zip(self.kernel.arg_names, map(values.get, self.per_call), strict=False))
        return instead(self.kernel.fn.__name__, lambda: original(self, values), pointers)

    with mock.patch.object(Launch, "through_triton", call), tritons_launcher():
        yield


def uncompilable(part):
    """Triton itself raises the error."""
    return _launching(part, lambda name, launch, pointers: _rejected[(1,)](next(iter(pointers.values()))))


def wrong(part):
    """One element of the result is off: the first, which belongs to no padding."""

    def spoil(name, launch, pointers):
        launch()
        if (result := pointers.get("ids_ptr" if name.endswith("_route") else "out_ptr")) is not None:
            result[(0,) * result.ndim] += 1

    return _launching(part, spoil)


FAULTS = {"wrong": wrong, "uncompilable": uncompilable}
