"""What every operation shares: check new arguments once, cache their launches, and run them.

An operation is an `Op` around a `prepare` function, which sees each combination of settings, dtypes, shapes,
strides, device and alignment once. It checks the arguments and returns a `Program`:

    def _prepare(factor: float, x: Tensor, out: Tensor | None) -> Program:
        check_tensor("x", x, FLOATS, rows=None, columns=None)
        buffers = {"out": (x.shape, x.dtype)}
        if not runs_kernels(x):
            return Program(partial(_in_torch, factor), buffers)
        from ..kernels.scale import plan  # Triton is imported only where it runs.
        return Program(plan(x, factor), buffers)

    _OP = Op(_prepare, writes=("out",))
    out = _OP.run(factor, {"x": x, "out": out})["out"]

A call's arguments travel in one dict, from which each `Launch` takes its own by name. On every call, a tensor
named in `writes` is refused if it overlaps another argument. Operations over a step's requests run through
`step.StepPlan` instead of `Op.run`.
"""

import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .launch import Launch, Values, launch_all
from .overlap import OverlapCheck

T = TypeVar("T")
MAX_PROGRAMS = 4096
"""For each operation. A program is a few integers for each launch, and holds no tensor."""


class Program(NamedTuple):
    work: Sequence[Launch] | Callable[[Values], None]
    """The launches, in order. Or a function of the call's dict, such as the reference."""
    buffers: Mapping[str, tuple[Sequence[int], torch.dtype]] = {}
    """The shape and dtype of each output and workspace, which is allocated if the call gives no tensor for
    it. A given workspace of another dtype is reinterpreted."""
    check: Callable[[Values], None] | None = None
    """Runs before the work on every call, for CPU tensors, whose values can be read without a wait."""


def runs_kernels(tensor: Tensor) -> bool:
    """CUDA tensors run the Triton kernels, and so do CPU tensors in Triton's interpreter."""
    return tensor.is_cuda or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


def signature(value: object) -> Hashable:
    """All that a check, a plan or Triton's choice of a variant may read of an argument."""
    if value is None:  # Quicker than asking torch's metaclass.
        return None
    if not isinstance(value, Tensor):
        return value if type(value) is int else type(value).__name__
    place = value.get_device() if value.is_cuda else (value.device, runs_kernels(value))
    return value.dtype, value.shape, value.stride(), place, value.data_ptr() % 16


class BoundedCache(dict[Hashable, T]):
    """Read with `get`. It starts afresh when it is full."""

    def __init__(self, size: int = MAX_PROGRAMS) -> None:
        self._size = size

    def keep(self, key: Hashable, value: T) -> T:
        if len(self) >= self._size:
            self.clear()
        self[key] = value
        return value


class Prepared:
    """A program, ready to run on any arguments with the signatures of those that it was prepared for."""

    def __init__(self, program: Program, arguments: Values, writes: Collection[str]) -> None:
        given = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        self._program, self._device = program, next(iter(given.values())).device
        self._allocators = [
            (name, partial(torch.empty, *shape, dtype=dtype, device=self._device))
            for name, (shape, dtype) in program.buffers.items()
            if name not in given
        ]
        self._tensors = tuple({*given, *program.buffers})
        self.check_overlap = OverlapCheck(given, writes)
        self.launches = () if callable(program.work) else program.work
        self.only_launches = bool(self.launches) and not self._allocators and not program.check

    def run(self, values: dict[str, Any]) -> None:
        """Adds the buffers that it allocates to `values`."""
        for name, allocate in self._allocators:
            values[name] = allocate()
        addresses = values.copy()
        for name in self._tensors:
            addresses[name] = values[name].data_ptr()
        if self.check_overlap.pairs:
            self.check_overlap(addresses)
        if self._program.check:
            self._program.check(values)
        if self.launches:
            launch_all(self.launches, addresses, lambda: self.run_on_tensors(values))
        else:
            self.run_on_tensors(values)

    def run_on_tensors(self, values: Values) -> None:
        work, buffers, _ = self._program
        values = {**values} | {
            name: _reinterpret(values[name], dtype) for name, (_, dtype) in buffers.items()
        }
        if callable(work):
            with torch.no_grad():
                work(values)
        else:
            for launch in work:
                launch.through_triton(values)


def _reinterpret(buffer: Tensor, dtype: torch.dtype) -> Tensor:
    if buffer.dtype == dtype:
        return buffer
    return buffer.view(-1).view(torch.uint8)[: buffer.nbytes // dtype.itemsize * dtype.itemsize].view(dtype)


class Op:
    def __init__(self, prepare: Callable[..., Program], *, writes: Collection[str] = ()) -> None:
        """`prepare(settings, **arguments)` must keep no tensor. `writes` names the caller's outputs."""
        self.prepare, self.writes, self.cache = prepare, writes, BoundedCache[Prepared]()

    def run(self, settings: Hashable, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns `arguments` with the buffers in it. Each call must give the same names, in order."""
        key = (settings, *map(signature, arguments.values()))
        prepared = self.cache.get(key) or self.cache.keep(
            key, Prepared(self.prepare(settings, **arguments), arguments, self.writes)
        )
        prepared.run(arguments)
        return arguments


def custom_op(name: str, *, writes: tuple[str, ...]) -> Callable[[Callable[..., None]], Any]:
    """Make a function that fills its outputs one node to `torch.compile`.

    Eager calls bypass it, since torch's dispatcher takes longer than these kernels run.
    """
    return torch.library.custom_op(f"minimax_plugin::{name}", mutates_args=writes)
