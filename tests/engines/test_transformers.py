"""The adapter in transformers' real models. Fewer chosen blocks let a short prompt test the indexer."""

import logging
from unittest import mock

import pytest
import torch

from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.transformers import apply, attention, indexer, targets

from ..inputs import seeded

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("reference_device")
TOKENS = 700


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def load(tiny):
    def load(family, dtype=torch.float32):
        config = transformers.AutoConfig.from_pretrained(tiny[family])
        config.get_text_config().index_topk_blocks = 3
        loader = (
            transformers.AutoModelForCausalLM if family == "m2" else transformers.AutoModelForImageTextToText
        )
        model, loading = loader.from_pretrained(
            tiny[family], config=config, dtype=dtype, output_loading_info=True
        )
        assert not any(loading.values())
        return model

    return load


def prompts(rows=1):
    seeded(0)
    return torch.randint(5, 512, (rows, TOKENS))


def distance(ours, theirs):
    return (ours.logits - theirs.logits).abs().mean().item()


@pytest.mark.parametrize(("family", "parts"), [("m2", ["router"]), ("m3", ["router", "swiglu", "indexer"])])
def test_it_computes_what_the_reference_model_does(load, family, parts):
    model = load(family)
    expected = model(prompts())
    assert apply(apply(model)) is model
    assert [row.part for row in model.minimax_report.rows() if row.runs == "plugin"] == parts
    assert distance(model(prompts()), expected) < 2e-3


def test_the_output_depends_on_each_choice(load, monkeypatch):
    model = load("m3")
    expected, text = model(prompts()), model.config.text_config
    for key, wrong in (("swiglu_beta", 0.0), ("swiglu_limit", 1e9), ("scoring_func", "softmax")):
        with monkeypatch.context() as patch:
            patch.setattr(text, key, wrong, raising=False)
            assert distance(apply(model)(prompts()), expected) > 0.03, key
    select = indexer._select
    monkeypatch.setattr(indexer, "_select", lambda module, query, *rest: select(module, -query, *rest))
    assert distance(apply(model)(prompts()), expected) > 0.1


def test_generation_with_a_cache_and_padding(load):
    model, tokens = load("m3"), prompts(2)
    mask = torch.ones_like(tokens)
    mask[1, :150] = 0
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tokens, **options)
    got = apply(model).generate(tokens, **options)
    assert torch.equal(got.sequences, expected.sequences)
    assert (torch.stack(got.logits) - torch.stack(expected.logits)).abs().mean() < 5e-3


@pytest.mark.parametrize("padding", [0, 150])
def test_the_attention_runs_in_a_16_bit_model_unless_the_batch_is_padded(load, monkeypatch, padding):
    if targets.INDEX_BY_MASK.problem():
        pytest.skip("this version has the older M3")
    model, tokens = load("m3", torch.float16), prompts(2)[:, :500]
    mask = torch.ones_like(tokens)
    mask[1, :padding] = 0
    options = {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tokens, **options)
    monkeypatch.setattr(attention, "sparse_attention", ours := mock.Mock(wraps=attention.sparse_attention))
    got = apply(model, "minimax:attention").generate(tokens, **options)
    assert ours.call_count == (0 if padding else 2 * 3)
    assert torch.equal(got.sequences, expected.sequences)
    assert (torch.stack(got.logits) - torch.stack(expected.logits)).abs().mean() < 2e-2


def test_another_model_is_untouched():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = apply(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)))
    assert {row.runs for row in model.minimax_report.rows()} == {"engine"}
    assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(TypeError, match="loaded transformers model"):
        apply("MiniMaxAI/MiniMax-M3")


@pytest.mark.parametrize("family", ["m2", "m3"])
def test_the_gate_gives_the_models_logits_in_fp32(load, family):
    model = load(family, torch.bfloat16)
    router = next(module for module in model.modules() if type(module).__name__ in targets.ROUTERS)
    hidden = torch.randn(1, 3, router.weight.shape[1]).bfloat16()
    apply(model, "minimax:router,gate")
    logits, _, ids = router(hidden, torch.zeros(len(router.weight)))
    torch.testing.assert_close(logits, hidden[0].float() @ router.weight.float().T)
    assert torch.equal(ids, logits.topk(router.top_k).indices)


def test_it_has_no_experts_part_and_says_so_without_a_warning(load):
    with mock.patch("minimax_plugin.engines.transformers.logger") as logger:
        apply(load("m2", torch.bfloat16))
    level, _, table = logger.log.call_args.args
    assert level == logging.INFO
    assert "experts engine - the transformers adapter has no such part" in " ".join(table.split())
    with pytest.raises(PluginError, match=r"cannot install experts.* has no such part"):
        apply(load("m2"), "minimax:experts")
