"""Scores for the engines' token indexers, and what it means for two choices to agree."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
K, WIDTH = (2048, 40_000) if DEVICE == "cuda" else (96, 1000)
"""On a GPU, sizes that the engines' own kernels take."""


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def scores(rows, seed=0, dtype=torch.float32):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def as_sets(ids):
    return ids.sort(1).values.tolist()


def values(rows, ids, starts=None):
    """The chosen scores, sorted, so that a tie may go either way."""
    places = ids.clamp(min=0).long() + (0 if starts is None else starts[:, None])
    return rows.gather(1, places.clamp(max=WIDTH - 1)).where(ids >= 0, torch.inf).sort(1).values.tolist()


def replayed(step, change):
    """What `step` returns when it is captured in a graph and replayed after `change`. It must not wait."""
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    change()
    graph.replay()
    return result
