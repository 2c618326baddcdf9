"""Run a step's later layers by repeating the first one's launches at other addresses.

An eager step waits for the CPU, where an adapter's views and a plan's checks cost several times its launches.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import combinations
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .dispatch import Plans, runs_kernels, signature

Result = TypeVar("Result")


class _Launch(NamedTuple):
    direct: Callable[[list[Any]], None]
    values: list[Any]
    """With an address for each tensor."""
    moved: list[tuple[int, int, int]]
    """Those that lie in a layer's tensor: the value's place, the tensor's, and how far into it."""
    kept: list[torch.Tensor]
    """The other tensors, so that their addresses stay theirs."""


class _Recording(NamedTuple):
    launches: list[_Launch]
    result: Any
    step: object
    """Kept, so that no other gets its id."""


class Replays(Generic[Result]):
    """The launches of the last few steps. It holds none of a layer's tensors."""

    def __init__(self, steps: int) -> None:
        self._recordings = Plans[_Recording](steps)

    def run(
        self, step: object, work: Callable[..., Result], tensors: Sequence[torch.Tensor], *shared: Hashable
    ) -> Result:
        """As `work(*tensors, *shared)`, which is only called for the step's first layer of each kind.

        `shared` holds all else that a layer's launches depend on. `work` may give the GPU nothing but what
        plans launch, and returns no view of `tensors`.
        """
        first = tensors[0]
        current = torch.cuda.current_device() if first.is_cuda else -1
        key = (id(step), current, shared, *map(signature, tensors))
        if recording := self._recordings.get(key):
            starts = [tensor.data_ptr() for tensor in tensors]
            for direct, values, moved, _ in recording.launches:
                addresses = values.copy()
                for place, which, offset in moved:
                    addresses[place] = starts[which] + offset
                direct(addresses)
            result: Result = recording.result
            return result
        if not runs_kernels(first) or first.get_device() != current:
            return work(*tensors, *shared)
        return self._record(key, step, lambda: work(*tensors, *shared), tensors)

    def _record(
        self, key: Hashable, step: object, work: Callable[[], Result], tensors: Sequence[torch.Tensor]
    ) -> Result:
        from ..kernels.common.launcher import LAUNCHED

        launched: list[Any] = []
        token = LAUNCHED.set(launched)
        try:
            result = work()
        finally:
            LAUNCHED.reset(token)
        spans = [_span(tensor) for tensor in tensors]
        # The interpreter cannot repeat a launch. Where two tensors interleave, a view could be either's.
        if launched and all(direct for direct, _ in launched) and _apart(spans):
            launches = [_launch(direct, values, spans) for direct, values in launched]
            self._recordings.keep(key, _Recording(launches, result, step))
        return result


def _span(tensor: torch.Tensor) -> range:
    """The addresses from its first value to its last."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _apart(spans: list[range]) -> bool:
    return all(one.stop <= other.start or other.stop <= one.start for one, other in combinations(spans, 2))


def _launch(direct: Callable[[list[Any]], None], values: Sequence[Any], spans: list[range]) -> _Launch:
    launch = _Launch(direct, list(values), [], [])
    for place, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            address = launch.values[place] = value.data_ptr()
            if moved := [(place, n, address - span.start) for n, span in enumerate(spans) if address in span]:
                launch.moved.extend(moved)
            else:
                launch.kept.append(value)
    return launch
