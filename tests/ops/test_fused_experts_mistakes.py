"""A caller's mistake gets an error that names it. Where only the GPU can see it, the token becomes NaN."""

import pytest
import torch

from minimax_plugin import fused_experts

from ..expert_inputs import make_call


def changed(name, change):
    return lambda call: {name: change(call[name])}


@pytest.mark.parametrize(
    ("weight_format", "mistake", "error", "message"),
    [
        ("plain", lambda _: {"weight_format": "int4"}, ValueError, "must be one of plain, fp8_block"),
        ("plain", lambda _: {"weight_format": ["plain"]}, TypeError, "weight_format must be a string"),
        ("plain", lambda _: {"weight_layout": "humming"}, ValueError, "weight_layout must be one of"),
        ("plain", lambda _: {"weight_format": "mxfp8"}, ValueError, "needs w13_scale"),
        ("plain", lambda _: {"swiglu": (1.702, 1, 7)}, TypeError, "swiglu must be the SwigluParams"),
        ("plain", lambda _: {"scale": float("nan")}, ValueError, "scale must be finite"),
        ("plain", lambda call: {"out": call["hidden"]}, ValueError, "out must not overlap hidden"),
        ("plain", lambda call: {"out": call["hidden"].T.contiguous().T}, ValueError, "must be contiguous"),
        ("plain", lambda call: {"scratch": call["w2"]}, ValueError, "scratch must not overlap w2"),
        ("plain", lambda _: {"expert_map": torch.zeros(0).int()}, ValueError, "length of expert_map"),
        ("plain", changed("hidden", torch.Tensor.float), TypeError, "hidden must be torch.bfloat16 or"),
        ("plain", changed("hidden", torch.Tensor.half), TypeError, "w2 must be torch.float16"),
        ("plain", changed("hidden", lambda x: x[:, :48]), ValueError, "must be a multiple of 32, got 48"),
        ("plain", changed("topk_ids", lambda x: x[:1]), ValueError, "topk_ids must have shape"),
        ("plain", changed("topk_ids", lambda x: x.repeat(1, 9)), ValueError, "between 1 and 16, got 18"),
        ("plain", changed("topk_weights", lambda x: x[:, :1]), ValueError, "topk_weights must have shape"),
        ("plain", changed("w13", lambda x: x[:2]), ValueError, r"w13 must have shape \[experts=3"),
        ("plain", changed("w13", lambda x: x.mT), ValueError, "w13 must have contiguous rows"),
        ("mxfp8", lambda _: {"weight_format": "plain"}, ValueError, "takes no w13_scale"),
        ("mxfp8", lambda _: {"weight_format": "fp8_block"}, TypeError, "w2_scale must be torch.float32"),
        ("mxfp8", lambda _: {"weight_layout": "humming"}, TypeError, "w2 must be torch.int32"),
        ("mxfp8", changed("w13_scale", lambda x: x.mT), ValueError, "w13_scale must have shape"),
        ("fp8_block", changed("w13_scale", lambda x: x.repeat(1, 3, 1)), ValueError, "for each block"),
        ("fp8_block", changed("w13_scale", lambda x: x[:, :1].repeat(1, 1, 8)), ValueError, "16 columns"),
        ("nvfp4", lambda _: {"w2_global_scale": None}, ValueError, "needs w2_global_scale"),
        ("nvfp4", changed("w13_global_scale", lambda x: x[:, 0]), ValueError, "halves=2"),
    ],
)
def test_a_wrong_argument_is_named(reference_device, weight_format, mistake, error, message):
    call = make_call(reference_device, 2, weight_format)
    with pytest.raises(error, match=message):
        fused_experts(**call | mistake(call))


def test_blocks_that_may_tile_gate_and_up_apart(reference_device):
    with pytest.raises(ValueError, match="blocks of 128 rows must divide the experts' width, 96"):
        fused_experts(**make_call(reference_device, 2, "fp8_block", width=96))


def test_too_little_scratch(kernel_device):
    with pytest.raises(ValueError, match="scratch must have at least 256 bytes, for one token, got 100"):
        fused_experts(**make_call(kernel_device, 2), scratch=100)


@pytest.mark.parametrize("tokens", [2, 11])
@pytest.mark.parametrize(
    ("wrong", "expert_map"), [(3, None), (-2, None), (2**32, None), (4, [0, 1, 2, 0]), (3, [0, 1, 2, 3])]
)
def test_an_id_that_names_no_expert_spoils_only_its_token(device, request, tokens, wrong, expert_map):
    call = make_call(device, tokens)
    call["topk_ids"] = call["topk_ids"].long()
    call["expert_map"] = expert_map and torch.tensor(expert_map, device=device)
    before = fused_experts(**call)
    call["topk_ids"][0, 1] = wrong
    if request.node.callspec.params["device"] == "reference":
        with pytest.raises(ValueError, match=rf"must hold -1 or an expert from 0 to \d, got {wrong}"):
            fused_experts(**call)
    else:
        after = fused_experts(**call)
        assert after[0].isnan().all()
        assert torch.equal(after[1:], before[1:])
