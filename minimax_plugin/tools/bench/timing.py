"""Time calls as a server runs them: back to back in a CUDA graph."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache

import torch

MAX_CALLS = 40
REPLAYS = 7
GRAPH_MICROSECONDS = 4000
"""Slow calls get fewer repeats, to keep a replay about this long."""


def microseconds(calls: Sequence[Callable[[], object]], count: int | None = None) -> float:
    """The median time of one call. The graph cycles through `calls`, so their inputs need not be in L2.

    It holds `count` calls, or by default as many as fit in `GRAPH_MICROSECONDS`.
    """
    for call in calls:  # Compiles and autotunes.
        call()
    count = count or max(2, min(MAX_CALLS, int(GRAPH_MICROSECONDS / _replay(_capture(calls, 1)))))
    graph = _capture(calls, count)
    _replay(graph)
    return statistics.median(_replay(graph) for _ in range(REPLAYS)) / count


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(calls: Sequence[Callable[[], object]], count: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        graph.capture_begin()
        try:
            for i in range(count):
                calls[i % len(calls)]()
        finally:
            graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000
