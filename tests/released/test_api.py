"""The Python names, signatures and examples. A later release may add optional arguments."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import minimax_plugin
from minimax_plugin import BlockIds, Layout, reference, resolve_swiglu

from ..attention_inputs import assert_close, make_attention
from ..inputs import seeded, small_integers

ROUTE_SETTINGS = (
    "scoring_func='sigmoid', renormalize=True, scale=1.0, shared_experts=0, shared_weight=1.0, "
    "ids_dtype=torch.int32"
)
ROUTE_TENSORS = "bias=None, padding=None, real_rows=None"
BATCH = "table_rows=None, slot_table=False, max_query_len=None, max_seq_len=None"
SELECTION = "layout, top_k=16, init_blocks=0, local_blocks=1"
SCALES = "scale=None, k_scale=1.0, v_scale=1.0"
BUFFERS = "out=None, scratch=None"
OPERATIONS = {
    "topk": "scores, k, *, starts=None, ends=None, out=None",
    "route": f"logits, top_k, *, {ROUTE_SETTINGS}, {ROUTE_TENSORS}",
    "gate_route": f"hidden, weight, top_k, *, logits=None, {ROUTE_SETTINGS}, {ROUTE_TENSORS}",
    "select_blocks": (
        f"query, key_pages, block_table, seq_lens, query_start, *, {SELECTION}, {BUFFERS}, {BATCH}"
    ),
    "sparse_attention": (
        "query, key_pages, value_pages, blocks, block_table, seq_lens, query_start, "
        f"*, {SCALES}, {BUFFERS}, {BATCH}"
    ),
    "swiglu_oai": "x, params, *, interleaved=False",
}
SIGNATURES = {
    **{f":{name}": signature for name, signature in OPERATIONS.items()},
    **{f".reference:{name}": signature for name, signature in OPERATIONS.items()},
    ":Requests": f"block_table, seq_lens, query_start, {BATCH}",
    ":SelectBlocksPlan": f"requests, *, {SELECTION}",
    ":SelectBlocksPlan.run": f"self, query, key_pages, *, {BUFFERS}",
    ":SparseAttentionPlan": "requests",
    ":SparseAttentionPlan.run": f"self, query, key_pages, value_pages, blocks, *, {SCALES}, {BUFFERS}",
    ":RoutePlan": f"top_k, *, {ROUTE_SETTINGS}",
    ":RoutePlan.run": f"self, logits, *, {ROUTE_TENSORS}",
    ":GateRoutePlan": f"top_k, *, {ROUTE_SETTINGS}",
    ":GateRoutePlan.run": f"self, hidden, weight, *, logits=None, {ROUTE_TENSORS}, early_weight=False",
    ":BlockIds": "tensor, layout",
    ":BlockIds.view": "self, layout",
    ":BlockIds.validate": "self",
    ":resolve_swiglu": "quant, model",
    ":load_config": "path",
    ".ops.topk:warm_topk": "dtype, k, device",
    ".tools.tiny:write_tiny": "family, folder, *, experts='bf16'",
    ".engines.transformers:apply": "model, plugin='minimax'",
}
EXAMPLES = dict(
    re.findall(
        r"## (\w+)\n\n```python\n(.*?)```", Path(__file__).with_name("examples.md").read_text("utf-8"), re.S
    )
)


def positional(signature):
    return [each for each in signature.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_documented_call_still_binds_with_the_same_defaults(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None", {"torch": torch}))
    now = inspect.signature(pkgutil.resolve_name(f"minimax_plugin{name}"))
    for before, after in zip(positional(released), positional(now)[: len(positional(released))], strict=True):
        assert before.name == after.name
    now.bind(**dict.fromkeys(released.parameters))
    for each in now.parameters.values():
        if each.name in released.parameters:
            assert each.default == released.parameters[each.name].default, each.name


def test_the_names_are_exported():
    names = {name[1:].partition(".")[0] for name in SIGNATURES if name[0] == ":"}
    assert {*names, "Layout"} <= {*minimax_plugin.__all__}


def test_the_swiglu_fields_and_warning():
    warning = pkgutil.resolve_name("minimax_plugin.swiglu:SwigluConflictWarning")
    with pytest.warns(warning):
        params = resolve_swiglu({"gemm1_alpha": 2}, {"swiglu_alpha": 1.702, "swiglu_limit": 7})
    assert (params.alpha, params.beta, params.clamp) == (2, 1, 7)
    assert params.source == {"alpha": "quant", "beta": "default", "clamp": "model"}


def run_example(title, **variables):
    """Returns the example's variables. It finds the package's names, as the docs say."""
    variables |= {name: getattr(minimax_plugin, name) for name in minimax_plugin.__all__}
    exec(EXAMPLES[title], variables)
    return variables


def test_the_example_of_plans(device):
    seeded(0)
    batch = make_attention([(1, 2200), (1, 130)], device, group=2)
    index = {
        "index_query": small_integers(2, 1, 32),
        "index_pages": small_integers(len(batch.key_pages), 128, 32),
    }
    index = {name: each.to(device, torch.bfloat16) for name, each in index.items()}
    logits, bias = torch.randn(2, 32, device=device), torch.randn(32, device=device)
    got = run_example("Plans", **vars(batch), **index, logits=logits, bias=bias)

    requests = (batch.block_table, batch.seq_lens, batch.query_start)
    blocks = reference.select_blocks(*index.values(), *requests, layout=Layout.TOKEN_MAJOR)
    assert torch.equal(got["blocks"].view(Layout.TOKEN_MAJOR), blocks.view(Layout.TOKEN_MAJOR))
    assert_close(got["result"], batch.but(ids=blocks.view(Layout.TOKEN_MAJOR)).exact())
    torch.testing.assert_close((got["weights"], got["ids"]), reference.route(logits, 4, bias=bias, scale=2.0))


@pytest.mark.parametrize("family", ["m2", "m3"])
def test_the_example_of_load_config(tiny, family):
    settings = run_example("load_config", path=tiny[family])["settings"]
    assert (settings.family, settings.quantization) == (family, None)
    assert all((settings.layers, settings.max_context, settings.routing))
    assert (settings.swiglu is None, settings.indexer is None) == (family == "m2",) * 2


def test_the_example_of_transformers(tiny, capsys):
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tiny["m2"])
    assert run_example("transformers", model=model)["model"] is model
    assert re.search(r"router +plugin +0-1", capsys.readouterr().out)


def test_the_example_of_layouts():
    buffer = torch.tensor([[[0, 2, -1], [1, 2, 3]]], dtype=torch.int32)
    got = run_example("Layout", buffer=buffer)
    assert isinstance(got["blocks"], BlockIds)
    assert (got["by_head"].shape, got["by_head"].data_ptr()) == ((2, 1, 3), buffer.data_ptr())
