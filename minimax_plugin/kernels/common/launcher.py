"""Launch a compiled kernel directly. Triton's own launcher looks its variant up anew on every call."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton

from .device import INTERPRETED

Direct = Callable[[list[Any]], None]
"""Launches on the current device's current stream, with an address in the place of each tensor."""

LAUNCHED: ContextVar[list[tuple[Direct | None, tuple[Any, ...]]] | None] = ContextVar(
    "launched", default=None
)
"""While it holds a list, each launch is noted there with its values, and how to repeat it if it can be."""


class Launch:
    """A kernel with its grid, scalars and options fixed. Its first arguments come with each call.

    Those are tensors, floats or `None`. The first call goes through Triton, which picks the variant. So later
    tensors must have the first ones' device, dtypes, strides and alignment; `ops` keeps a launch for each
    such signature. It holds no tensor.
    """

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int],
        device: torch.device,
        scalars: Sequence[float],
        *,
        enable_fp_fusion: bool,
        descriptor: tuple[int, Callable[[int], Any]] | None = None,
        **options: Any,
    ) -> None:
        """Each kernel says whether it wants fusion, since Triton's default differs between versions.

        `descriptor` is the place of a tensor that the kernel takes as one, and what makes it from an address.
        """
        self._kernel, self._grid, self._device = kernel, (*grid, 1, 1)[:3], device.index
        self._scalars, self._options = scalars, {**options, "enable_fp_fusion": enable_fp_fusion}
        self._descriptor = descriptor
        self._direct: Direct | None = None

    def __call__(self, *values: Any) -> None:
        if self._device is not None and self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(*values)
        if self._direct:
            self._direct([each.data_ptr() if isinstance(each, torch.Tensor) else each for each in values])
        else:
            self._through_triton(list(values))
        if (launched := LAUNCHED.get()) is not None:
            launched.append((self._direct, values))

    def _through_triton(self, values: list[Any]) -> None:
        if self._descriptor:
            place, describe = self._descriptor
            values[place] = describe(values[place].data_ptr())
        compiled = self._kernel[self._grid](*values, *self._scalars, **self._options)
        if compiled is not None and not INTERPRETED:
            constants = self._kernel.arg_names[len(values) + len(self._scalars) :]
            rest = (*self._scalars, *(self._options[name] for name in constants))
            self._direct = _direct(compiled, self._grid, self._device, rest, self._descriptor)


def _direct(
    compiled: Any,
    grid: Sequence[int],
    device: int,
    rest: Sequence[Any],
    descriptor: tuple[int, Callable[[int], Any]] | None,
) -> Direct:
    """Triton describes each launch for its hooks, even when it has none. This does so only if it has."""
    stream_of, knobs = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(addresses: list[Any]) -> None:
        if descriptor:
            place, describe = descriptor
            addresses[place] = describe(addresses[place])
        if getattr(knobs.launch_enter_hook, "calls", True) or getattr(knobs.launch_exit_hook, "calls", True):
            compiled[grid](*addresses, *rest, stream=stream_of(device))
        else:
            run(*grid, stream_of(device), function, metadata, None, None, None, *addresses, *rest)

    return launch
