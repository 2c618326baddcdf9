"""The benchmark's model in vLLM's real loader, and its mixed step through the real adapter."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts

from minimax_plugin import BlockIds, Layout, reference
from minimax_plugin.tools.bench.host import steps
from minimax_plugin.tools.bench.serve import models, rank, weights

from ...attention_inputs import assert_close
from ..bench_servers import assert_tiny, narrow_server
from .support import DEVICE, build, config_for

NEED_A_GPU = (
    "quantization.fp8.init_fp8_linear_kernel",
    "quantization.modelopt.select_linear_kernel",
    "quantization.fp8.Fp8MoEMethod.process_weights_after_loading",
    "quantization.modelopt.ModelOptMxFp8FusedMoE.process_weights_after_loading",
)
"""They choose kernels, or repack the loaded weights for them."""


@pytest.mark.parametrize(
    ("family", "weight_format"), [("m2", "bf16"), ("m3", "bf16"), ("m2", "fp8_block"), ("m3", "mxfp8")]
)
def test_layers_share_their_experts_and_get_the_steering_weights(
    family, weight_format, tmp_path, monkeypatch
):
    config, recipe = narrow_server(models.Model("vllm", family, weight_format), tmp_path, monkeypatch)
    with (
        rank.FILLS["vllm"].wrapped(lambda original, *args: original(*args)),
        rank.install(),
        contextlib.ExitStack() as stack,
    ):
        for name in NEED_A_GPU if weight_format != "bf16" else ():
            stack.enter_context(mock.patch(f"vllm.model_executor.layers.{name}"))
        stack.enter_context(
            mock.patch.object(FusedMoEExperts, "is_supported_config", return_value=(True, None))
        )
        model = build(config_for(recipe.model, "--load-format", "dummy")).model
    first, second = (layer.block_sparse_moe for layer in model.layers)
    assert len({moe.experts.routed_experts.w13_weight.data_ptr() for moe in (first, second)}) == 1
    steering = {name.removeprefix("language_model."): each for name, each in weights.steering(config)}
    assert torch.equal(second.gate.weight.cpu(), steering["model.layers.1.block_sparse_moe.gate.weight"])
    assert (model.embed_tokens.weight[weights.WORDS, 0] == weights.COMMON).all()
    assert (model.embed_tokens.weight[weights.SIGNS, 0] == 0).all()
    attention, index_query = model.layers[1].self_attn, "model.layers.1.self_attn.index_q_proj.weight"
    if family == "m3":
        loaded = attention.qkv_proj.weight[-256:-128].cpu()
        assert torch.equal(loaded.float(), steering[index_query].to(loaded.dtype).float())
        assert attention._k_scale == attention._v_scale == 1
    if weight_format == "mxfp8":
        assert torch.equal(
            attention.qkv_proj.weight_scale[-256:-128].cpu(), steering[f"{index_query}_scale_inv"]
        )
    if weight_format != "bf16":
        assert_tiny(attention.o_proj, "weight")
        assert_tiny(second.experts.routed_experts, "w13_weight", "w2_weight")


def test_the_host_suite_runs_our_adapter(tiny, monkeypatch):
    from minimax_plugin.tools.bench.host import vllm

    caches = steps.key_caches(DEVICE)
    monkeypatch.setattr(vllm, "key_caches", lambda _: caches)
    monkeypatch.setattr(vllm, "VllmConfig", lambda: config_for(tiny["m3"]))
    monkeypatch.setattr(steps, "CONTEXT", 100)
    step, runners = steps.mixed_step(-295, DEVICE), dict(vllm.runners(DEVICE))
    with runners["router"](step, True) as layer:
        assert torch.equal(layer(0)[1], reference.route(step.logits, steps.TOP_K)[1])
    with runners["gate and router"](step, True) as layer:
        weights, ids = layer(0)
    assert ids.shape == (len(step.hidden), steps.TOP_K)
    torch.testing.assert_close(weights.sum(1), torch.full_like(weights[:, 0], steps.SCALE))
    with runners["indexer"](step, True) as layer:
        ids = torch.cat(layer(3), dim=1)
    batch = (step.query, caches[3], step.table, step.seq_lens, step.query_start)
    assert torch.equal(ids, reference.select_blocks(*batch, layout=Layout.HEAD_MAJOR).tensor)
    with runners["attention"](step, True) as layer:
        result = layer(3).view_as(step.heads)
    blocks, pages = BlockIds(torch.zeros_like(ids), Layout.HEAD_MAJOR), caches[3][:, None]
    blocks.tensor[..., 1:] = -1
    assert_close(result, reference.sparse_attention(step.heads.double(), pages, pages, blocks, *batch[2:]))


@pytest.mark.parametrize("model", ["M2", "M3"])
def test_the_router_baseline_is_the_kernel_that_vllms_router_calls(model, monkeypatch):
    from vllm import _custom_ops
    from vllm.platforms import current_platform

    from minimax_plugin.engines.vllm import targets
    from minimax_plugin.tools.bench import problems
    from minimax_plugin.tools.bench.baselines import vllm

    called, problem = [], problems.RouterProblem(model, 4)
    problem.logits, problem.bias = torch.zeros(4, problem.experts), torch.zeros(problem.experts)
    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    for name in ("topk_sigmoid", "muse_spark_routing"):
        monkeypatch.setattr(_custom_ops, name, lambda *_, name=name, **__: called.append(name), raising=False)
    router = targets.BIAS_ROUTER.get()(problem.top_k, problem.experts, problem.bias, True, problem.scale)
    router._compute_routing(problem.logits, problem.logits, None)
    vllm.calls(problem)[""][0]()
    served, timed = called
    assert timed == served


@pytest.mark.parametrize(("rows", "variant"), [(64, ""), (65, ""), (65, " prefill")])
def test_the_topk_baseline_is_the_kernel_that_vllms_selector_calls(rows, variant, monkeypatch):
    from vllm import _custom_ops
    from vllm.model_executor.layers import indexer_topk

    from minimax_plugin.tools.bench import problems
    from minimax_plugin.tools.bench.baselines import vllm

    called, problem = [], problems.TopkProblem(rows, 1024, 512)
    problem.scores = torch.zeros(rows, 1024)
    kernels = {"cooperative_topk": torch.ops._C, "persistent_topk": torch.ops._C}
    for name, owner in (kernels | {"top_k_per_row_prefill": _custom_ops}).items():
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: called.append(name), raising=False)
    monkeypatch.setattr(
        indexer_topk, "current_workspace_manager", lambda: mock.Mock(get_simultaneous=lambda _: [0])
    )
    selector = indexer_topk.SparseIndexerTopk("auto")
    selector._is_cuda = selector._cooperative_capable = True
    ends, ids = torch.full((rows,), 1024, dtype=torch.int32), torch.empty(rows, 512, dtype=torch.int32)
    if variant:
        selector.forward_prefill(problem.scores, ends * 0, ends, ids, 512)
    else:
        selector.forward(problem.scores, ends, 1, ids, 512, 1024)
    vllm.calls(problem)[variant][0]()
    served, timed = called
    assert timed == served


@pytest.mark.gpu
def test_tune_leaves_a_kernel_that_was_slowed_to_the_engine(monkeypatch):
    from minimax_plugin.tools.tune import parts, session

    route = parts.ours.route
    monkeypatch.setattr(parts.ours, "route", lambda *x, **y: torch.cuda._sleep(200_000) or route(*x, **y))
    found = session.Session("vllm", "m2", {})
    parts.router(found)
    assert (found.complete, found.found) == (True, {"parts": {"vllm m2 router": []}})


@pytest.mark.parametrize("major", [8, 9, 10, 12])
def test_the_servers_graphs_end_where_vllms_own_do(major, monkeypatch):
    if not torch.cuda.is_available():  # vLLM's CUDA platform imports its kernels, which need the driver.
        for name in ("vllm._C", "vllm._C_stable_libtorch"):
            monkeypatch.setitem(sys.modules, name, mock.Mock())
    from vllm.platforms.cuda import CudaPlatformBase

    if not hasattr(CudaPlatformBase, "get_cudagraph_capture_defaults"):
        pytest.skip("this vLLM has no separate range for prefill graphs")
    platform = type(
        "Card", (CudaPlatformBase,), {"is_device_capability_family": lambda _, sm: sm == 10 * major}
    )
    defaults = platform().get_cudagraph_capture_defaults(mock.Mock(**{"scheduler_config.max_num_seqs": 16}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(models, "card_of", lambda: mock.Mock(capability=(major, 0)))
    assert max(models.prefill_graphs("vllm")) == (defaults.max_prefill_tokens or defaults.legacy_max_tokens)
