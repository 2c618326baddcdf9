"""SGLang's real MoE layers and quant methods: each path that loses SwiGLU-OAI is repaired or refused."""

import ast
import contextlib
import importlib.util
import inspect
import logging
import pkgutil
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe import utils as moe_utils
from sglang.srt.layers.moe.fused_moe_triton import fused_marlin_moe as marlin
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe as triton_moe
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, marlin_utils, marlin_utils_fp4

from minimax_plugin import SwigluParams
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import PluginError, Target
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.sglang import compat, probing, swiglu, targets, workarounds
from minimax_plugin.engines.swiglu_guard import guard, sglang_paths

from ..simulated_experts import M3, SILU, activation
from ..stored_experts import Stored

QUANT = "sglang.srt.layers.quantization"
SCHEMES = f"{QUANT}.compressed_tensors.schemes"
RANKS = {f"{group}_rank": 0 for group in ("tp", "moe_ep", "moe_tp", "attn_tp")}


@pytest.fixture(autouse=True)
def one_rank():
    with (
        runtime_context.get_context().override_server_args(device="cpu"),
        runtime_context.get_parallel().override(**RANKS, tp_group=SimpleNamespace(world_size=1)),
    ):
        yield


def backends(runner="auto", all_to_all="none", deepep_mode="auto"):
    return runtime_context.get_flags().moe.override(
        runner_backend=moe_utils.MoeRunnerBackend(runner),
        a2a_backend=moe_utils.MoeA2ABackend(all_to_all),
        deepep_mode=moe_utils.DeepEPMode(deepep_mode),
    )


def as_version(monkeypatch, version):
    monkeypatch.setattr(type(compat.SGLANG), "version", property(lambda _: version))


def quant_config(config):
    if config is None:
        return None
    method = {"modelopt": "modelopt_fp4", "awq": "awq_marlin", "gptq": "gptq_marlin"}
    kind = QUANTIZATION_METHODS[method.get(config["quant_method"], config["quant_method"])]
    return kind.from_config({**config, "packed_modules_mapping": {}})


def layer_for(stored):
    """With the arguments that M3 gives its experts."""
    return targets.EXPERTS.get()(
        *(stored.count, stored.hidden, stored.width, 3),
        top_k=2,
        params_dtype=torch.bfloat16,
        quant_config=quant_config(stored.config),
        prefix="layers.3.mlp.experts",
        gemm1_alpha=M3.alpha,
        gemm1_beta=M3.beta,
        gemm1_clamp_limit=M3.clamp,
        gate_up_interleaved=False,
    )


def model(name="bf16", count=8, hidden=128, width=128):
    """One loaded layer, watched by the guard. Its weights are not repacked, which mostly needs a GPU."""
    root, block = torch.nn.Module(), torch.nn.Module()
    root.layers = torch.nn.ModuleDict({"3": block})
    with torch.device("cpu"):
        root.stored = Stored(name, count, hidden, width)
    block.experts, block.topk = layer_for(root.stored), TopK(top_k=2, layer_id=3)
    block.experts.quant_method.process_weights_after_loading = lambda layer: None
    root.samples = {block.experts: swiglu.watch(block.experts, M3)}
    root.stored.load(block.experts)
    block.experts.quant_method.process_weights_after_loading(block.experts)
    return root


def layer_in(root):
    return root.layers["3"].experts


def verdict(root, params=M3, repair=True):
    """Without `repair`, the guard believes that the repairs are in, as if they had no effect."""
    report = Report(compat.SGLANG, Choice(), "m3")
    if repair:
        installer = swiglu.Installer(SimpleNamespace(model=root), report)
        installer.params = M3
        installer.after_load()
    device = next(root.parameters()).device.type
    runner = SimpleNamespace(model=root, device=device, model_config=SimpleNamespace(hf_config={}))
    guard.examine(probing.describe(runner, params, root.samples), report, False, logging.getLogger("test"))
    return report.rows()[-1]


def activation_for(alpha, clamp):
    """What SGLang's kernels compute for these arguments."""
    return SILU if alpha is None else activation(alpha, 1.0, clamp)


def on_marlin(monkeypatch):
    """An int4 layer, and the arguments of each call of Marlin."""
    root, calls = model("int4"), []

    names = ("hidden_states", "w1", "w2", "w1_scale", "w2_scale", "gating_output", "topk_weights", "topk_ids")

    def kernel(*args, **kwargs):
        calls.append(call := dict(zip(names, args, strict=False)) | kwargs)
        act = activation_for(call.get("gemm1_alpha"), call.get("clamp_limit"))
        return root.stored.compute(call["hidden_states"], call["topk_weights"], call["topk_ids"], act)

    monkeypatch.setattr(marlin, "fused_marlin_moe", kernel)
    monkeypatch.setattr(marlin_utils, "marlin_make_workspace", mock.Mock())
    return root, calls


def on_triton(root, monkeypatch, act=None):
    def kernel(hidden_states, topk_output, moe_runner_config, **_):
        given = activation_for(moe_runner_config.gemm1_alpha, moe_runner_config.gemm1_clamp_limit)
        return root.stored.compute(hidden_states, *topk_output[:2], act or given)

    monkeypatch.setattr(triton_moe, "fused_experts", kernel)
    return root


def test_wna16_marlin_computes_plain_silu_until_it_is_repaired(monkeypatch):
    with backends():
        root, _ = on_marlin(monkeypatch)
        layer_in(root).workspace = None
        with pytest.raises(
            PluginError, match=r"layer 3, on marlin \(CompressedTensorsWNA16MoE\).* plain SiLU"
        ):
            verdict(root, repair=False)
        assert verdict(root).runs == "confirmed"


def test_the_repaired_marlin_keeps_its_expert_map(monkeypatch):
    with backends():
        root, marlin_calls = on_marlin(monkeypatch)
        places = layer_in(root).dispatcher.local_expert_mapping = torch.arange(8, dtype=torch.int32)
        assert verdict(root).runs == "confirmed"
    assert (marlin_calls[-1]["expert_map"] is places, marlin_calls[-1]["global_num_experts"]) == (True, 8)


@pytest.mark.parametrize("name", ["fp8", "fp8_block"])
def test_the_triton_runner_is_confirmed(name, monkeypatch):
    with backends("triton"):
        row = verdict(on_triton(model(name), monkeypatch))
    assert (row.runs, row.layers) == ("confirmed", "3")


def test_torch_compile_at_one_token_computes_plain_silu_until_it_is_repaired(kernel_device):
    with backends("triton"):
        with torch.device(kernel_device):
            root = model()
        layer = layer_in(root)
        layer.quant_method.enter_torch_compile(num_tokens=1)
        with pytest.raises(PluginError, match="its output shows plain SiLU"):
            verdict(root, repair=False)
        layer.quant_method.leave_torch_compile()
        workarounds.repair(layer, M3)
        layer.quant_method.enter_torch_compile(num_tokens=1)
        assert layer.quant_method._forward_method.__name__ != "fused_moe_forward_native"
        if kernel_device == "cuda":
            assert verdict(root).runs == "confirmed"


def test_mxfp4_marlin_leaves_the_halves_alone():
    def loaded(interleaved):
        layer = torch.nn.Module()
        layer.moe_runner_config = SimpleNamespace(gate_up_interleaved=interleaved)
        for name in ("w13_weight", "w13_weight_scale"):
            setattr(layer, name, torch.nn.Parameter(torch.arange(4.0).view(1, 4, 1), requires_grad=False))
        marlin_utils_fp4.deinterleave_moe_mxfp4_w13_for_marlin(layer)
        return layer.w13_weight.flatten().tolist()

    assert loaded(False) == [0, 2, 1, 3]
    with targets.DEINTERLEAVE.wrapped(lambda original, layer: original(layer)):  # To undo the next line.
        workarounds.before_loading()
        assert (loaded(False), loaded(True)) == ([0, 1, 2, 3], [0, 2, 1, 3])


def with_method(path, runner):
    """Its constructor needs a GPU or its library, so the class stands in a layer built for another."""
    with backends("triton"):
        root = model()
    if "minimax_m3_nvfp4" in path and compat.SGLANG.version == "0.5.22":
        pytest.skip("M3.1 came with 0.5.23")
    kind, layer = Target(path).get(), layer_in(root)
    if "schemes" in path:
        layer.scheme = kind.__new__(kind)
    elif "unquant" not in path:
        del layer.quant_method
        layer.quant_method = kind.__new__(kind)
    layer.runner_backend = runner and moe_utils.MoeRunnerBackend(runner)
    return root


@pytest.mark.parametrize(
    ("path", "runner", "words"),
    [
        (
            f"{QUANT}.unquant:UnquantizedFusedMoEMethod",
            "deep_gemm",
            "for bf16 weights it computes plain SiLU",
        ),
        (f"{QUANT}.unquant:UnquantizedFusedMoEMethod", "flashinfer_trtllm", "plain SiLU"),
        (f"{QUANT}.unquant:UnquantizedFusedMoEMethod", "flashinfer_trtllm_routed", "plain SiLU"),
        (f"{QUANT}.fp8:Fp8MoEMethod", "deep_gemm", "contiguous layout"),
        (f"{QUANT}.fp8:Fp8MoEMethod", "cutlass", "plain SiLU"),
        (f"{QUANT}.fp8:Fp8MoEMethod", "flashinfer_megamoe", "plain SiLU"),
        (f"{QUANT}.w4afp8:W4AFp8MoEMethod", None, "plain SiLU"),
        (f"{QUANT}.humming:HummingMoEMethod", "humming", "plain SiLU"),
        (f"{QUANT}.mxfp4_humming_moe:Mxfp4HummingMoEMethod", "humming", "plain SiLU"),
        (f"{QUANT}.modelopt_quant:ModelOptFp8MoEMethod", "flashinfer_trtllm", "plain SiLU"),
        (f"{QUANT}.modelopt_quant:ModelOptNvFp4FusedMoEMethod", "flashinfer_cutedsl", "plain SiLU"),
        (f"{QUANT}.nvfp4_online:ModelOptNvFp4OnlineFusedMoEMethod", "flashinfer_cutedsl", "plain SiLU"),
        (
            f"{QUANT}.mxfp4_flashinfer_trtllm_moe:Mxfp4FlashinferTrtllmMoEMethod",
            "flashinfer_mxfp4",
            "plain SiLU",
        ),
        (
            f"{QUANT}.mxfp4_flashinfer_cutlass_moe:Mxfp4FlashinferCutlassMoEMethod",
            "flashinfer_mxfp4",
            "drops alpha",
        ),
        (f"{SCHEMES}:CompressedTensorsW4AFP8MoE", None, "plain SiLU"),
        (f"{SCHEMES}:CompressedTensorsW4A4Nvfp4MoE", "flashinfer_trtllm", "plain SiLU"),
        (f"{SCHEMES}:CompressedTensorsW8A8Fp8MoE", "flashinfer_trtllm", "plain SiLU"),
        (f"{SCHEMES}:CompressedTensorsMxInt4MoE", "flashinfer_trtllm", "drops beta"),
    ],
)
def test_a_path_that_ignores_the_values_is_refused(path, runner, words):
    root = with_method(path, runner)
    named = f"layer 3, on .*{path.partition(':')[2]}.*{words}.* Pass --moe-runner-backend triton"
    with backends(), pytest.raises(PluginError, match=named):
        verdict(root)


@pytest.mark.parametrize(
    ("path", "runner"),
    [
        (f"{QUANT}.unquant:UnquantizedFusedMoEMethod", "flashinfer_cutlass"),
        (f"{QUANT}.fp8:Fp8MoEMethod", "flashinfer_trtllm"),
        (f"{QUANT}.modelopt_quant:ModelOptNvFp4FusedMoEMethod", "flashinfer_trtllm_routed"),
        (f"{QUANT}.minimax_m3_nvfp4:MiniMaxM3Nvfp4MoE", "flashinfer_trtllm_routed"),
        (f"{QUANT}.minimax_m3_nvfp4:MiniMaxM3Nvfp4MoE", "flashinfer_cutedsl"),
        (f"{QUANT}.mxfp4:Mxfp4MoEMethod", "flashinfer_mxfp4"),
        (f"{QUANT}.mxfp4_marlin_moe:Mxfp4MarlinMoEMethod", "marlin"),
        (f"{SCHEMES}:CompressedTensorsW4A4Nvfp4MoE", "flashinfer_cutlass"),
    ],
)
def test_a_path_that_takes_the_values_is_not(path, runner):
    root = with_method(path, runner)
    with backends():
        assert workarounds.fault(layer_in(root), M3, under_lora=False) is None


def hands_on(code, value):
    """Whether this piece of SGLang's source gives that setting to a call, or picks a value from it.

    After `@` may follow a part of the name of the calls that count. SiTU, another activation, borrows alpha.
    """
    code, _, callee = code.partition("@")
    if ":" in code:
        source = inspect.getsource(pkgutil.resolve_name(code))
    else:  # Importing some of the modules needs their kernels.
        source = Path(importlib.util.find_spec(code).origin).read_text("utf-8")
    tree = ast.parse(textwrap.dedent(source))
    calls = [
        node for node in ast.walk(tree) if isinstance(node, ast.Call) and callee in ast.unparse(node.func)
    ]
    assert calls
    arguments = [each for call in calls for each in (*call.args, *call.keywords)]
    arguments = [each for each in arguments if not ast.unparse(each).startswith("situ_")]
    given = [node for each in arguments for node in ast.walk(each)]
    given += [node.body for node in ast.walk(tree) if isinstance(node, ast.IfExp)]
    return any(isinstance(node, ast.Attribute) and node.attr.endswith(value) for node in given)


RUNNERS = "sglang.srt.layers.moe.moe_runner"
TRTLLM = f"{RUNNERS}.flashinfer_trtllm:fused_experts_none_to_flashinfer_trtllm"


@pytest.mark.parametrize(
    ("path", "runner", "code"),
    [
        (f"{QUANT}.unquant:UnquantizedFusedMoEMethod", "flashinfer_trtllm", f"{TRTLLM}_bf16"),
        (f"{QUANT}.unquant:UnquantizedFusedMoEMethod", "flashinfer_cutlass", f"{RUNNERS}.flashinfer_cutlass"),
        (f"{QUANT}.fp8:Fp8MoEMethod", "flashinfer_trtllm", f"{TRTLLM}_fp8"),
        (f"{QUANT}.fp8:Fp8MoEMethod", "cutlass", "sglang.srt.layers.moe.cutlass_moe"),
        (
            f"{QUANT}.fp8:Fp8MoEMethod",
            "deep_gemm",
            f"{RUNNERS}.deep_gemm:DeepGemmRunnerCore._run_contiguous_gemm",
        ),
        (f"{QUANT}.humming:HummingMoEMethod", "humming", f"{RUNNERS}.humming"),
        (f"{QUANT}.mxfp4_marlin_moe:Mxfp4MarlinMoEMethod", "marlin", f"{RUNNERS}.marlin"),
        (f"{QUANT}.modelopt_quant:ModelOptNvFp4FusedMoEMethod", "flashinfer_trtllm", f"{TRTLLM}_fp4"),
        (
            f"{QUANT}.modelopt_quant:ModelOptNvFp4FusedMoEMethod",
            "flashinfer_cutedsl",
            f"{RUNNERS}.flashinfer_cutedsl:ensure_cutedsl_wrapper",
        ),
        (f"{QUANT}.modelopt_quant:ModelOptFp8MoEMethod", "flashinfer_trtllm", None),
        (f"{QUANT}.minimax_m3_nvfp4:MiniMaxM3Nvfp4MoE", "flashinfer_cutedsl", None),
        (f"{QUANT}.mxfp4:Mxfp4MoEMethod", "flashinfer_mxfp4", None),
        (f"{QUANT}.mxfp4_flashinfer_trtllm_moe:Mxfp4FlashinferTrtllmMoEMethod", "flashinfer_mxfp4", None),
        (f"{QUANT}.mxfp4_flashinfer_cutlass_moe:Mxfp4FlashinferCutlassMoEMethod", "flashinfer_mxfp4", None),
        (f"{QUANT}.w4afp8:W4AFp8MoEMethod", None, None),
        (f"{SCHEMES}:CompressedTensorsW4AFP8MoE", None, None),
        (f"{SCHEMES}:CompressedTensorsW4A4Nvfp4MoE", "flashinfer_trtllm", None),
        (
            f"{SCHEMES}:CompressedTensorsW8A8Fp8MoE",
            "flashinfer_trtllm",
            f"{SCHEMES}:CompressedTensorsW8A8Fp8MoE@Trtllm",
        ),
    ],
)
def test_a_path_is_refused_exactly_where_sglangs_source_drops_alpha(path, runner, code):
    """`code` is what calls the kernel on that path, if not the method's own class."""
    with backends():
        refused = workarounds.fault(layer_in(with_method(path, runner)), M3, under_lora=False) is not None
    assert refused != hands_on(code or path, "gemm1_alpha")


def test_int4_on_trtllm_is_given_alpha_and_no_beta():
    scheme = f"{SCHEMES}:CompressedTensorsMxInt4MoE"
    assert (hands_on(scheme, "gemm1_alpha"), hands_on(scheme, "gemm1_beta")) == (True, False)


def test_trtllm_is_taken_for_fp8_only_in_blocks():
    layer = layer_in(with_method(f"{QUANT}.fp8:Fp8MoEMethod", "flashinfer_trtllm"))
    with backends():
        layer.quant_method.block_quant = True
        assert workarounds.fault(layer, M3, under_lora=False) is None
        layer.quant_method.block_quant = False
        assert "plain SiLU" in workarounds.fault(layer, M3, under_lora=False).what


@pytest.mark.parametrize(("major", "words"), [(9, "use vLLM"), (10, "flashinfer_trtllm"), (12, "use vLLM")])
def test_the_advice_for_mxfp8_runs_on_the_gpu(major, words, monkeypatch):
    root = with_method(f"{QUANT}.fp8:Fp8MoEMethod", "deep_gemm")
    config = SimpleNamespace(hf_config={"quantization_config": {"quant_method": "mxfp8"}})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    with backends("deep_gemm"):
        (layer,) = probing.describe(SimpleNamespace(model=root, device="cuda", model_config=config), M3, {})
    assert words in layer.advice


def test_an_untested_version_is_cleared_only_by_the_probe(monkeypatch):
    """Suppose that a later release has mended its CUTLASS path, or has not."""
    as_version(monkeypatch, "7.0.0")

    def on_cutlass(act, readable=True):
        with backends("triton"):
            root = on_triton(model("fp8_block"), monkeypatch, act)
            layer_in(root).runner_backend = moe_utils.MoeRunnerBackend("cutlass")
            root.samples = root.samples if readable else {}
            return verdict(root)

    assert on_cutlass(activation()).runs == "confirmed"
    with pytest.raises(PluginError, match="its output shows plain SiLU"):
        on_cutlass(SILU)
    with pytest.raises(PluginError, match=r"plain SiLU, and the probe cannot show that 7\.0\.0 has fixed"):
        on_cutlass(activation(), readable=False)
    monkeypatch.setenv(sglang_paths.NO_FUSED_PATH, "1")
    with (
        pytest.raises(PluginError, match=r"interleaved, and the probe cannot show that 7\.0\.0 has"),
        backends("triton"),
    ):
        verdict(model())


def test_mega_moe_is_refused_in_the_versions_whose_m3_lacks_it():
    from sglang.srt.models import minimax_m3

    path = sglang_paths.Path(compat.SGLANG.version, "deep_gemm", sglang_paths.M3_NVFP4, "megamoe")
    assert (sglang_paths.fault(path, M3.alpha) is None) == hasattr(
        minimax_m3.MiniMaxM3MoE, "forward_mega_moe"
    )


def test_lora_on_the_experts_is_refused():
    from sglang.srt.lora.layers import FusedMoEWithLoRA

    with backends("triton"):
        root = model()
        root.layers["3"].experts = FusedMoEWithLoRA(layer_in(root), mock.Mock())
        with pytest.raises(PluginError, match=r"under LoRA .* --lora-target-modules"):
            verdict(root)


def test_the_triton_runner_outside_its_fused_path_is_refused(monkeypatch):
    monkeypatch.setenv(sglang_paths.NO_FUSED_PATH, "1")
    with backends("triton"), pytest.raises(PluginError, match="halves for interleaved"):
        verdict(model())


def test_mega_moe_is_refused_where_it_is_wrong_and_never_probed(monkeypatch):
    as_version(monkeypatch, "1.0.1")
    root = with_method(f"{QUANT}.fp8:Fp8MoEMethod", "deep_gemm")
    with backends("deep_gemm", "megamoe"):
        with runtime_context.override_platform(is_sm90=False):
            assert "exchanges tokens with other ranks" in verdict(root).detail
            with pytest.raises(PluginError, match="not given alpha"):
                verdict(root, SwigluParams(1.5, 1.0, 7.0))
        with runtime_context.override_platform(is_sm90=True), pytest.raises(PluginError, match="on Hopper"):
            verdict(root)


def test_a_rank_probes_the_experts_that_it_holds():
    layer = SimpleNamespace(num_experts=8, num_fused_shared_experts=0, num_local_experts=2, moe_ep_rank=2)
    assert probing.local_ids(layer) == range(4, 6)
    vars(layer).update(num_experts=9, num_fused_shared_experts=1, num_local_experts=9, moe_ep_rank=0)
    assert probing.local_ids(layer) == range(8)


@pytest.mark.parametrize("all_to_all", ["deepep", "mooncake"])
def test_a_layer_behind_an_all_to_all_kernel_is_probed_below_its_dispatcher(all_to_all, monkeypatch):
    with backends("triton"):
        right, wrong = model("fp8_block"), model("fp8_block")
    for root in (right, wrong):
        layer_in(root).dispatcher = None
    with backends("triton", all_to_all):
        assert verdict(on_triton(right, monkeypatch)).runs == "confirmed"
        with pytest.raises(PluginError, match="a wrong alpha"):
            verdict(on_triton(wrong, monkeypatch, activation(alpha=1.0)))


@pytest.mark.parametrize(
    ("name", "runner", "words"),
    [
        ("int4", "auto", "plain SiLU"),
        ("fp8_block", "deep_gemm", "contiguous layout"),
        ("bf16", "flashinfer_trtllm", "plain SiLU"),
        ("bf16", "triton", None),
    ],
)
def test_without_the_part_a_path_known_to_be_wrong_still_stops_the_start(name, runner, words):
    with backends("triton" if runner == "flashinfer_trtllm" else runner):
        root = model(name)
        if runner == "flashinfer_trtllm":
            layer_in(root).runner_backend = moe_utils.MoeRunnerBackend(runner)
        config = {"swiglu_alpha": M3.alpha, "swiglu_limit": M3.clamp}
        configs = SimpleNamespace(hf_config=config, hf_text_config=config)
        worker = SimpleNamespace(model=root, device="cpu", model_config=configs)
        with pytest.raises(PluginError, match=words) if words else contextlib.nullcontext():
            swiglu.refuse_known_faults(worker, Report(compat.SGLANG, Choice(), "m3"))
