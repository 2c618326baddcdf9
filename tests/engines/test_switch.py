import pytest

from minimax_plugin.engines import switch


@pytest.mark.parametrize(
    ("text", "parts", "named"),
    [
        ("minimax", ("router", "swiglu", "indexer"), False),
        (" MiniMax: swiglu, router,router", ("router", "swiglu"), True),
        ("minimax:topk", ("topk",), True),
    ],
)
def test_parse(text, parts, named):
    choice = switch.parse(text)
    assert (choice.parts, bool(choice.named)) == (parts, named)
    assert switch.parse(str(choice)) == choice


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "the only one is 'minimax'"),
        ("router", "the only one is 'minimax'"),
        ("minimax:", "router, swiglu, indexer, topk"),
        ("minimax:router,attention", "unknown part 'attention' .* router, swiglu, indexer, topk"),
    ],
)
def test_unknown_names_list_the_right_ones(text, words):
    with pytest.raises(ValueError, match=words):
        switch.parse(text)


@pytest.mark.parametrize(
    ("value", "expected"), [("", None), ("0", None), ("1", ()), ("minimax:router", ("router",))]
)
def test_the_variable(monkeypatch, value, expected):
    monkeypatch.setenv("MINIMAX_PLUGIN", value)
    assert switch.from_environment() == (None if expected is None else switch.Choice(expected))


def test_the_scratch_limit(monkeypatch):
    assert switch.scratch_limit() == 256 * 2**20
    monkeypatch.setenv("MINIMAX_PLUGIN_SCRATCH_MIB", "64")
    assert switch.scratch_limit() == 64 * 2**20
    monkeypatch.setenv("MINIMAX_PLUGIN_SCRATCH_MIB", "1G")
    with pytest.raises(ValueError, match="MINIMAX_PLUGIN_SCRATCH_MIB must be a number"):
        switch.scratch_limit()
