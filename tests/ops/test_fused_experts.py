"""`fused_experts` against float64, and the promises that hold for every batch."""

import pytest
import torch

from minimax_plugin import SwigluParams, fused_experts, reference
from minimax_plugin.formats import fp8_block, stacked
from minimax_plugin.tuning.tiles import gemv_name

from ..expert_inputs import FP8, KINDS, M3, errors, make_call, make_tokens, make_weights, rows_of
from ..inputs import seeded

FEW, MANY = 2, 11
"""Batches for the GEMV kernels, and for the grouped ones."""
FP8_SIZES = {"hidden": 256, "width": 128}
"""The smallest at which Hopper's kernels run."""


@pytest.fixture(autouse=True)
def seed():
    seeded(0)


@pytest.fixture(params=["native", "portable", "no fp8"])
def any_gpu(request, kernel_device, monkeypatch):
    """This GPU as it is, then without Gluon and with 99 KiB of shared memory, and then also without fp8."""
    from minimax_plugin.kernels.moe.experts import launch

    gpu = launch.describe(torch.device(kernel_device))
    if request.param != "native":
        gpu = gpu._replace(takes_gluon=False, shared_bytes=99 * 1024, has_fp8=request.param == "portable")
    monkeypatch.setattr(launch, "describe", lambda _: gpu)
    return kernel_device


def test_the_reference_follows_the_formula():
    call = make_call("cpu", 3, dtype=torch.float64)
    for swiglu in (None, SwigluParams(1.5, 0.5, 2)):
        got = reference.fused_experts(**call, swiglu=swiglu, scale=2.0)
        for token, (weights, ids) in enumerate(zip(call["topk_weights"], call["topk_ids"], strict=True)):
            gate, up = (call["w13"][ids].float().double() @ call["hidden"][token]).chunk(2, 1)
            if swiglu:
                gate = gate.clamp(max=2)
                activations = gate * torch.sigmoid(1.5 * gate) * (up.clamp(-2, 2) + 0.5)
            else:
                activations = gate * torch.sigmoid(gate) * up
            results = (call["w2"][ids].float().double() @ activations[..., None])[..., 0]
            torch.testing.assert_close(got[token], 2 * weights.double() @ results)


@pytest.mark.parametrize(("weight_format", "layout"), [kind for kind in KINDS if kind[1] != "gate_up"])
def test_every_layout_holds_the_same_weights(weight_format, layout):
    results = []
    for each in ("gate_up", layout):
        seeded(0)
        results.append(
            reference.fused_experts(**make_call("cpu", 3, weight_format, each, hidden=128, width=128))
        )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_a_few_tokens_in_every_format(kernel_device, kind, dtype):
    sizes = FP8_SIZES if kind[0] == "fp8_block" else {"hidden": 128, "width": 64}
    call = make_call(kernel_device, 8 if kernel_device == "cuda" else 1, *kind, dtype=dtype, **sizes)
    call |= {"swiglu": SwigluParams(1.702, 1, 2) if dtype == torch.bfloat16 else None, "scale": 2.5}
    assert errors(fused_experts(**call), call).max() < 0.005


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] != "fp8_block"], ids="-".join)
def test_more_tokens_keep_16_bit_activations(kernel_device, kind):
    dtype = torch.float16 if kind[1] == "up_gate" else torch.bfloat16
    tokens, slots = (9, 1) if kind[1] == "humming" else (150, 2)
    call = make_call(kernel_device, tokens, *kind, slots=slots, width=64, dtype=dtype) | {"swiglu": M3}
    assert errors(fused_experts(**call), call).max() < 0.008


def as_the_engines_compute(call):
    """Both GEMMs' inputs in e4m3, with a scale for each 128, and every intermediate result in bf16."""

    def quantized(x):
        groups = x.float().unflatten(1, (-1, 128))
        scales = groups.abs().amax(2, keepdim=True) / 448
        return ((groups / scales).clamp(-448, 448).to(FP8).float() * scales).flatten(1)

    out = torch.zeros_like(call["hidden"], dtype=torch.float32)
    for expert in range(len(call["w13"])):
        w13, w2 = (
            stacked.dequantize("fp8_block", "gate_up", call[name][expert], call[f"{name}_scale"][expert])
            for name in ("w13", "w2")
        )
        gate, up = (quantized(call["hidden"]) @ w13.T).bfloat16().chunk(2, 1)
        weight = (call["topk_weights"] * (call["topk_ids"] == expert)).sum(1, keepdim=True)
        out += (quantized(torch.nn.functional.silu(gate) * up) @ w2.T * weight).bfloat16()
    return out.bfloat16()


def test_more_tokens_in_fp8_err_no_more_than_the_engines(any_gpu):
    call = make_call(any_gpu, 300, "fp8_block", **FP8_SIZES)
    ours, theirs = errors(fused_experts(**call), call), errors(as_the_engines_compute(call), call)
    assert ours.mean() < 1.02 * theirs.mean()
    assert ours.max() < 1.2 * theirs.max()


@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize("weight_format", ["plain", "nvfp4"])
def test_an_unlisted_shape_runs_on_any_gpu(any_gpu, weight_format, tokens):
    call = make_call(any_gpu, tokens, weight_format, hidden=96, width=32, slots=3, experts=5)
    assert errors(fused_experts(**call), call).max() < 0.008


@pytest.mark.parametrize("tokens", [1, MANY])
def test_wide_experts_and_sixteen_slots(kernel_device, tokens):
    """So several programs share a token's slots, and the down kernel loops. Most slots are other ranks'."""
    call = make_weights(kernel_device, width=800, hidden=32, experts=2)
    call |= make_tokens(kernel_device, tokens, slots=16, experts=16, hidden=32)
    call["expert_map"] = torch.tensor([0, 1, 1, *[-1] * 13], device=kernel_device)
    call["topk_ids"] = call["topk_ids"].long()
    assert errors(fused_experts(**call), call).max() < 0.008


def test_a_sort_of_several_chunks(kernel_device):
    call = make_call(kernel_device, 700, slots=3, experts=5, hidden=32)
    call["topk_ids"][::3, 1] = -1
    call["topk_ids"][:200] = 4  # An expert may come twice in a token.
    assert errors(fused_experts(**call), call).max() < 0.01


@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_minus_one_does_not_index_the_expert_map(device, tokens):
    call = make_call(device, tokens, experts=2)
    ids, expert_map = torch.tensor([[-1, 3]], device=device), torch.tensor([-1, -1, 0, 1], device=device)
    call["topk_weights"][:, 0] = torch.nan  # A skipped slot's weight is not used.
    mapped = fused_experts(**call | {"topk_ids": ids.repeat(tokens, 1)}, expert_map=expert_map)
    alone = call | {"topk_ids": ids.new_ones(tokens, 1), "topk_weights": call["topk_weights"][:, 1:]}
    assert errors(mapped, alone).max() < 0.008


def test_no_tokens(device):
    assert fused_experts(**make_call(device, 0)).shape == (0, 64)


@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize("weight_format", ["plain", "fp8_block"])
def test_a_token_with_no_expert_gets_zeros(device, weight_format, tokens):
    call = make_call(device, tokens, weight_format, **FP8_SIZES)
    call["hidden"][0] = torch.nan
    out = torch.full_like(call["hidden"], torch.nan)
    scratch = torch.full((2**16,), torch.nan, device=device)
    none_here = torch.full((3,), -1, device=device)
    assert fused_experts(**call, expert_map=none_here, out=out, scratch=scratch) is out
    assert torch.equal(out, torch.zeros_like(out))


@pytest.mark.parametrize(("real", "tokens"), [(1, 2), (8, 64)])
def test_padding_does_not_move_a_real_row(device, real, tokens):
    call, results = make_call(device, tokens, "fp8_block", **FP8_SIZES), []
    for padding in (0.0, torch.nan, torch.inf):
        call["hidden"][real:] = padding
        results.append(fused_experts(**call))
    assert torch.equal(results[0][:real], results[1][:real])
    assert torch.equal(results[0][:real], results[2][:real])
    assert results[1][real:].isnan().all()


@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_a_group_of_zeros_gives_no_nan(device, tokens):
    call = make_call(device, tokens, "fp8_block", **FP8_SIZES)
    call["hidden"][0], call["hidden"][1, :128] = 0, 0
    result = fused_experts(**call)
    assert not result[0].any()
    assert errors(result, call).max() < 0.1


def first_column(device, values, tokens):
    hidden = torch.zeros(tokens, 256, dtype=torch.bfloat16, device=device)
    hidden[:, : len(values)] = torch.tensor(values)
    return hidden


def only_expert_zero(device, tokens):
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=device)
    return {"topk_weights": torch.ones(tokens, 1, device=device), "topk_ids": ids}


@pytest.mark.parametrize("tokens", [1, MANY])
def test_the_slots_are_summed_in_fp32(device, tokens):
    """Three experts give 256, 1 and -256. In bf16, 256 + 1 is 256."""
    w13, w2 = torch.zeros(3, 64, 256), torch.zeros(3, 256, 32)
    w13[:, 0, 0], w13[:, 32, 0] = 32, 1 / 32  # silu(32) is 32.
    w2[:, :, 0] = torch.tensor([[256], [1], [-256]])
    weights = [each.to(device, torch.bfloat16) for each in (w13, w2)]
    ids = torch.arange(3, device=device).repeat(tokens, 1)
    result = fused_experts(first_column(device, [1], tokens), *weights, torch.ones_like(ids).float(), ids)
    assert (result == 1).all()


@pytest.mark.parametrize("tokens", [1, MANY])
def test_an_experts_result_may_exceed_fp16_before_its_weight(device, tokens):
    w13, w2 = torch.zeros(1, 64, 256), torch.zeros(1, 256, 32)
    w13[:, 0, 0], w13[:, 32, 0], w2[:, :, 0] = 32, 8, 512
    call = only_expert_zero(device, tokens) | {"w13": w13.to(device).half(), "w2": w2.to(device).half()}
    call["topk_weights"] /= 8
    assert (fused_experts(first_column(device, [1], tokens).half(), **call) == 2**17 / 8).all()


@pytest.mark.parametrize("tokens", [1, MANY])
def test_nvfp4_has_a_global_scale_for_gate_and_one_for_up(device, tokens):
    """Raw sums of 1 and global scales of 2 and 4. With the gate's scale for both, it would be 5.807."""
    code_of_one, sizes = 0x02, {"w13": (64, 256), "w2": (256, 32)}
    call = {"w13_global_scale": torch.tensor([[2.0, 4.0]]), "w2_global_scale": torch.ones(1)}
    for name, (rows, columns) in sizes.items():
        call[name] = torch.zeros(1, rows, columns // 2, dtype=torch.uint8)
        call[name][..., 0] = code_of_one
        call[f"{name}_scale"] = torch.ones(1, rows, columns // 16).to(FP8)
    call = {name: each.to(device) for name, each in call.items()} | only_expert_zero(device, tokens)
    result = fused_experts(first_column(device, [1], tokens), **call, weight_format="nvfp4", swiglu=M3)
    assert result.float().unique().tolist() == [pytest.approx(9.678, rel=2**-8)]


@pytest.mark.parametrize("tokens", [1, MANY])
def test_a_row_that_spans_two_block_scales(any_gpu, tokens):
    """Up is 256 ones under the scales 1 and 4, which is 640. The gate gives 32, and `w2` divides by that."""
    w13, w2 = torch.ones(1, 256, 256), torch.zeros(1, 256, 128)
    w2[..., 0] = 1
    scales = {
        "w13_scale": torch.tensor([[[1 / 8, 1 / 8], [1, 4]]]),
        "w2_scale": torch.full((1, 2, 1), 1 / 32),
    }
    call = {
        name: each.to(any_gpu) for name, each in (scales | {"w13": w13.to(FP8), "w2": w2.to(FP8)}).items()
    }
    hidden = first_column(any_gpu, [1] * 256, tokens)
    result = fused_experts(hidden, **call, **only_expert_zero(any_gpu, tokens), weight_format="fp8_block")
    assert (result == 640).all()


@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize("block", [(64, 64), (1, 32), (128, 128)])
def test_blocks_that_do_not_divide_a_ranks_width(device, block, tokens):
    """M2 at TP8 is 192 wide. The engines refine its blocks to 64 by 64."""
    call, plain = make_tokens(device, tokens, experts=2, hidden=128), {}
    for name, (rows, columns) in {"w13": (384, 128), "w2": (128, 192)}.items():
        call[name] = torch.randn(2, rows, columns, device=device).to(FP8)
        scales = torch.rand(2, -(-columns // block[1]), -(-rows // block[0]), device=device).mT / 8
        call[f"{name}_scale"] = scales  # Column-major, as some backends keep them.
        spread = scales.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
        plain[name] = call[name].float() * spread[:, :rows, :columns]
    result = fused_experts(**call, weight_format="fp8_block")
    assert (
        errors(result, {name: each for name, each in call.items() if "scale" not in name} | plain).max()
        < 0.01
    )
    assert fp8_block.block_size(192, call["w2_scale"].shape[2]) == block[1]


def test_every_code_is_decoded(any_gpu):
    """Each row of `w2` holds one e4m3 code, subnormals and both NaNs included."""
    w13, w2 = torch.zeros(1, 64, 256), torch.zeros(1, 256, 32, dtype=torch.uint8)
    w13[0, :32, 0], w13[0, 32:, 0] = 32, 1 / 32
    w2[0, torch.arange(256), torch.arange(256) % 32] = torch.arange(256, dtype=torch.uint8)
    ones = torch.ones(1, 1, 1, device=any_gpu)
    call = {"w13": w13.to(any_gpu, FP8), "w2": w2.view(FP8).to(any_gpu), "w13_scale": ones, "w2_scale": ones}
    call |= only_expert_zero(any_gpu, 1)
    result = fused_experts(first_column(any_gpu, [1], 1), **call, weight_format="fp8_block")
    expected = torch.arange(256, dtype=torch.uint8).view(FP8).bfloat16()
    torch.testing.assert_close(result[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_hummings_nvfp4_takes_activations_beyond_fp16s_range(kernel_device, size):
    call = make_call(kernel_device, 1, "nvfp4", "humming", slots=1, width=64)
    call["hidden"] *= size
    call["hidden"][0, ::7] *= 1000
    call["w13_global_scale"] /= size
    assert errors(fused_experts(**call), call).max() < 0.005


def test_hummings_nvfp4_does_not_overflow_on_the_largest_values(kernel_device):
    """Every weight is 6 times 448, and every activation is just under a power of two."""
    call = make_call(
        kernel_device, 1, "nvfp4", "humming", experts=2, width=768 if kernel_device == "cuda" else 64
    )
    for name in ("w13", "w2"):
        call[name].fill_(0x77777777)
        call[f"{name}_scale"].view(torch.uint8).fill_(0x7E)
    call["hidden"].fill_(255 / 128)
    assert errors(fused_experts(**call), call).max() < 0.005


@pytest.mark.parametrize("width", [256, 1024])
def test_hummings_down_kernel_with_whole_tiles_in_a_slot(kernel_device, width, monkeypatch):
    from minimax_plugin.kernels.common.device import describe

    tiles = describe(torch.empty(0, device=kernel_device).device).tiles
    monkeypatch.setitem(tiles, gemv_name("up", "mxfp8", True, width), (64, 8, 1))
    monkeypatch.setitem(tiles, gemv_name("down", "mxfp8", True, width), (8, 2, 2))
    call = make_call(kernel_device, 1, "mxfp8", "humming", width=width, slots=3)
    call["topk_ids"][0, 1] = -1
    assert errors(fused_experts(**call), call).max() < 0.005


def test_hummings_padded_tensors_are_read_through_views(kernel_device):
    call = make_call(kernel_device, 1, "nvfp4", "humming", width=64)
    expected = fused_experts(**call)
    for name in ("w13", "w2", "w13_scale", "w2_scale"):
        experts, tiles, each = call[name].shape
        padded = call[name].new_empty(experts, tiles + 4, each + 256)
        call[name] = padded[:, :tiles, :each].copy_(call[name])
    call["w13_global_scale"] = call["w13_global_scale"].repeat_interleave(64, 1)[:, ::64]
    assert torch.equal(fused_experts(**call), expected)


@pytest.mark.parametrize(("tokens", "scratch"), [(3, 512), (40, 40_000)])
def test_less_scratch_gives_the_same_bits(kernel_device, tokens, scratch):
    call = make_call(kernel_device, tokens, "fp8_block", **FP8_SIZES)
    given = torch.empty(scratch + 16, dtype=torch.uint8, device=kernel_device).fill_(7)
    assert torch.equal(fused_experts(**call, scratch=given[:scratch]), fused_experts(**call))
    assert (given[scratch:] == 7).all()


@pytest.mark.parametrize(("tokens", "rows"), [(3, slice(2, 3)), (150, slice(100, 109))])
def test_a_token_gets_the_same_bits_in_another_batch_for_the_same_kernels(kernel_device, tokens, rows):
    call = make_call(kernel_device, tokens, "fp8_block", **FP8_SIZES)
    assert torch.equal(fused_experts(**call)[rows], fused_experts(**rows_of(call, rows)))


def test_strided_inputs_and_changed_weights(device):
    call = make_call(device, FEW)
    fused_experts(**call)
    call["w2"].neg_()
    call["hidden"] = torch.cat([call["hidden"].new_zeros(1), call["hidden"].flatten()])[1:].view(FEW, -1)
    call["topk_ids"], call["topk_weights"] = call["topk_ids"].T.contiguous().T, call["topk_weights"].half()
    assert errors(fused_experts(**call), call).max() < 0.005


@pytest.mark.parametrize("buffers", [False, True])
def test_torch_compile(device, buffers):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda call: fused_experts(**call) + 0, fullgraph=True, backend=backend)
    weights = make_weights(device, "mxfp8") | {"swiglu": M3, "scale": 2.0}
    for tokens in (FEW, MANY):
        call = weights | make_tokens(device, tokens)
        given = {"out": torch.empty_like(call["hidden"]), "scratch": torch.empty(2**14, device=device)}
        assert torch.equal(compiled(call | given if buffers else call), fused_experts(**call))
