"""The interpreter misses most of what a compiler rejects, so the kernels are also built for real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .offline import SHARED_KIB


def compiled(script, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment.pop("TRITON_STORE_BINARY_ONLY", None)
    command = [sys.executable, "-m", f"tests.kernels.{script}", *arguments]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("capability", "shared_kib"), SHARED_KIB.items())
def test_kernels_compile_once_and_fit(capability, shared_kib):
    report = compiled("offline", str(capability))
    assert report["late"] == 0, "a new batch size or length compiled a kernel"
    # Gluon is imported only where it runs.
    assert bool(report["gluon"]) == (capability >= 90)
    assert any(name.endswith("sm90") for name in report["gluon"]) == (capability == 90)
    names = {kernel["name"] for kernel in report["kernels"]}
    assert {
        "_topk",
        "_topk_build",
        "_topk_large_k",
        "_route",
        "_swiglu_oai",
        "_block_scores",
        "_block_select",
        "_attend_q_major",
        "_attend_kv_major",
        "_attend_merge",
        "_experts_gemv_up",
        "_experts_gemv_down",
        "_experts_grouped_up",
        "_experts_grouped_down",
    } <= names
    for_hopper = {"_block_scores_sm90", "_attend_plan_tiles", "_attend_q_major_sm90", "_gate_gemm_sm90"}
    for_hopper |= {"_attend_split_kv_sm90", "_attend_merge_splits"}
    for_hopper |= {"_experts_grouped_up_sm90", "_experts_grouped_down_sm90"}
    assert names & {*for_hopper, "_gate_gemm"} == (for_hopper if capability == 90 else {"_gate_gemm"})
    assert max(kernel["shared"] for kernel in report["kernels"]) <= shared_kib * 1024
    # A stray layout in the descent shows as conversions through shared memory.
    assert min(kernel["shared"] for kernel in report["kernels"] if kernel["name"] == "_topk_large_k") <= 1024
    # Prefill and decode agree to the bit only while they use the same matrix instruction.
    scorers = [kernel for kernel in report["kernels"] if kernel["name"].startswith("_block_scores")]
    assert {kernel["wgmma"] for kernel in scorers} == {capability == 90}
    # If Triton loses track of the pages' alignment, it silently loads them one element at a time.
    assert all(kernel["cp.async"] for kernel in report["kernels"] if kernel["name"] == "_attend_q_major")
    # Little shared memory costs decode a stage of its pipeline, and nothing else.
    assert any(kernel["prefetch"] for kernel in scorers) == (capability >= 90)


def test_the_tiles_that_need_much_shared_memory_fit_the_smallest():
    """`python -m tests.kernels.tiles CAPABILITY` compiles all tiles, which takes too long for every run."""
    shared = compiled("tiles", "120", "attention", "indexer 16_bit")
    assert {"_attend_q_major", "_attend_kv_major", "_block_scores"} <= {name for name, _ in shared}
    assert max(size for _, size in shared) <= SHARED_KIB[120] * 1024
