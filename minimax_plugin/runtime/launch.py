"""Bind a kernel's arguments by name, once, and launch it without Triton's per-call look-up.

    launch = Launch(_scale, (rows,), x.device, ("x", "out", "factor"), stride_row=x.stride(0), BLOCK_N=128,
                    num_warps=4, enable_fp_fusion=False)
    launch({"x": x, "out": out, "factor": 2.0})

The fourth argument names the values that come with each call: tensors, floats or `None`. They are the
kernel's first parameters, in any order, and the value `x` goes to the parameter `x`, `x_ptr` or `x_desc`. A
call's dict may hold more, so one dict serves all of an operation's launches. Every other parameter is a
keyword. An unknown, missing or doubled name raises `TypeError` here, before anything is compiled.

The first call goes through Triton, which compiles or finds the variant. Later calls start that variant
directly, so their tensors must have the same device, dtypes and alignment; `op.Op` sees to that. The direct
launch uses private parts of Triton, all of them in this file. If it fails, every launch in the process goes
through Triton from then on, and the log says so once.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch

Values = Mapping[str, Any]
COMPILER_OPTIONS = frozenset({"enable_fp_fusion", "launch_pdl", "maxnreg", "num_stages", "num_warps"})


@dataclass
class _State:
    direct: bool = True
    failure: str = ""
    """Why direct launches are off for good, if they are."""


_state = _State()


class Address(NamedTuple):
    """Stands in for the tensor in a TMA `TensorDescriptor`, of which Triton reads only these two."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class Launch:
    """A kernel with its grid, its options and all but its per-call arguments fixed. It holds no tensor."""

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int],
        device: torch.device,
        per_call: Sequence[str],
        /,
        *,
        enable_fp_fusion: bool,
        descriptors: Mapping[str, Callable[[int], Any]] | None = None,
        **fixed: Any,
    ) -> None:
        """Each kernel says whether it wants fp fusion, since Triton's default differs between versions.

        `descriptors` has, for each tensor that the kernel takes as a TMA descriptor, a function that makes
        the descriptor from the tensor's address.
        """
        self.kernel, self.grid, self.device = kernel, (*grid, 1, 1)[:3], device.index
        self.per_call, rest = _match_names(kernel, tuple(per_call), tuple(fixed))
        self._fixed = [fixed.pop(name) for name in rest]
        self._options = {**fixed, "enable_fp_fusion": enable_fp_fusion}
        self._descriptors = [(self.per_call.index(name), make) for name, make in (descriptors or {}).items()]
        self._direct: _Direct | None = None

    def __call__(self, values: Values) -> None:
        launch_all([self], addresses_of(values), lambda: self.through_triton(values))

    def through_triton(self, values: Values) -> None:
        arguments = [values[name] for name in self.per_call]
        for place, make in self._descriptors:
            arguments[place] = make(arguments[place].data_ptr())
        with contextlib.nullcontext() if self.device is None else torch.cuda.device(self.device):
            compiled = self.kernel[self.grid](*arguments, *self._fixed, **self._options)
        if self._direct is None and not _state.failure:
            try:
                self._direct = self._bind(compiled)
            except Exception as error:
                stop_direct_launches(f"{type(error).__name__}: {error}")

    def _bind(self, compiled: Any) -> "_Direct | None":
        import triton

        if compiled is None or not isinstance(self.kernel, triton.JITFunction):  # The interpreter.
            return None
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
        (x, y, z), fixed, descriptors = self.grid, tuple(self._fixed), self._descriptors
        first, knobs = self.per_call[0], triton.knobs.runtime
        pick = itemgetter(*self.per_call) if len(self.per_call) > 1 else lambda values: (values[first],)
        device, current_stream = self.device, triton.runtime.driver.active.get_current_stream
        current_device = torch.cuda.current_device

        def stream() -> int | None:
            if getattr(knobs.launch_enter_hook, "calls", 1) or getattr(knobs.launch_exit_hook, "calls", 1):
                return None
            return current_stream(device) if device is None or device == current_device() else None

        def start(stream: int, addresses: Values) -> None:
            arguments = pick(addresses)
            if descriptors:
                arguments = list(arguments)
                for place, make in descriptors:
                    arguments[place] = make(arguments[place])
            # The three `None`s are the description of the launch for Triton's hooks, and the two hooks.
            run(x, y, z, stream, function, metadata, None, None, None, *arguments, *fixed)

        return _Direct(stream, start)


class _Direct(NamedTuple):
    stream: Callable[[], int | None]
    """The current stream, or `None` if Triton must launch: a profiler hooks it, or another GPU is current."""
    start: Callable[[int, Values], None]


def launch_all(launches: Sequence[Launch], addresses: Values, through_triton: Callable[[], None]) -> None:
    """Start one device's launches directly, with an address for each tensor, or else call `through_triton`.

    That starts again from the first launch, which is safe because no operation writes to its inputs.
    """
    last = launches[-1]._direct  # Launches are bound in order, so if this one is, all are.
    if last is None or not _state.direct:
        return through_triton()
    try:
        if (stream := last.stream()) is not None:
            for launch in launches:
                launch._direct.start(stream, addresses)  # type: ignore[union-attr]
            return None
    except Exception as error:
        through_triton()  # If this raises too, the direct launch was not at fault.
        return stop_direct_launches(f"{type(error).__name__}: {error}")
    return through_triton()


def stop_direct_launches(reason: str) -> None:
    if not _state.failure:
        _state.direct, _state.failure = False, reason
        logging.getLogger("minimax_plugin").warning(
            "minimax_plugin: launching kernels directly failed (%s). They now go through Triton's own "
            "launcher, which gives the same results and takes more host time.",
            reason,
        )


@contextlib.contextmanager
def tritons_launcher() -> Iterator[None]:
    """Within this, no launch is direct."""
    before, _state.direct = _state.direct, False
    try:
        yield
    finally:
        _state.direct = before and not _state.failure


def addresses_of(values: Values) -> dict[str, Any]:
    return {name: v.data_ptr() if isinstance(v, torch.Tensor) else v for name, v in values.items()}


@cache
def _match_names(
    kernel: Any, per_call: tuple[str, ...], fixed: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The per-call names and the fixed ones, each in the order of the kernel's parameters."""
    parameters: list[str] = kernel.arg_names
    stems = {name.removesuffix("_ptr").removesuffix("_desc"): name for name in parameters[: len(per_call)]}
    parameter_of = {name: stems.get(name, name) for name in per_call}
    given = [parameter_of[name] for name in per_call] + [n for n in fixed if n not in COMPILER_OPTIONS]
    rest = parameters[len(per_call) :]
    faults = {
        "unknown": [name for name in given if name not in parameters],
        "missing": [name for name in parameters if name not in given],
        "given twice": [name for name in parameters if given.count(name) > 1],
        "per call, but not among the first parameters": [name for name in per_call if name in rest],
    }
    if found := "; ".join(f"{fault}: {', '.join(names)}" for fault, names in faults.items() if names):
        raise TypeError(f"wrong arguments for the kernel {kernel.fn.__name__} ({found})")
    return tuple(sorted(per_call, key=lambda name: parameters.index(parameter_of[name]))), tuple(rest)
