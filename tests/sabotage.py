"""Faults in the kernels, as another GPU or Triton might bring them. Each is a context."""

import contextlib
from unittest import mock

import triton
import triton.language as tl

from minimax_plugin.kernels.common.launcher import Launch

KERNELS = {
    "router": "_route",
    "gate": "_gate",
    "indexer": "_block_",
    "attention": "_attend",
    "topk": "_topk",
    "swiglu": "_swiglu",
}
"""How the names of each part's kernels begin."""


@triton.jit
def _rejected(pointer):
    tl.store(pointer + tl.arange(0, 3), 0)  # No power of two.


@contextlib.contextmanager
def _launching(part, instead):
    launch = Launch.__call__

    def call(self, *pointers):
        chosen = self._kernel.fn.__name__.startswith(KERNELS[part])
        return instead(self, launch, pointers) if chosen else launch(self, *pointers)

    with mock.patch.object(Launch, "__call__", call):
        yield


def uncompilable(part):
    """Triton itself raises the error."""
    return _launching(part, lambda _, launch, pointers: _rejected[(1,)](pointers[0]))


def wrong(part):
    """One element of the result is off: the first, which belongs to no padding."""

    def spoil(self, launch, pointers):
        launch(self, *pointers)
        name = self._kernel.fn.__name__
        results = "ids_ptr" if name.endswith("_route") else "out_ptr"
        if results in self._kernel.arg_names:
            result = pointers[self._kernel.arg_names.index(results)]
            result[(0,) * result.ndim] += 1

    return _launching(part, spoil)


FAULTS = {"wrong": wrong, "uncompilable": uncompilable}
