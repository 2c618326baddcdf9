"""Compile what the operations would launch for a GPU that is not here. Run it without TRITON_INTERPRET."""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from minimax_plugin import SwigluParams, fused_experts, gate_route, route, swiglu_oai, topk
from minimax_plugin.common.limits import SCORING_FUNCS
from minimax_plugin.ops import selftest
from minimax_plugin.ops.topk import warm_topk

from ..attention_inputs import make_attention
from ..expert_inputs import M3, make_call
from ..inputs import FP8, make_batch

OPERATIONS = (
    "topk",
    "route",
    "gate_route",
    "select_blocks",
    "sparse_attention",
    "swiglu_oai",
    "fused_experts",
)
SHARED_KIB = {86: 99, 90: 227, 100: 227, 120: 99}


@contextlib.contextmanager
def compiling_for(capability):
    """Yields the distinct kernels that calls on CPU tensors compile, by hash. Nothing is launched."""
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    card = SimpleNamespace(
        name="Offline",
        multi_processor_count=132,
        major=capability // 10,
        minor=capability % 10,
        shared_memory_per_block_optin=(SHARED_KIB | {80: 163})[capability] * 1024,
    )
    driver = mock.Mock(
        get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32)
    )
    triton.runtime.driver.set_active(driver)
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(triton.JITFunction, "run", compile_only))
        patches.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=card))
        for op in OPERATIONS:
            patches.enter_context(mock.patch(f"minimax_plugin.ops.{op}.runs_kernels", return_value=True))
        yield kernels


def serve(tokens, length):
    """What a server calls for one batch."""
    route(torch.zeros(tokens, 256), 8, bias=torch.zeros(256), padding=torch.zeros(tokens + 1).bool()[1:])
    batch = make_batch([(1, 1), (tokens, length)], "cpu", heads=4)
    batch.ids(max_query_len=tokens, max_seq_len=length)
    one = batch.but(
        block_table=batch.block_table[1:], seq_lens=batch.seq_lens[1:], query_start=batch.query_start[1:]
    )
    one.ids()
    attend(tokens, length)
    fused_experts(**make_call("cpu", tokens, "fp8_block", hidden=512, width=256))


def attend(tokens, length, **dtypes):
    batch = make_attention([(tokens, length)], "cpu", **dtypes)
    batch.result(max_query_len=tokens)


def other_variants(capability):
    bounds = torch.zeros(2, dtype=torch.int64)
    topk(torch.zeros(2, 4096), 16)
    topk(torch.zeros(999, 4096), 16)
    topk(torch.zeros(999, 64), 16)
    topk(torch.zeros(2, 99_999).half(), 16, starts=bounds)
    topk(torch.zeros(99, 2).bfloat16().T, 64, starts=bounds, ends=bounds)
    for scoring_func in SCORING_FUNCS:
        logits = torch.zeros(2, 100).half()
        route(logits, 1, scoring_func=scoring_func, real_rows=bounds, shared_experts=1, ids_dtype=torch.int64)
    swiglu_oai(torch.zeros(2, 64).bfloat16(), SwigluParams(1.702, 1, 7), interleaved=True)
    make_batch([(1, 3000)], "cpu", heads=3, dim=40, dtype=torch.float16).ids(top_k=20, local_blocks=0)
    for dtype in (FP8, torch.bfloat16) if capability >= 89 else ():
        for tokens in (1, 200):
            make_batch([(tokens, 3000)], "cpu", dtype=dtype, key_dtype=FP8).ids()
    for tokens in (1, 600):
        gate_route(torch.zeros(tokens, 256).bfloat16(), torch.zeros(32, 256), 2)
    for tokens, *kind in ((1, "mxfp8", "humming"), (1, "nvfp4", "humming"), (9, "nvfp4"), (9, "plain")):
        fused_experts(**make_call("cpu", tokens, *kind, hidden=512, width=256), swiglu=M3)
    fused_experts(**make_call("cpu", 9, "mxfp8"))  # One step of K, which Triton compiles without a loop.
    for tokens in (1, 800):
        attend(tokens, 9000, cache=FP8 if capability >= 89 else None)


def main(capability):
    with compiling_for(capability) as kernels:
        serve(2, 3000)
        serve(100, 3000)
        one = make_attention([(1, 1)], "cpu")
        pages = (one.key_pages, one.value_pages)
        with mock.patch.object(selftest.SelfTest, "on_gpu", True):
            selftest.SparseAttention.like(*pages, 16, 16, torch.bfloat16).warm(*pages)
        warm_topk(torch.float32, 2048, "cpu")
        warm = len(kernels)
        for tokens, length in ((1, 1), (16, 2048), (17, 2049), (64, 4096), (333, 9999)):
            serve(tokens, length)
            scores, ends = torch.zeros(tokens, 3 * length), torch.zeros(tokens + 1, dtype=torch.int32)[1:]
            topk(scores, 2048, ends=ends)
            topk(scores[:, length // 2 :], 2000, starts=ends, out=torch.zeros(2000, tokens).int().T)
        late = len(kernels) - warm
        other_variants(capability)
    built = [
        {
            "name": k.name,
            "shared": k.metadata.shared,
            **{word: word in k.asm["ptx"] for word in ("wgmma", "prefetch", "cp.async")},
        }
        for k in kernels.values()
    ]
    ours = [module for name, module in sys.modules.items() if name.startswith("minimax_plugin.")]
    gluon = [module.__name__ for module in ours if {"gluon", "gl"} & vars(module).keys()]
    print(json.dumps({"late": late, "kernels": built, "gluon": gluon}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
