"""The `experts` part in vLLM's real layers, on weights that each backend has laid out itself.

With a GPU, vLLM's own kernels run. Without, a stand-in computes from the checkpoint's tensors.
"""

import contextlib
import copy
import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import current_workspace_manager

from minimax_plugin import SwigluParams, tuning
from minimax_plugin.engines.core import expert_layer, expert_sizes
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.vllm import compat, expert_weights, experts, moe, targets
from minimax_plugin.formats import humming
from minimax_plugin.ops.fused_experts import _OP
from minimax_plugin.swiglu import SwigluConflictWarning

from ..expert_batches import batch, count_our_calls, error, replayed
from ..simulated_experts import M3, RIGHT, SILU, activation
from ..stored_experts import PREFIX, Stored
from .support import DEVICE, MOE, as_if_on_cuda, build, config_for, edited, layer_config

pytestmark = pytest.mark.usefixtures("self_tests", "early_large_batches")
M3_ARGUMENTS = {
    "activation": "swigluoai_uninterleave",
    "swiglu_alpha": M3.alpha,
    "swiglu_beta": M3.beta,
    "swiglu_limit": M3.clamp,
}
HUMMING = f"{MOE}.experts.fused_humming_moe"
SMALL, LARGE = "for 1 to 4 tokens", "for 1 to 4 tokens, and 64 tokens or more"


@pytest.fixture
def config():
    with layer_config() as config:
        yield config


@contextlib.contextmanager
def as_if_on_hopper(backend):
    """Each backend's own code lays the weights out, but for Humming's CUDA kernel that repacks them."""
    hopper, platforms = (
        SimpleNamespace(sm_version=90, sm_major=9, is_ppu=False),
        ("cpu", "rocm", "xpu", "tpu"),
    )
    cuda = mock.Mock(**{f"is_{name}.return_value": False for name in (*platforms, "out_of_tree")})
    stand_ins = {f"{MOE}.oracle.unquantized.current_platform": cuda}
    if backend == "humming":
        stand_ins |= {
            "torch.cuda.device": contextlib.nullcontext,
            "vllm.platforms.current_platform.get_device_capability": lambda *_, **__: DeviceCapability(9, 0),
            "humming.transform.DeviceInfo": lambda _: hopper,
            "humming.device.DeviceInfo._get_value": lambda _: hopper,
            "humming.ops.repack_weight": lambda inputs, weight_bits, **_: humming.pack(
                inputs.view(torch.uint8), weight_bits
            ),
            f"{HUMMING}.create_humming_locks": lambda _: None,
            f"{HUMMING}.HummingExpertsBase.init_humming_moe": lambda _: None,
            f"{HUMMING}.BatchedHummingGroupedExperts.is_supported_config": lambda *_: (False, ""),
            f"{HUMMING}.HummingGroupedExperts.is_supported_config": lambda _, moe, *__: (moe.use_ep, ""),
        }
    with contextlib.ExitStack() as scope:
        for name, value in stand_ins.items() if DEVICE == "cpu" else ():
            scope.enter_context(mock.patch(name, value))
        yield


class Layer:
    """One of M2's or M3's layers, loaded as in a worker. With `ep`, it is the second of two ranks."""

    def __init__(self, config, name, backend, family="m3", ep=False, width=256, **stored):
        with set_default_torch_dtype(torch.float32):
            self.stored = Stored(name, hidden=512, width=width, **stored)
        self.family, self.act, self.engine_calls = family, RIGHT if family == "m3" else SILU, []
        config.kernel_config.moe_backend, quant = backend, self.stored.config
        parallel = FusedMoEParallelConfig.make_no_parallel()
        if ep:
            parallel.use_ep, parallel.ep_size, parallel.ep_rank = True, 2, 1
        method = quant and get_quantization_config(quant["quant_method"].replace("modelopt", "modelopt_fp4"))
        with (
            torch.device(DEVICE),
            as_if_on_hopper(backend),
            mock.patch.object(FusedMoEParallelConfig, "make", return_value=parallel),
        ):
            self.runner = FusedMoEFactory(
                num_experts=self.stored.count,
                top_k=2,
                hidden_size=self.stored.hidden,
                intermediate_size=width,
                params_dtype=torch.bfloat16,
                quant_config=quant and method.from_config(dict(quant)),
                prefix=PREFIX,
                **(M3_ARGUMENTS if family == "m3" else {}),
            )
        self.routed, self.config = self.runner.routed_experts, copy.copy(config)
        hf_config = {"swiglu_alpha": M3.alpha, "swiglu_limit": M3.clamp, "quantization_config": quant}
        self.config.model_config = mock.Mock(hf_config=hf_config)
        self.stored.load(self.routed)

    def process(self):
        with as_if_on_hopper(self.config.kernel_config.moe_backend):
            self.routed.quant_method.process_weights_after_loading(self.routed)
        self.stock = self.routed.forward_modular
        if DEVICE == "cpu":
            self.routed.quant_method.moe_kernel.impl.apply = self._stand_in
        return self

    def _stand_in(self, hidden_states, topk_weights, topk_ids, **_):
        self.engine_calls.append(len(hidden_states))
        return self.expected(hidden_states, topk_weights, topk_ids)

    def expected(self, hidden, weights, ids):
        if (expert_map := self.routed.expert_map) is not None:
            ids = ids.where(expert_map[ids] >= 0, -1)
        return self.stored.compute(hidden, weights, ids, self.act)

    def install(self, *named):
        """Returns who runs the layer, and the detail."""
        self.worker = SimpleNamespace(vllm_config=self.config, compile_or_warm_up_model=lambda: "warm")
        self.report = Report(compat.VLLM, Choice(named), self.family)
        installer = experts.Installer(self.worker, self.report)
        installer.before_load()
        installer.layers.append(moe.MoeLayer(3, self.runner))
        with as_if_on_hopper(self.config.kernel_config.moe_backend):
            installer.after_load()
        installer.finish()
        (row,) = (row for row in self.report.rows() if row.part == "experts")
        return row.runs, row.detail

    def run(self, *inputs, stock=False):
        forward = self.stock if stock else self.routed.forward_modular
        return experts._outside_a_step(self.config, forward, *inputs)


BACKENDS = {
    "bf16 triton": f"bfloat16 weights in the gate_up layout, {SMALL}",
    "bf16 flashinfer_cutlass": f"bfloat16 weights in the up_gate layout, {SMALL}",
    "bf16 flashinfer_cutedsl": f"bfloat16 weights in the interleaved_32 layout, {SMALL}",
    "fp8_block triton": f"fp8_block weights in the gate_up layout, {LARGE}",
    "fp8_block flashinfer_cutlass": f"fp8_block weights in the up_gate layout, {LARGE}",
    "mxfp8 humming": f"mxfp8 weights in the humming layout, {SMALL}",
    "nvfp4 humming": f"nvfp4 weights in the humming layout, {SMALL}",
}


def loaded(config, kind, **options):
    name, _, backend = kind.rpartition(" ")
    return Layer(config, name, backend, "m2" if name == "fp8_block" else "m3", **options).process()


@pytest.mark.parametrize("ep", [False, True], ids=["tp", "ep"])
@pytest.mark.parametrize("kind", BACKENDS)
def test_ours_take_their_sizes_and_compute_what_the_checkpoint_holds(config, monkeypatch, kind, ep):
    layer = loaded(config, kind, ep=ep)
    assert layer.install() == ("plugin", BACKENDS[kind])
    layer.worker.compile_or_warm_up_model()
    ours = count_our_calls(monkeypatch)
    for tokens in (1, 4, 5, 63, 64):
        inputs = batch(tokens, layer.stored, DEVICE)
        inputs[2][0] = torch.tensor([7, 0])  # Under EP, one of this rank and one of the other.
        quantized = "fp8_block" in kind and tokens > 4
        assert error(layer.run(*inputs), layer.expected(*inputs)) < (0.07 if quantized else 0.02)
    assert ours == ([1, 4, 64] if "fp8_block" in kind else [1, 4])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16 triton", "fp8_block triton", "mxfp8 humming", "nvfp4 humming"])
def test_graphs_give_the_same_bits_and_nearly_vllms_result(config, kind):
    layer = loaded(config, kind)
    assert layer.install()[0] == "plugin"
    layer.worker.compile_or_warm_up_model()
    for tokens in (64, 2) if "fp8_block" in kind else (2,):
        inputs = batch(tokens, layer.stored, DEVICE)
        eager = layer.run(*inputs)
        assert error(eager, layer.run(*inputs, stock=True)) < (0.1 if "fp8_block" in kind else 0.02)
        assert torch.equal(replayed(layer.run, *inputs), eager)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bits"), [("float8e4m3", 8), ("float4e2m1", 4)])
def test_our_description_of_hummings_layout_is_hummings(dtype, bits):
    from humming import dtypes, transform

    generator = torch.Generator().manual_seed(0)
    values, scales = (
        torch.randint(256, (3, 256, columns), dtype=torch.uint8, generator=generator).cuda()
        for columns in (384 * bits // 8, 24)
    )
    kinds = (getattr(dtypes, dtype), dtypes.bfloat16)
    repacked = transform.transform_humming_weight(values.view(torch.int32), *kinds, packed=True)
    assert torch.equal(humming.pack(values, bits), repacked)
    assert torch.equal(humming.pack_scales(scales), transform.transform_humming_weight_scale(scales))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mxfp8 humming", {"width": 192}),
        ("nvfp4 humming", {"width": 192, "up_ratio": 3}),
        ("packed nvfp4 humming", {"up_ratio": 3}),
    ],
    ids=["padded", "padded, with two global scales", "compressed-tensors"],
)
def test_hummings_padding_and_its_scales_for_each_row(config, kind, options):
    layer = loaded(config, kind, **options)
    runs, detail = layer.install()
    assert runs == "plugin", detail
    assert (layer.routed.w13_weight.shape[2] * 2 // (8 if "mxfp8" in kind else 4)) == 512
    inputs = batch(2, layer.stored, DEVICE)
    assert error(layer.run(*inputs), layer.expected(*inputs)) < 0.01


def test_our_kernels_take_hummings_own_tensors(config, request):
    layer = loaded(config, "mxfp8 humming", width=64)
    layer.install()
    request.getfixturevalue("expert_kernels")
    inputs = batch(1, layer.stored, DEVICE)
    with mock.patch("minimax_plugin.reference.fused_experts", side_effect=AssertionError):
        _OP.cache.clear()
        assert error(layer.run(*inputs), layer.expected(*inputs)) < 0.005


def test_new_weights_are_seen_and_none_are_kept(config):
    layer = loaded(config, "nvfp4 humming")
    layer.install()
    inputs = batch(2, layer.stored, DEVICE)
    before = layer.run(*inputs)
    layer.routed.w2_weight_scale_2.data *= 2
    assert torch.equal(layer.run(*inputs), 2 * before)
    layer.routed.w2_weight = torch.nn.Parameter(torch.zeros_like(layer.routed.w2_weight), requires_grad=False)
    assert not layer.run(*inputs).any()


@pytest.mark.skipif(DEVICE == "cuda", reason="it counts the stand-in's calls")
def test_the_start_reserves_for_both_kernels_and_serving_runs_only_one(config):
    layer, workspace = loaded(config, "fp8_block triton"), current_workspace_manager()
    layer.install()
    assert workspace._current_workspaces == [None]  # vLLM counts only what comes after the weights.
    inputs, layer.engine_calls = batch(100, layer.stored, DEVICE), []
    layer.run(*inputs)
    assert layer.engine_calls == [64]
    (reserved,) = workspace._current_workspaces
    assert len(reserved) == layer.routed.forward_modular.layer.scratch_bytes(1024)
    assert layer.worker.compile_or_warm_up_model() == "warm"
    workspace.lock()
    layer.run(*batch(1024, layer.stored, DEVICE))
    assert (layer.engine_calls, workspace._current_workspaces[0] is reserved) == ([64], True)


def test_a_server_without_large_batches_says_so(config):
    config.scheduler_config.max_num_batched_tokens = 48
    assert loaded(config, "fp8_block triton").install()[1].endswith(SMALL)


@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        ("bf16 flashinfer_cutlass", "LAYOUTS", {"FlashInferExperts": "gate_up"}),
        ("fp8_block triton", "LAYOUTS", {"TritonExperts": "up_gate"}),
        ("nvfp4 humming", "SCALE_FIELDS", {"w2_global_scale": "g1_alphas"}),
    ],
    ids=["swapped halves", "swapped halves in fp8", "another scale"],
)
def test_a_layout_that_has_changed_leaves_the_layer_to_vllm(config, kind, name, change):
    layer = loaded(config, kind, **({"up_ratio": 3} if "nvfp4" in kind else {}))
    with mock.patch.dict(getattr(expert_weights, name), change):
        if "nvfp4" in kind:  # So that its shape passes for the other's.
            layer.routed.w13_weight_scale_2.data = layer.routed.w13_weight_scale_2.data[:, -1].contiguous()
        runs, reason = layer.install()
        with pytest.raises(PluginError, match="cannot install experts, which was asked for by name"):
            layer.install("experts")
    assert (runs, "forward_modular" in vars(layer.routed)) == ("engine", False)
    assert reason.startswith("its self-test failed: the engine's own kernel differs from ours by")


@pytest.mark.parametrize("spoiled", [3, 64])
def test_a_kernel_that_is_wrong_at_one_size_fails_the_self_test(config, monkeypatch, spoiled):
    def wrong(hidden, *args, right=expert_layer.fused_experts, **kwargs):
        result = right(hidden, *args, **kwargs)
        if len(hidden) == spoiled:
            result[-1] *= 1.01 if spoiled == 3 else 0
        return result

    monkeypatch.setattr(expert_layer, "fused_experts", wrong)
    runs, reason = loaded(config, "fp8_block triton").install()
    assert (runs, f"in a batch of {spoiled}, the results differ" in reason) == ("engine", True)


@pytest.mark.parametrize("fill", ["vLLM's", "zeros", "NaN", "huge"])
@pytest.mark.parametrize("kind", ["bf16 triton", "fp8_block triton", "mxfp8 humming", "nvfp4 humming"])
def test_dummy_weights_pass(config, kind, fill):
    name, backend = kind.split()
    layer = Layer(config, name, backend, "m2" if name == "fp8_block" else "m3")
    layer.config.load_config.load_format = "dummy"
    for key, weight in layer.routed.named_parameters():
        initialize_single_dummy_weight(weight, name=key)
        if fill == "zeros" and key.endswith("weight"):
            weight.data.zero_()
        elif fill in ("NaN", "huge") and key.endswith("weight" if name == "bf16" else ("scale", "scale_inv")):
            byte = {"NaN": 255, "huge": 254 if weight.dtype == torch.uint8 else 126}[fill]
            weight.data.view(torch.uint8).fill_(byte)
    if DEVICE == "cpu":  # The stand-in must compute on these too.
        for (expert, matrix), tensors in layer.stored.tensors.items():
            for key in tensors:
                full = f"{'w2' if matrix == 'w2' else 'w13'}_{key}"
                held = getattr(layer.routed, full if hasattr(layer.routed, full) else full[:-4]).data[expert]
                tensors[key] = (held if matrix == "w2" else held.chunk(2)[matrix == "w3"]).clone()
    assert layer.process().install()[0] == "plugin"


def test_loaded_weights_that_read_as_nan_do_not_pass_for_dummies(config):
    layer = loaded(config, "fp8_block triton")
    layer.routed.w2_weight_scale_inv.data.fill_(torch.nan)
    assert layer.install()[1].startswith("its self-test failed")


def set_path(owner, path, value):
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, name, value)


KERNEL = "routed.quant_method.moe_kernel.impl"


@pytest.mark.window
@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("config.lora_config", object(), expert_layer.LORA),
        ("config.offload_config.uva.cpu_offload_gb", 1, expert_layer.OFFLOADED),
        ("config.offload_config.prefetch.offload_group_size", 8, expert_layer.OFFLOADED),
        (
            "config.model_config.hf_config",
            {"quantization_config": {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}},
            expert_sizes.QUANTIZED_ACTIVATIONS,
        ),
        ("runner.moe_config.moe_parallel_config.dp_size", 2, expert_layer.ALL_TO_ALL),
        ("runner.moe_config.moe_parallel_config.sp_size", 2, expert_layer.ALL_TO_ALL),
        (f"{KERNEL}.prepare_finalize", object(), expert_layer.ALL_TO_ALL),
        ("routed.apply_router_weight_on_input", True, expert_layer.WEIGHT_ON_INPUT),
        ("routed.activation", SimpleNamespace(name="GELU"), "its activation is GELU"),
        (f"{KERNEL}.fused_experts.activation_config", SimpleNamespace(clamp_limit=10), "a clamped SILU"),
        (f"{KERNEL}.fused_experts.post_gemm2_hook", print, "sums the experts' results itself"),
        (f"{KERNEL}.fused_experts.quant_config._w2.bias", torch.zeros(1), expert_layer.BIASES),
        (f"{KERNEL}.fused_experts.quant_config._w2.scale", torch.zeros(1), "that the layer does not hold"),
        ("runner.moe_config.in_dtype", torch.float32, "does not take its weights: hidden must be"),
    ],
)
def test_it_steps_aside(config, path, value, words):
    layer = loaded(config, "fp8_block triton")
    set_path(layer, path, value)
    runs, reason = layer.install()
    assert (runs, words in reason, "forward_modular" in vars(layer.routed)) == ("engine", True, False), reason


def test_other_gpus_run_it_only_by_name(config, tuned_as):
    layer = loaded(config, "bf16 triton")
    tuned_as(hopper=False, experts={"mxfp8 humming tp": {"max_gemv_tokens": 4, "params_per_token": 1}})
    assert layer.install() == ("engine", tuning.UNTIMED)
    tuned_as(hopper=False)
    assert layer.install() == ("engine", tuning.UNTIMED)
    assert layer.install("experts")[0] == "plugin"


def test_it_steps_aside_in_batch_invariant_mode(config, monkeypatch):
    layer = loaded(config, "fp8_block triton")
    monkeypatch.setattr(targets, "BATCH_INVARIANT", mock.Mock(get=lambda: True))
    assert "batch-invariant" in layer.install()[1]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("fp8 triton", "its weights on TritonExperts are not in 16 bits or in fp8 blocks"),
        ("fp8_block humming", "its weights on HummingIndexedExperts are not mxfp8 or nvfp4"),
        ("int4 triton", "its weights are loaded by CompressedTensorsWNA16MoEMethod"),
    ],
)
def test_other_formats_stay_vllms(config, kind, words):
    assert words in loaded(config, kind).install()[1]


def test_other_layouts_of_humming_stay_vllms(config, monkeypatch):
    layer = loaded(config, "mxfp8 humming")
    quant = layer.routed.quant_method.moe_kernel.fused_experts.quant_config
    assert all(flag in dir(quant.w1_humming_config) for flag in expert_weights.HUMMING_OTHER_LAYOUTS)
    monkeypatch.setattr(type(quant.w1_humming_config), "use_native_dequant", True)
    assert layer.install() == ("engine", "Humming has laid its weights out with use_native_dequant")
    vars(quant.w1_humming_config)["a_dtype"] = "float8e4m3"
    assert layer.install()[1] == "Humming has laid its weights out for float8e4m3 activations"
    quant.w2_hadamard_block_size = 32
    assert layer.install()[1] == "Humming rotates its activations"


def hook_in(model):
    return model.model.layers[1].block_sparse_moe.experts.routed_experts.forward_modular


@pytest.mark.window
def test_alone_it_takes_the_run_time_quant_configs_values_first(config):
    layer = loaded(config, "bf16 triton")
    kernel, layer.act = layer.routed.quant_method.moe_kernel.fused_experts, activation(alpha=1.2)
    kernel.quant_config.gemm1_alpha = 1.2
    kernel.activation_config = dataclasses.replace(kernel.activation_config, alpha=1.2)
    with pytest.warns(SwigluConflictWarning):
        assert layer.install("experts")[0] == "plugin"
    assert dataclasses.astuple(layer.routed.forward_modular.layer.swiglu)[:3] == (1.2, 1.0, 7.0)


def test_a_beta_that_vllm_ignores_reaches_ours_too(tiny, tmp_path):
    folder = edited(
        tiny["m3"], tmp_path / "model", lambda config: config["text_config"].update(swiglu_beta=0)
    )
    assert hook_in(build(config_for(folder, "--plugin", "minimax:swiglu,experts"))).layer.swiglu.beta == 0
    with pytest.raises(PluginError, match="the engine's own kernel differs from ours"):
        build(config_for(folder, "--plugin", "minimax:experts"))


def test_the_probe_finds_a_fault_of_ours_that_the_self_test_cannot_see(tiny, monkeypatch):
    """Its gates never come near the clamp."""

    def unclamped(*args, swiglu, right=expert_layer.fused_experts, **kwargs):
        return right(*args, swiglu=SwigluParams(swiglu.alpha, swiglu.beta, 1e4), **kwargs)

    monkeypatch.setattr(expert_layer, "fused_experts", unclamped)
    words = "on minimax_plugin's kernels, .* missing clamp. Add experts to MINIMAX_PLUGIN_DISABLE"
    with pytest.raises(PluginError, match=words):
        build(config_for(tiny["m3"], "--plugin", "minimax:swiglu,experts"))


def test_the_runner_reaches_ours_by_size_and_no_key_of_the_compile_cache_changes(tiny, monkeypatch):
    config = config_for(tiny["m2"], "--plugin", "minimax:experts")
    keys, runner = dict(config.additional_config), build(config).model.layers[1].block_sparse_moe.experts
    ours = count_our_calls(monkeypatch)
    weights = torch.full((8,), 0.125, device=DEVICE)
    monkeypatch.setattr(
        runner.router,
        "_compute_routing",
        lambda x, logits, *_, **__: (weights.repeat(len(x), 1), logits.topk(8).indices.int()),
    )
    with as_if_on_cuda(), targets.SET_FORWARD_CONTEXT.get()(None, config):
        for tokens in (2, 16):
            hidden = torch.ones(tokens, 256, dtype=torch.bfloat16, device=DEVICE)
            runner(hidden_states=hidden, router_logits=hidden.float().cumsum(1))
    assert (ours, config.additional_config) == ([2], keys)
