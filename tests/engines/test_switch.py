import argparse

import pytest

from minimax_plugin.engines.core import options
from minimax_plugin.engines.core.parts import PARTS


@pytest.mark.parametrize(
    ("text", "parts", "named"),
    [
        ("minimax", ("router", "swiglu", "indexer", "attention", "gate", "experts"), False),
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
        ("minimax:", "router, swiglu, indexer, attention, gate, experts, topk"),
        (
            "minimax:router,norm",
            "unknown part 'norm' .* router, swiglu, indexer, attention, gate, experts, topk",
        ),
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
    with pytest.raises(ValueError, match="MINIMAX_PLUGIN_SCRATCH_MIB must be a valid integer"):
        options.scratch_limit()


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        ("", ()),
        ("0", ()),
        ("1", ("router", "indexer", "attention", "gate", "experts", "topk")),
        (" All", ("router", "indexer", "attention", "gate", "experts", "topk")),
        ("all, swiglu", tuple(PARTS)),
        ("indexer, router", ("router", "indexer")),
    ],
)
def test_the_variable_that_switches_parts_off(monkeypatch, value, parts):
    monkeypatch.setenv("MINIMAX_PLUGIN_DISABLE", value)
    assert options.disabled() == parts


@pytest.mark.parametrize(
    ("name", "read", "words"),
    [
        ("DISABLE", options.disabled, "must be 1, all, 0 or a list of parts: unknown part 'rooter'"),
        ("RANK_TIMEOUT", options.rank_timeout, "must be a valid integer"),
    ],
)
def test_a_mistyped_variable_is_named(monkeypatch, name, read, words):
    monkeypatch.setenv(f"MINIMAX_PLUGIN_{name}", "rooter")
    with pytest.raises(ValueError, match=f"MINIMAX_PLUGIN_{name} {words}"):
        read()


def test_the_flag_can_be_added_twice_through_argparses_public_methods():
    parser = argparse.ArgumentParser()
    for _ in range(2):
        options.add_flag(argparse.Namespace(add_argument=parser.add_argument))
    assert parser.format_usage().count("--plugin") == 1
    assert options.from_arguments(parser.parse_args(["--plugin", "minimax"])) == options.Choice()
    assert vars(parser.parse_args([])) == {}
