"""The `experts` part in SGLang's real layers.

With a GPU, SGLang's own kernel runs. Without, a stand-in computes from the checkpoint's tensors.
"""

import contextlib
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe as triton_moe
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights

from minimax_plugin.engines.core import expert_layer, expert_sizes
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.sglang import compat, experts, probing, swiglu, targets
from minimax_plugin.engines.swiglu_guard import guard

from ..expert_batches import batch, count_our_calls, error, replayed
from ..simulated_experts import M3, RIGHT, SILU, activation
from ..stored_experts import Stored
from .test_experts import RANKS, backends, quant_config

pytestmark = pytest.mark.usefixtures("self_tests", "early_large_batches")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
M3_ARGUMENTS = {
    "gemm1_alpha": M3.alpha,
    "gemm1_beta": M3.beta,
    "gemm1_clamp_limit": M3.clamp,
    "gate_up_interleaved": False,
}
SERVER_ARGUMENTS = {
    **dict.fromkeys(("enable_lora", "lora_paths", "enable_deterministic_inference", "enable_torch_compile")),
    **{"cpu_offload_gb": 0, "offload_group_size": -1, "dwdp_size": 1},
}
DETAILS = {
    "bf16": "bfloat16 weights in the gate_up layout, for 1 to 4 tokens",
    "fp8_block": "fp8_block weights in the gate_up layout, for 1 to 4 tokens, and 64 tokens or more",
}


@pytest.fixture(autouse=True)
def one_rank():
    with (
        runtime_context.get_context().override_server_args(device=DEVICE, chunked_prefill_size=1024),
        runtime_context.get_parallel().override(**RANKS, tp_group=SimpleNamespace(world_size=1)),
        backends(),
    ):
        yield


class Layer:
    """M3's layer in bf16, or M2's in another format. With `ep`, it is one of several ranks."""

    def __init__(self, monkeypatch, name, ep=False, shared=0, rank=1, ranks=2, **arguments):
        self.family, self.act = ("m3", RIGHT) if name == "bf16" else ("m2", SILU)
        self.stored, self.slots = Stored(name, 8 + shared, hidden=512), 2 + shared
        parallel = dict.fromkeys(("tp_size", "attn_tp_size", "moe_ep_size"), ranks) if ep else {}
        parallel |= dict.fromkeys(("tp_rank", "attn_tp_rank", "moe_ep_rank"), rank) if ep else {}
        parallel |= {"tp_group": SimpleNamespace(world_size=ranks), "moe_tp_size": 1} if ep else {}
        self.local = 8 // ranks if ep else 8
        self.first = rank * self.local if ep else 0
        with torch.device(DEVICE), runtime_context.get_parallel().override(**parallel):
            self.experts = targets.EXPERTS.get()(
                *(self.stored.count, self.stored.hidden, self.stored.width, 3),
                top_k=self.slots,
                num_fused_shared_experts=shared,
                params_dtype=torch.bfloat16,
                quant_config=quant_config(self.stored.config),
                prefix="layers.3.mlp.experts",
                **(M3_ARGUMENTS if self.family == "m3" else {}) | arguments,
            )
            self.samples = {self.experts: swiglu.watch(self.experts, M3)}
            self.stored.load(self.experts)
        self.method, model, block = self.experts.quant_method, torch.nn.Module(), torch.nn.Module()
        block.experts, block.topk, model.layers = (
            self.experts,
            TopK(2, layer_id=3),
            torch.nn.ModuleDict({"3": block}),
        )
        self.method.process_weights_after_loading(self.experts)
        self.stock = getattr(self.method.runner, "fused_func", None)
        config = {
            "swiglu_alpha": M3.alpha,
            "swiglu_limit": M3.clamp,
            "quantization_config": self.stored.config,
        }
        self.worker = SimpleNamespace(
            model=model,
            device="cuda",
            model_config=SimpleNamespace(hf_config=config, hf_text_config=config),
            model_context=contextlib.nullcontext,
            server_args=SimpleNamespace(**SERVER_ARGUMENTS),
        )
        if DEVICE == "cpu":
            monkeypatch.setattr(triton_moe, "fused_experts", self._stand_in)
            monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu")
            if name == "bf16":
                self.method.forward = self.method.forward_cuda

    def _stand_in(self, hidden_states, topk_output, moe_runner_config, **_):
        weights, ids, _ = topk_output
        routed = ids.where(ids < 0, ids + self.first)
        return self.expected(hidden_states, weights, routed.where(ids != self.local, 8))

    def expected(self, hidden, weights, ids):
        scale = self.experts.moe_runner_config.routed_scaling_factor or 1
        here = (ids >= self.first) & (ids < self.first + self.local) | (ids == 8)  # 8 is the shared expert.
        return self.stored.compute(hidden, scale * weights, ids.where(here, -1), self.act)

    def install(self, *named):
        """Returns who runs the layer, and the detail."""
        self.report = Report(compat.SGLANG, Choice(named), self.family)
        self.installer = experts.Installer(self.worker, self.report)
        compat.SGLANG.check(self.installer.TARGETS)
        self.installer.after_load()
        (row,) = (row for row in self.report.rows() if row.part == "experts")
        return row.runs, row.detail

    def run(self, hidden, weights, ids):
        """As the model calls it."""
        return self.experts(hidden.clone(), targets.STANDARD_ROUTING.get()(weights, ids, None))


@pytest.mark.window
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bf16", {}),
        ("bf16", {"shared": 1}),
        ("bf16", {"ep": True}),
        ("bf16", {"ep": True, "shared": 1}),
        ("fp8_block", {}),
        ("fp8_block", {"ep": True}),
        ("fp8_block", {"routed_scaling_factor": 2.5, "inplace": False}),
    ],
    ids=str,
)
def test_ours_take_their_sizes_and_compute_what_the_checkpoint_holds(monkeypatch, name, options):
    layer = Layer(monkeypatch, name, **options)
    assert layer.install() == ("plugin", DETAILS[name])
    ours = count_our_calls(monkeypatch)
    for tokens in (1, 4, 5, 63, 64):
        inputs = batch(tokens, layer.stored, DEVICE, layer.slots)
        inputs[2][0, :] = torch.tensor([7, 0, 8][: layer.slots])  # One of each rank, and the shared expert.
        quantized = name == "fp8_block" and tokens > 4
        assert error(layer.run(*inputs), layer.expected(*inputs)) < (0.07 if quantized else 0.02)
    assert ours == ([1, 4, 64] if name == "fp8_block" else [1, 4])


def test_four_ranks_count_the_shared_expert_once_and_scale_only_the_routed_ones(monkeypatch):
    """Every rank holds the shared expert, so SGLang divides its weight by the ranks and by the scale."""
    options = {"ep": True, "shared": 1, "ranks": 4, "routed_scaling_factor": 2.0}
    layers = [Layer(monkeypatch, "bf16", rank=rank, **options) for rank in range(4)]
    stored = layers[0].stored
    hidden, weights, ids = batch(1, stored, DEVICE, 3)
    weights[0], ids[0] = torch.tensor([0.75, 0.25, 1 / (4 * 2.0)]), torch.tensor([7, 0, 8])
    total = 0
    for layer in layers:
        monkeypatch.setattr(triton_moe, "fused_experts", layer._stand_in)
        assert layer.install()[0] == "plugin"
        with monkeypatch.context() as counting:
            ours = count_our_calls(counting)
            total += layer.run(hidden, weights, ids).float()
        assert ours == [1]
    routed = stored.compute(hidden, weights[:, :2], ids[:, :2], RIGHT)
    shared = stored.compute(hidden, torch.ones_like(weights[:, 2:]), ids[:, 2:], RIGHT)
    assert error(total, 2 * routed + shared) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("name", DETAILS)
def test_graphs_give_the_same_bits_and_nearly_sglangs_result(monkeypatch, name):
    layer = Layer(monkeypatch, name)
    batches = [batch(tokens, layer.stored, DEVICE) for tokens in ((2, 64) if name == "fp8_block" else (2,))]
    stock = [layer.run(*inputs) for inputs in batches]
    assert layer.install()[0] == "plugin"
    for inputs, expected in zip(batches, stock, strict=True):
        eager = layer.run(*inputs)
        assert error(eager, expected) < (0.1 if name == "fp8_block" else 0.02)
        assert torch.equal(replayed(layer.run, *inputs), eager)


def test_our_kernels_pass_and_give_a_padded_row_zeros(monkeypatch, expert_kernels):
    layer = Layer(monkeypatch, "fp8_block", ep=True)
    assert layer.install()[0] == "plugin"
    hidden, weights, ids = batch(2, layer.stored, DEVICE)
    hidden[1], ids[1], ids[0, 0] = torch.nan, -1, 7
    result = layer.run(hidden, weights, ids)
    assert error(result[:1], layer.expected(hidden[:1], weights[:1], ids[:1])) < 0.01
    assert not result[1].any()


def test_new_weights_are_seen_and_none_are_kept(monkeypatch):
    layer = Layer(monkeypatch, "fp8_block")
    layer.install()
    inputs, scales = batch(2, layer.stored, DEVICE), layer.experts.w2_weight_scale_inv
    before = layer.run(*inputs)
    layer.experts.w2_weight_scale_inv = torch.nn.Parameter(2 * scales.data, requires_grad=False)
    assert torch.equal(layer.run(*inputs), 2 * before)


def test_what_a_large_batch_needs_beyond_sglangs_is_held_until_the_caches_are_sized(monkeypatch):
    layer = Layer(monkeypatch, "fp8_block")
    layer.install()
    (reserved,), row = layer.installer._reserved, 1024 * 512 * 2
    assert len(reserved) + 2 * row == layer.method.runner.fused_func.layer.scratch_bytes(1024) + row
    layer.installer.finish()
    assert not layer.installer._reserved


def test_the_result_lies_in_symmetric_memory_if_that_is_on_but_not_in_the_self_test(monkeypatch):
    layer, scopes = Layer(monkeypatch, "bf16"), []

    def use(original, group, disabled):
        scopes.append((targets.SYMMETRIC.get()(), disabled))
        return contextlib.nullcontext()

    with targets.SYMMETRIC.wrapped(lambda _: True), targets.USE_SYMMETRIC.wrapped(use):
        assert layer.install()[0] == "plugin"
        assert set(scopes) == {(False, False)}
        inputs = batch(2, layer.stored, DEVICE)
        assert error(layer.run(*inputs), layer.expected(*inputs)) < 0.01
    assert scopes[-1] == (True, False)


def probed(layer):
    layer.worker.device = DEVICE
    guard.examine(probing.describe(layer.worker, M3, layer.samples), layer.report, False, logging.getLogger())
    return [(row.runs, row.detail.partition(":")[0]) for row in layer.report.rows() if row.part == "probe"]


def test_the_probe_runs_both_kernels(monkeypatch):
    layer = Layer(monkeypatch, "bf16")
    layer.install()
    ours = count_our_calls(monkeypatch)
    stock = "triton (UnquantizedFusedMoEMethod)"
    assert probed(layer) == [("confirmed", stock), ("confirmed", guard.OUR_BACKEND)]
    assert set(ours) == {4}


@pytest.mark.skipif(DEVICE == "cuda", reason="it changes the stand-in")
def test_an_engine_that_computes_something_else_keeps_the_layer(monkeypatch):
    layer = Layer(monkeypatch, "bf16")
    layer.act = activation(alpha=1.0)
    runs, reason = layer.install()
    assert (runs, layer.method.runner.fused_func) == ("engine", layer.stock)
    assert reason.startswith("its self-test failed: the engine's own kernel differs from ours by")
    with pytest.raises(PluginError, match="a wrong alpha"):
        probed(layer)


def test_a_method_that_bypasses_the_hook_is_not_reported_as_ours(monkeypatch):
    layer = Layer(monkeypatch, "fp8_block")
    layer.method.runner.run = lambda *args: layer.stock(*args, layer.method.runner.config)
    assert layer.install() == (
        "engine",
        "its self-test failed: the layer does not call its runner's fused function",
    )


@pytest.mark.parametrize("name", DETAILS)
def test_dummy_weights_pass(monkeypatch, name):
    layer = Layer(monkeypatch, name)
    layer.worker.load_config = SimpleNamespace(load_format="dummy")
    initialize_dummy_weights(layer.experts)
    for (expert, matrix), tensors in layer.stored.tensors.items():  # For the stand-in.
        for key in tensors:
            held = getattr(layer.experts, f"{'w2' if matrix == 'w2' else 'w13'}_{key}").data[expert]
            tensors[key] = held if matrix == "w2" else held.chunk(2)[matrix == "w3"]
    assert layer.install()[0] == "plugin"


@pytest.mark.window
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("enable_lora", True, expert_layer.LORA),
        ("enable_deterministic_inference", True, "batch-invariant"),
        ("cpu_offload_gb", 10, expert_layer.OFFLOADED),
        ("offload_group_size", 4, expert_layer.OFFLOADED),
        ("dwdp_size", 2, expert_layer.OFFLOADED),
        ("enable_torch_compile", True, "under --enable-torch-compile"),
    ],
)
def test_it_steps_aside_for_a_flag(monkeypatch, name, value, words):
    layer = Layer(monkeypatch, "bf16")
    real = SimpleNamespace(server_args=runtime_context.get_server_args())
    assert not compat.server_arg(real, name) or compat.server_arg(real, name) == SERVER_ARGUMENTS[name]
    setattr(layer.worker.server_args, name, value)
    runs, reason = layer.install()
    assert (runs, words in reason, layer.method.runner.fused_func) == ("engine", True, layer.stock)
    with pytest.raises(PluginError, match="cannot install experts, which was asked for by name"):
        layer.install("experts")


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("bf16", {"with_bias": True}, expert_layer.BIASES),
        ("bf16", {"apply_router_weight_on_input": True}, expert_layer.WEIGHT_ON_INPUT),
        ("bf16", {"gate_up_interleaved": True}, "its gate and up are interleaved"),
        ("bf16", {"no_combine": True}, "the layer sets no_combine"),
        ("fp8_block", {"activation": "gelu"}, "the layer sets activation"),
        ("fp8_block", {"gemm1_clamp_limit": 7.0}, "the layer sets gemm1_clamp_limit"),
        ("fp8", {}, "its weights are loaded by CompressedTensorsW8A8Fp8MoE, whose formats we do not read"),
    ],
)
def test_it_steps_aside_for_a_layer(monkeypatch, name, arguments, reason):
    assert Layer(monkeypatch, name, **arguments).install() == ("engine", reason)


def test_it_steps_aside_for_other_paths(monkeypatch):
    layer = Layer(monkeypatch, "fp8_block")
    with backends(all_to_all="deepep"):
        assert layer.install()[1] == expert_layer.ALL_TO_ALL
    with mock.patch.object(layer.experts, "runner_backend", SimpleNamespace(value="marlin")):
        assert layer.install()[1] == "SGLang picks marlin, whose weights we do not read"
    with mock.patch.object(layer.method, "weight_block_size", [96, 128]):
        assert layer.install()[1] == "its fp8 weights are not in whole blocks"
    layer.stored.config["moe_quant_algo"] = "NVFP4"
    assert layer.install()[1] == expert_sizes.QUANTIZED_ACTIVATIONS
