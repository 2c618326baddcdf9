"""A worker's start in vLLM's real layers: self-tests, falling back, rolling back, drafts and stages."""

import inspect
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.models.minimax_m3.common import indexer as stock, sparse_attention as attention

from minimax_plugin.engines.core import options, ranks
from minimax_plugin.engines.core.patching import PluginError, Target
from minimax_plugin.engines.vllm import compat, router, targets

from ... import sabotage
from ...mtp import add_mtp
from .support import BuildingWorker, IdleWorker, as_if_on_cuda, build, config_for, edited, profile, start
from .test_layers import ours_in

M3_PARTS = ("router", "swiglu", "indexer", "attention", "gate", "experts")
EVERY_PART = f"minimax:{','.join(M3_PARTS)}"


def who_runs(rows):
    return {part: runs for part, runs, *_ in rows if part != "probe"}


def all_but(*left):
    return {part: "engine" if part in left else "plugin" for part in M3_PARTS}


def test_every_part_passes_its_self_test_and_the_cache_is_left_alone(tiny, tmp_path, status, self_tests):
    worker = start(config_for(tiny["m3"], "--plugin", EVERY_PART))
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        worker.initialize_from_config(None)
    assert who_runs(status()) == all_but()
    (file,) = (tmp_path / "status").glob("*.json")
    tests = [(test["part"], test["verdict"]) for test in json.loads(file.read_text())["self_tests"]]
    assert sorted(tests) == [
        (part, "passed") for part in ("attention", "experts", "gate", "indexer", "router")
    ]
    assert (worker.cache == 7).all()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("wrong", "differ from the reference in"), ("uncompilable", "did not compile or run")],
)
def test_kernels_that_fail_leave_vllms_own_code(tiny, status, self_tests, fault, words):
    spoil = sabotage.FAULTS[fault]
    with spoil("router"), spoil("indexer"), spoil("attention"):
        worker = start(config_for(tiny["m3"], "--plugin", "minimax"))
        worker.initialize_from_config(None)
    assert who_runs(status()) == all_but("router", "indexer", "attention", "gate")
    assert all(
        layers == "1-2" and words in why
        for part, runs, layers, why in status()
        if runs == "engine" and part != "gate"
    )
    layer = worker.model.model.layers[2]
    assert layer.self_attn.indexer.impl.forward.__func__ is stock.MiniMaxM3IndexerTritonImpl.forward
    assert layer.self_attn.impl.forward.__func__ is attention.MiniMaxM3SparseTritonImpl.forward
    assert "_compute_routing" not in vars(layer.block_sparse_moe.experts.router)


@pytest.mark.parametrize("part", ["router", "indexer", "attention"])
def test_a_named_part_that_fails_stops_the_start(tiny, self_tests, part):
    config = config_for(tiny["m3"], "--plugin", f"minimax:{part}")
    with (
        sabotage.wrong(part),
        pytest.raises(PluginError, match=f"cannot install {part}.*its self-test failed"),
    ):
        start(config).initialize_from_config(None)


def test_a_changed_signature_costs_only_its_part(tiny, status, monkeypatch):
    monkeypatch.setattr(
        targets.BIAS_ROUTER.get(),
        "_compute_routing",
        lambda self, hidden_states, router_logits, indices_type, mask: None,
    )
    words = "_compute_routing takes mask, which the plugin does not know"
    build(config_for(tiny["m3"], "--plugin", "minimax"))
    assert who_runs(status()) == all_but("router", "gate")
    assert words in status()[0][3]
    with pytest.raises(PluginError, match=words):
        build(config_for(tiny["m2"], "--plugin", "minimax:router"))


@pytest.mark.parametrize("name", ["e_score_correction_bias", "routed_scaling_factor", "shared_expert_weight"])
def test_a_renamed_setting_of_the_router_gets_no_default(tiny, status, monkeypatch, name):
    def renamed(original, router, *args, **kwargs):
        original(router, *args, **kwargs)
        delattr(router, name)

    monkeypatch.setattr(targets.BIAS_ROUTER.get(), "routing_method_type", None)
    with Target(f"{targets.BIAS_ROUTER.path}.__init__").wrapped(renamed):
        monkeypatch.setenv(options.DISABLE_VARIABLE, "experts")
        assert ours_in(build(config_for(tiny["m2"], "--plugin", "minimax"))) == []
    assert status()[0] == ("router", "engine", "-", f"FusedTopKBiasRouter.{name} is missing")


def test_the_variable_wins_over_the_flag_in_workers_that_do_not_inherit_it(tiny, status, monkeypatch):
    with monkeypatch.context() as launcher:
        launcher.setenv(options.DISABLE_VARIABLE, "all,swiglu")
        everything = config_for(tiny["m3"], "--plugin", EVERY_PART)
        launcher.setenv(options.DISABLE_VARIABLE, "Indexer, router")
        some = config_for(tiny["m3"], "--plugin", "minimax")
    assert some.additional_config["minimax_plugin_disable"] == ["router", "indexer"]  # So it keys the caches.
    assert ours_in(build(everything)) == []
    assert status() == [(part, "engine", "-", "switched off by MINIMAX_PLUGIN_DISABLE") for part in M3_PARTS]


def test_a_rollback_keeps_the_activation_right_and_says_so(tiny, status, monkeypatch):
    monkeypatch.setenv(options.DISABLE_VARIABLE, "all")
    model = build(config_for(tiny["m3"], "--plugin", "minimax"))
    experts = [module.routed_experts for module in model.modules() if hasattr(module, "routed_experts")]
    assert ours_in(model) == [layer.quant_method for layer in experts] != []
    assert who_runs(status()) == all_but("router", "indexer", "attention", "gate", "experts")
    assert status()[1][3].endswith(
        "kept by MINIMAX_PLUGIN_DISABLE=all, since the engine alone can answer wrongly"
    )
    assert status()[-1][:2] == ("probe", "confirmed")


def test_ranks_meet_before_the_weights_load_and_agree_once_the_caches_are_bound(tiny, monkeypatch):
    worker, seen = BuildingWorker(config_for(tiny["m3"], "--plugin", "minimax"), 0, 0, ""), []

    def exchange(step, facts, *_):
        seen.append(
            (
                step,
                hasattr(worker, "model"),
                hasattr(worker, "cache"),
                facts.get("who runs attention in layer 2"),
            )
        )
        return []

    monkeypatch.setattr(ranks, "_exchange", exchange)
    with as_if_on_cuda():
        worker.load_model()
    worker.initialize_from_config(None)
    assert seen == [("meet", False, False, None), ("agree", True, True, "the plugin")]


def test_an_unwritable_status_folder_does_not_stop_the_start(tiny, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(tmp_path / "file" / "status"))
    worker = IdleWorker(config_for(tiny["m2"], "--plugin", "minimax"), 0, 0, "")
    worker.load_model()
    assert worker.loaded


def test_an_mtp_draft_has_its_own_rows(tiny, tmp_path, status):
    folder = shutil.copytree(tiny["m3"], tmp_path / "m3")
    add_mtp(folder)
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    worker = start(config_for(folder, "--plugin", EVERY_PART, "--speculative-config", speculation))
    assert [row[1:3] for row in status()[:5]] == [("plugin", each) for each in ("1-2", "0-2", *["1-2"] * 3)]
    assert [row[1:3] for row in status(of_the_draft=True)] == [("plugin", "0")] * 6 + [("confirmed", "0")] * 2
    assert len(ours_in(worker.draft)) == len(ours_in(worker.model)) // 2


@pytest.mark.parametrize(("stage", "stops"), [((0, 1), False), ((1, 3), True)])
def test_a_stage_that_reaches_no_hook_stops_if_it_has_such_layers(tiny, monkeypatch, stage, stops):
    config = config_for(tiny["m3"], "--plugin", "minimax:router,indexer")
    monkeypatch.setattr(config.parallel_config, "pipeline_parallel_size", 2)
    monkeypatch.setattr(
        type(config.model_config), "get_layers_start_end_indices", lambda self, parallel_config: stage
    )
    worker = IdleWorker(config, 0, 0, "")
    with as_if_on_cuda():
        if stops:
            with pytest.raises(PluginError, match="without reaching the hook for router"):
                worker.load_model()
        else:
            worker.load_model()
    assert worker.loaded


def with_sparse_keys(tiny, tmp_path, **keys):
    def edit(config):
        config["text_config"]["sparse_attention_config"].update(keys)

    return config_for(edited(tiny["m3"], tmp_path / "m3", edit), "--plugin", "minimax")


def test_initial_blocks_bring_the_indexer_to_a_gpu_where_it_lost(tiny, tmp_path, status, tuned_as):
    tuned_as(hopper=False, parts={"vllm m3 indexer": []})
    build(with_sparse_keys(tiny, tmp_path, sparse_init_block=1))
    assert [row[0] for row in status() if row[1] == "plugin"] == ["router", "swiglu", "indexer", "attention"]


@pytest.mark.window
def test_the_checkpoints_initial_blocks_are_chosen(tiny, tmp_path, status):
    model = build(with_sparse_keys(tiny, tmp_path, sparse_init_block=1))
    forward = model.model.layers[1].self_attn.indexer.impl.forward
    assert inspect.getclosurevars(forward).nonlocals["selection"] == (16, 1, 1)
    assert ("the first 1 always, as the checkpoint asks" in status()[2][3]) != compat.BEFORE_0_34


def test_scores_that_vllm_ignores_are_named(tiny, tmp_path, status):
    build(with_sparse_keys(tiny, tmp_path, sparse_score_type="lse"))
    assert status()[2] == (
        "indexer",
        "engine",
        "1-2",
        "the checkpoint asks for 'lse' scores; vLLM takes the max",
    )


def with_new_layer_types(tiny, monkeypatch):
    """`layer_types` as transformers 5.27 saves them, in a release that is not refused for them."""
    monkeypatch.setitem(vars(compat.VLLM), "version", "0.36.0")
    config = config_for(tiny["m3"], "--plugin", "minimax", "--load-format", "dummy")
    config.model_config.hf_text_config.layer_types = ["full_attention", *["indexed_attention"] * 2]
    return config


def test_sparse_layers_that_vllm_would_build_dense_stop_the_start(tiny, monkeypatch):
    monkeypatch.setitem(vars(compat.VLLM), "version", "0.35.0")
    config = config_for(tiny["m3"], "--plugin", "minimax")
    config.model_config.hf_text_config.layer_types = ["full_attention", *["indexed_attention"] * 2]
    with as_if_on_cuda(), pytest.raises(PluginError, match="vLLM builds no sparse layer"):
        IdleWorker(config, 0, 0, "").load_model()


def test_sparse_layers_that_vllm_did_build_dense_stop_the_start(tiny, monkeypatch):
    known_words = "vllm.models.minimax_m3.nvidia.model.SPARSE_LAYER_TYPES"
    monkeypatch.setattr(known_words, ("minimax_m3_sparse",), raising=False)
    with pytest.raises(PluginError, match="vLLM built them with dense"):
        start(with_new_layer_types(tiny, monkeypatch))


def test_a_stage_with_no_sparse_layer_starts(tiny, status, monkeypatch):
    config = with_new_layer_types(tiny, monkeypatch)
    monkeypatch.setattr("vllm.distributed.utils.get_pp_indices", lambda *_: (0, 1))
    monkeypatch.setattr(config.parallel_config, "pipeline_parallel_size", 2)
    start(config)
    assert ("indexer", "nothing", "-", "this worker holds no such layer") in status()


@pytest.mark.window
def test_each_micro_batch_has_its_scratch_reserved(tiny, monkeypatch):
    config = config_for(tiny["m3"], "--plugin", "minimax:indexer")
    monkeypatch.setattr(config.parallel_config, "enable_dbo", True)
    profile(build(config).model.layers[1].self_attn)
    assert [len(each) for each in targets.WORKSPACE.get()()._current_workspaces] == [512 * 4 * 64 * 4] * 2


def test_m2_keeps_its_router_with_the_monokernel_flag(tiny, status):
    config = config_for(tiny["m2"], "--plugin", "minimax", "--monokernel")
    assert config.additional_config["decode_backend"] == "latency_specialized"
    build(config)
    assert who_runs(status())["router"] == "plugin"


def test_the_reason_for_a_fused_router_under_dp():
    runner = SimpleNamespace(is_monolithic=True, moe_config=mock.Mock(dp_size=2))
    assert router.unsupported_reason(runner).endswith("or under DP takes vLLM's router for some steps")


def test_the_tiny_m3s_vision_tower_splits_over_eight_ranks(tiny):
    from vllm.models.minimax_m3.common import vision_tower

    vision = json.loads((tiny["m3"] / "config.json").read_text())["vision_config"]
    config = config_for(tiny["m3"])
    build(config)  # It sets up the process groups.
    with (
        targets.CURRENT_CONFIG.get()(config),
        mock.patch.object(
            vision_tower.parallel_state, "get_tensor_model_parallel_world_size", return_value=8
        ),
        mock.patch.object(vision_tower, "is_vit_use_data_parallel", return_value=False),
    ):
        layer = vision_tower.MiniMaxVLAttention(vision["hidden_size"], vision["num_attention_heads"])
    assert layer.num_heads_per_partition == 1
