"""The gate in vLLM's real MoE layers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.forward_context import override_forward_context

from minimax_plugin import reference
from minimax_plugin.engines.core.patching import PluginError

from ... import sabotage
from ...inputs import seeded
from .support import DEVICE, MOE, build, config_for

pytestmark = pytest.mark.window
NAMED = "minimax:router,gate"


def gate_row(status):
    return next(row[1:] for row in status() if row[0] == "gate")


@pytest.mark.parametrize(("family", "top_k", "scale"), [("m2", 8, 1.0), ("m3", 4, 2.0)])
def test_the_layer_routes_by_its_weight_as_it_is_now(tiny, status, family, top_k, scale):
    config = config_for(tiny[family], "--plugin", NAMED)
    moe = build(config).model.layers[1].block_sparse_moe
    assert gate_row(status)[::2] == ("plugin", "float32 weights, fused with the router")
    assert 1 in config.additional_config["minimax_plugin_gate"]  # It keys the cache of compiled models.
    seeded(0)
    hidden, padding = torch.randn(3, 256, device=DEVICE).bfloat16(), torch.arange(3, device=DEVICE) == 2
    chosen = []

    def experts(hidden_states, router_logits):
        padded = torch.nn.functional.pad(hidden_states, (0, 128), value=9)
        chosen.append(moe.experts.router.select_experts(padded, router_logits, torch.int64))
        return hidden_states

    for update in (
        lambda weight: None,
        lambda weight: weight.data.neg_(),
        lambda weight: weight.set_(weight.flip(0)),
    ):
        with torch.no_grad(), mock.patch.object(moe.experts, "forward", experts):
            update(moe.gate.weight)
            with override_forward_context(SimpleNamespace(is_padding=padding)):
                moe(hidden)
        options = {"bias": moe.e_score_correction_bias.data, "scale": scale, "padding": padding}
        expected = reference.gate_route(hidden, moe.gate.weight.data, top_k, ids_dtype=torch.int64, **options)
        torch.testing.assert_close(chosen[-1], expected)
    assert not torch.equal(chosen[0][1], chosen[1][1])


def test_the_plain_flag_leaves_it_to_vllm(tiny, status):
    moe = build(config_for(tiny["m2"], "--plugin", "minimax")).model.layers[0].block_sparse_moe
    assert (status()[0][1], gate_row(status)[0], "forward" in vars(moe.gate)) == ("plugin", "engine", False)
    assert "name the part" in gate_row(status)[2]


@pytest.mark.parametrize(
    ("name", "words"),
    [("do_naive_dispatch_combine", "gate.*the ranks gather"), ("is_monolithic", ".*routes for itself")],
)
def test_it_is_refused_where_the_logits_are_needed(tiny, monkeypatch, name, words):
    monkeypatch.setattr(f"{MOE}.runner.moe_runner.MoERunner.{name}", True)
    with pytest.raises(PluginError, match=f"cannot install {words}"):
        build(config_for(tiny["m2"], "--plugin", NAMED))


def test_it_needs_the_router(tiny):
    with pytest.raises(PluginError, match=r"cannot install gate.*fused with our router"):
        build(config_for(tiny["m2"], "--plugin", "minimax:gate"))


def test_a_gate_that_fails_its_self_test_stops_the_start(tiny, self_tests):
    with sabotage.wrong("gate"), pytest.raises(PluginError, match=r"cannot install gate.*self-test failed"):
        build(config_for(tiny["m2"], "--plugin", NAMED))
