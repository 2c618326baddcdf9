"""How long a server's GPU is busy, from the engine's own profiler."""

import gzip
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ...smoke.recipe import Recipe
from ...smoke.server import Server

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
WRITE_SECONDS = 60
ADMIN_KEY_FLAG = "admin-api-key"
"""SGLang profiles only for the holder of this key."""


def gpu_microseconds(server: Server, recipe: Recipe, folder: Path, work: Callable[[], object]) -> float:
    """vLLM was told `folder` as it started."""
    settings = {"output_dir": str(folder), "activities": ["GPU"], "with_stack": False}
    key = recipe.flags.get(ADMIN_KEY_FLAG)
    server.request("/start_profile", settings if recipe.engine == "sglang" else {}, key=key)
    work()
    server.request("/stop_profile", {}, key=key)
    deadline = time.monotonic() + WRITE_SECONDS
    while time.monotonic() < deadline:
        for file in folder.glob("*.trace.json.gz"):
            try:
                events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
            except (EOFError, ValueError, OSError):  # Still being written.
                continue
            file.unlink()
            if spans := [(e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") in GPU_WORK]:
                return covered(spans)
        server.require_alive(within=0.1)
    raise server.failure("the profiler wrote no trace of the GPU")


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union. Kernels overlap, on two streams or by dependent launch."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
