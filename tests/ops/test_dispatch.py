"""Every operation works under `torch.compile` and in a CUDA graph, and no size compiles a new kernel."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minimax_plugin import (
    Layout,
    SwigluParams,
    fused_experts,
    gate_route,
    route,
    select_blocks,
    swiglu_oai,
    topk,
)

from ..attention_inputs import make_attention
from ..expert_inputs import make_call
from ..inputs import make_batch, seeded

PARAMS = SwigluParams(1.702, 1, 7)


def everything(scores, ends, out, scratch, *batch):
    blocks = select_blocks(*batch, layout=Layout.HEAD_MAJOR, top_k=4, out=out, scratch=scratch)
    return (
        topk(scores, 5, ends=ends),
        *route(scores, 4, bias=scores[0], scale=2.0),
        swiglu_oai(scores, PARAMS),
        blocks.view(Layout.TOKEN_MAJOR) + 0,
    )


def arguments(requests, device, given_buffers=True):
    batch = make_batch(requests, device, heads=2, room=64)
    tokens = len(batch.query)
    out = torch.zeros(2, tokens + 3, 4, dtype=torch.int32, device=device) if given_buffers else None
    scratch = torch.zeros(2**16, dtype=torch.uint8, device=device) if given_buffers else None
    ends = torch.randint(128, (tokens,), device=device)
    return [torch.randn(tokens, 128, device=device), ends, out, scratch, *batch]


def all_equal(got, expected):
    return all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize("given_buffers", [False, True])
def test_torch_compile(device, given_buffers):
    seeded(0)
    torch.compiler.reset()
    compiled = torch.compile(
        everything, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for requests in ([(3, 900)], [(1, 700), (4, 1100)], [(2, 600), (2, 800), (3, 10)]):
        inputs = arguments(requests, device, given_buffers)
        assert all_equal(compiled(*inputs), everything(*inputs))


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths_and_the_same_bits():
    seeded(0)
    inputs = arguments([(100, 8000), (1, 8000), (1, 8000)], "cuda")
    everything(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(*inputs)
    for lengths, starts in (([8000, 0, 700], [0, 100, 101, 102]), ([90, 7000, 3333], [0, 1, 50, 60])):
        inputs[0].normal_()
        inputs[-2].copy_(torch.tensor(lengths))
        inputs[-1].copy_(torch.tensor(starts))
        expected = everything(*inputs)
        for _ in range(1000):
            graph.replay()
            assert all_equal(results, expected)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    inputs = arguments([(100, 8000), (1, 8000)], "cuda")
    expected = everything(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = everything(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all_equal(got, expected)


@pytest.mark.gpu
def test_new_sizes_compile_nothing(monkeypatch):
    import triton

    rng = seeded(0)
    for new in (1, 500):
        everything(*arguments([(new, 5000)], "cuda"))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"])
    )
    for count in (1, 2, 15, 16, 17, 33, 64):
        everything(
            *arguments([(rng.choice([1, 16, 77]), rng.randint(0, 9000)) for _ in range(count)], "cuda")
        )
    assert compiled == []


def test_each_custom_op_passes_opcheck(device):
    seeded(0)
    inputs, calls = arguments([(3, 900)], device), {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "minimax_plugin":
                calls[op] = args
            return op(*args, **kwargs or {})

    with Recorder(), mock.patch("torch.compiler.is_compiling", return_value=True):
        everything(*inputs)
        make_attention([(3, 300)], device).result()
        gate_route(inputs[0].bfloat16(), inputs[0], 2, logits=inputs[0].new_empty(3, 3))
        fused_experts(**make_call(device, 2), swiglu=PARAMS)
    assert len(calls) == 7
    for op, args in calls.items():
        # Garbage would not compare equal to itself.
        args = [arg.nan_to_num() if torch.is_tensor(arg) else arg for arg in args]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
