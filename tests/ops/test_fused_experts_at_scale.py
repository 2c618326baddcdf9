"""What only a GPU can show: the models' real shapes, offsets past 32 bits, and CUDA graphs."""

import pytest
import torch

from minimax_plugin import fused_experts

from ..expert_inputs import M3, errors, make_call, make_tokens, make_weights, rows_of
from ..inputs import seeded

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seed_and_free_memory():
    seeded(0)
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("kind", "hidden", "width", "slots"),
    [
        (("fp8_block", "gate_up"), 3072, 384, 8),
        (("fp8_block", "up_gate"), 3072, 1536, 8),
        (("plain", "interleaved_32"), 6144, 384, 4),
        (("plain", "gate_up"), 6144, 384, 5),
        (("mxfp8", "humming"), 6144, 384, 4),
        (("nvfp4", "humming"), 6144, 768, 4),
    ],
    ids=str,
)
def test_the_models_shapes(kind, hidden, width, slots):
    weights = make_weights("cuda", *kind, experts=8, hidden=hidden, width=width)
    weights["swiglu"] = M3 if hidden == 6144 else None
    for tokens in (1, 8, 700):
        call = weights | make_tokens("cuda", tokens, slots=slots, experts=8, hidden=hidden)
        result = fused_experts(**call)
        assert errors(result, call).max() < (0.1 if tokens > 8 and kind[0] == "fp8_block" else 0.005)
        assert all(torch.equal(fused_experts(**call), result) for _ in range(20))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    ("kind", "hidden", "width", "expert"),
    [
        (("plain", "gate_up"), 6144, 3072, 57),
        (("plain", "gate_up"), 6144, 3072, 114),  # Past 2**31 words, too.
        (("fp8_block", "gate_up"), 3072, 1536, 228),
        (("mxfp8", "humming"), 6144, 3072, 57),
    ],
    ids=str,
)
def test_an_unsharded_expert_past_32_bit_offsets(kind, hidden, width, expert, tokens):
    call = make_call("cuda", tokens, *kind, experts=1, slots=1, hidden=hidden, width=width)
    alone = fused_experts(**call)
    for name in {"w13", "w2", "w13_scale", "w2_scale"} & call.keys():
        stack = call[name].new_empty(expert + 1, *call[name].shape[1:])
        stack[expert], call[name] = call[name][0], stack
    call["topk_ids"] += expert
    assert torch.equal(fused_experts(**call), alone)


@pytest.mark.parametrize("scratch", [None, 2**33])
@pytest.mark.parametrize("weight_format", ["plain", "fp8_block"])
def test_rows_past_32_bit_offsets(weight_format, scratch):
    call = make_call("cuda", 87_400, weight_format, experts=4, slots=4, hidden=6144, width=128)
    last = slice(-9, None)
    assert torch.equal(fused_experts(**call, scratch=scratch)[last], fused_experts(**rows_of(call, last)))


@pytest.mark.parametrize("captured", [8, 300])
def test_a_graph_survives_a_larger_eager_call(captured):
    call = make_call("cuda", 8192, "fp8_block", hidden=512, width=256)
    small, graph = rows_of(call, slice(captured)), torch.cuda.CUDAGraph()
    fused_experts(**small)
    with torch.cuda.graph(graph):
        result = fused_experts(**small)
    for _ in range(20):
        call["hidden"].normal_()
        call["topk_ids"].random_(-1, 3)
        fused_experts(**call)
        graph.replay()
        assert torch.equal(result, fused_experts(**small))


def test_new_sizes_compile_nothing_and_nothing_waits(monkeypatch):
    import triton

    call, compiled = make_call("cuda", 5000, "fp8_block", hidden=512, width=256), []
    for tokens in (2, 100):
        fused_experts(**rows_of(call, slice(tokens)))
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in (1, 3, 8, 9, 16, 17, 512, 513, 4999):
            fused_experts(**rows_of(call, slice(1, tokens + 1)))
        fused_experts(**call, scratch=2**20)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
