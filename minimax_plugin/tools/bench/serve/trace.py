"""Where a server's GPU time goes, from the engine's own profiler."""

import gzip
import json
import re
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ...smoke.recipe import Recipe
from ...smoke.server import Server

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
KINDS = {
    "router": r"^_route|^_gate|topkGating|topk_?sigmoid|fused_gate|_router_|routergemm|::rout(e|ing)_|bf16x3",
    "indexer": r"^_block_s|index.*(score|topk)|topk.*(index|idx)|with_block_score|decode_score|decode_topk",
    "attention": r"^_attend|sparse|attn|attention|flash(?!infer)|^_fwd",
    "experts": r"^_experts_|fused_moe_kernel|^(void )?humming$|moe_align|count_and_sort|moe_sum|act_and_mul",
    "rest": r"",
}
"""A kernel counts under the first pattern that its name matches."""
WRITE_SECONDS = 60
ADMIN_KEY_FLAG = "admin-api-key"
"""SGLang profiles only for the holder of this key."""


def gpu_time(server: Server, recipe: Recipe, folder: Path, work: Callable[[], object]) -> dict[str, float]:
    """Milliseconds for each kind of kernel. vLLM got `folder` as a flag when it started."""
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
            if kernels := [event for event in events if event.get("cat") in GPU_WORK]:
                return by_kind(kernels)
        server.require_alive(within=0.1)
    raise server.failure("the profiler wrote no trace of the GPU")


def by_kind(kernels: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Kernels overlap, on two streams or by PDL. Shared time counts for the kernel that began first."""
    times, reached = dict.fromkeys(KINDS, 0.0), -float("inf")
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"]):
        end = max(reached, kernel["ts"] + kernel["dur"])
        times[_kind(kernel["name"])] += (end - max(kernel["ts"], reached)) / 1000
        reached = end
    return times


@cache
def _kind(name: str) -> str:
    if name.startswith("triton_"):  # Inductor's fused kernels, whose names also mention neighbouring ops.
        return "rest"
    bare = name.removeprefix("void cutlass::device_kernel<").partition("<")[0]
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, bare, re.IGNORECASE))
