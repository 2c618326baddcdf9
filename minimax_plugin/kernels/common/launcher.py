"""Launch a compiled kernel directly. Triton's own launcher looks its variant up anew on every call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from .device import INTERPRETED


class Launch:
    """A kernel with its grid, scalars and options fixed. Its pointers come first, and come with each call.

    The first call goes through Triton, which picks the variant. So later tensors must have the first ones'
    device, dtypes, strides and alignment; `ops` keeps a launch for each such signature. It holds no tensor.
    """

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int],
        device: torch.device,
        scalars: Sequence[float],
        *,
        enable_fp_fusion: bool,
        **options: Any,
    ) -> None:
        """Each kernel says whether it wants fusion, since Triton's default differs between versions."""
        self._kernel, self._grid, self._device = kernel, (*grid, 1, 1)[:3], device.index
        self._scalars, self._options = scalars, {**options, "enable_fp_fusion": enable_fp_fusion}
        self._direct: Callable[[list[Any]], None] | None = None

    def __call__(self, *pointers: Any) -> None:
        if self._device is not None and self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                self(*pointers)
        elif self._direct:
            self._direct([each.data_ptr() if isinstance(each, torch.Tensor) else each for each in pointers])
        else:
            compiled = self._kernel[self._grid](*pointers, *self._scalars, **self._options)
            if compiled is not None and not INTERPRETED:
                constants = self._kernel.arg_names[len(pointers) + len(self._scalars) :]
                rest = (*self._scalars, *(self._options[name] for name in constants))
                self._direct = _direct(compiled, self._grid, self._device, rest)


def _direct(
    compiled: Any, grid: Sequence[int], device: int, rest: Sequence[Any]
) -> Callable[[list[Any]], None]:
    """Triton describes each launch for its hooks, even when it has none. This does so only if it has."""
    stream_of, knobs = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(addresses: list[Any]) -> None:
        if getattr(knobs.launch_enter_hook, "calls", True) or getattr(knobs.launch_exit_hook, "calls", True):
            compiled[grid](*addresses, *rest, stream=stream_of(device))
        else:
            run(*grid, stream_of(device), function, metadata, None, None, None, *addresses, *rest)

    return launch
