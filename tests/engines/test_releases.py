"""Which releases of an engine a rule holds for."""

import pytest

from minimax_plugin.engines.core.patching import Engine
from minimax_plugin.engines.swiglu_guard import rules

UNNUMBERED = ["0.1.dev7+g1234", "0.0.0.dev1", "dev", "of unknown version"]
M2 = {"model_type": "minimax_m2", "scoring_func": "sigmoid", "rotary_dim": 64, "use_qk_norm": True}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("version", ["0.36.0", "0.37.0rc1", "1.0.2", "12.0", *UNNUMBERED])
def test_a_rule_holds_for_later_releases_and_for_source_builds(engine, version):
    (problem,) = rules.misreadings(engine, version, M2)
    assert "lacks use_routing_bias" in problem.what


@pytest.mark.parametrize(
    ("version", "refused"),
    [("0.34.0", True), ("0.35.2+cu130", True), ("0.36.0rc1", False), ("0.37", False), ("0.1.dev7", False)],
)
def test_a_rule_ends_at_the_release_that_fixes_the_fault(version, refused):
    config = {"model_type": "minimax_m3_vl", "text_config": {"layer_types": ["indexed_attention"]}}
    assert bool(list(rules.misreadings("vllm", version, config))) == refused


@pytest.mark.parametrize(
    ("version", "older"), [("0.33.0", True), ("0.34", False), *((each, False) for each in UNNUMBERED)]
)
def test_a_source_build_is_not_taken_for_an_old_release(version, older):
    engine = Engine("vLLM", "vllm", ())
    vars(engine)["version"] = version
    assert engine.before("0.34.0") == older
