import pytest

from minimax_plugin.engines.core import options


@pytest.mark.parametrize(
    ("text", "parts", "named"),
    [
        ("minimax", ("router", "swiglu", "indexer", "attention"), False),
        (" MiniMax: swiglu, router,router", ("router", "swiglu"), True),
        ("minimax:topk", ("topk",), True),
    ],
)
def test_parse(text, parts, named):
    choice = options.parse(text)
    assert (choice.parts, bool(choice.named)) == (parts, named)
    assert options.parse(str(choice)) == choice


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "the only one is 'minimax'"),
        ("router", "the only one is 'minimax'"),
        ("minimax:", "router, swiglu, indexer, attention, topk"),
        ("minimax:router,norm", "unknown part 'norm' .* router, swiglu, indexer, attention, topk"),
    ],
)
def test_unknown_names_list_the_right_ones(text, words):
    with pytest.raises(ValueError, match=words):
        options.parse(text)


@pytest.mark.parametrize(
    ("value", "expected"), [("", None), ("0", None), ("1", ()), ("minimax:router", ("router",))]
)
def test_the_variable(monkeypatch, value, expected):
    monkeypatch.setenv("MINIMAX_PLUGIN", value)
    assert options.from_environment() == (None if expected is None else options.Choice(expected))


def test_the_scratch_limit(monkeypatch):
    assert options.scratch_limit() == 256 * 2**20
    monkeypatch.setenv("MINIMAX_PLUGIN_SCRATCH_MIB", "64")
    assert options.scratch_limit() == 64 * 2**20
    monkeypatch.setenv("MINIMAX_PLUGIN_SCRATCH_MIB", "1G")
    with pytest.raises(ValueError, match="MINIMAX_PLUGIN_SCRATCH_MIB must be a number"):
        options.scratch_limit()
