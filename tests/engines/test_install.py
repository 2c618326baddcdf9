"""Falling back part by part, in an adapter of the tests' own."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import pytest

from minimax_plugin.engines.core import install, options
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Engine, PluginError, Target
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.core.table import Row

ENGINE = Engine("Pytest", "pytest", ("1.0",))
BUILD = Target(f"{__name__}:build_layer", "built")
STEPS = ("before_load", "before the layer", "after the layer", "after_load", "finish")


def build_layer(built):
    built.append(object())
    return built[-1]


def installer(part, failing_at, fail):
    def reach(step):
        if step == failing_at:
            fail()

    class Installer(install.BaseInstaller):
        def before_load(self):
            reach("before_load")
            return {BUILD: self.build}

        def build(self, original, built):
            reach("before the layer")
            layer = original(built)
            reach("after the layer")
            return layer

        def after_load(self):
            reach("after_load")

        def finish(self):
            reach("finish")
            self.report.installed(part, 0, "ours")

    return Installer


@pytest.fixture
def start(monkeypatch):
    def start(report, failing_at=None, fail=lambda: ENGINE.read(object(), "bias")):
        for part, step in (("router", failing_at), ("swiglu", None)):
            module = SimpleNamespace(Installer=installer(part, step, fail), __spec__=ModuleSpec(part, None))
            monkeypatch.setitem(sys.modules, f"tests.{part}", module)
        built, returned = [], []
        installation = install.Installation("tests", None, report)
        installation.load(lambda: returned.append(BUILD.get()(built)))
        assert (len(built), returned) == (1, built)
        installation.finish(local_parts=())
        return [(row.runs, row.detail) for row in report.rows()[:2]]

    return start


@pytest.mark.parametrize("step", STEPS)
def test_a_missing_name_costs_only_its_part_unless_that_is_named(start, step):
    rows = start(Report(ENGINE, Choice(), "m3"), step)
    assert rows == [("engine", "object.bias is missing"), ("plugin", "ours")]
    with pytest.raises(PluginError, match=r"cannot run in Pytest .*object\.bias is missing"):
        start(Report(ENGINE, Choice(("router", "swiglu")), "m3"), step)


@pytest.mark.parametrize("step", STEPS)
def test_a_refusal_stops_a_target_and_never_its_draft(start, step):
    def refuse():
        raise PluginError("it would talk nonsense")

    with pytest.raises(PluginError, match="nonsense"):
        start(Report(ENGINE, Choice(), "m3"), step, refuse)
    named = Choice(("router", "swiglu"))
    draft = Report(ENGINE, named, "m3", target=Report(ENGINE, named, "m3"))
    assert start(draft, step, refuse) == [("engine", "it would talk nonsense"), ("plugin", "ours")]


def test_the_variable_switches_off_even_a_named_part(start, monkeypatch):
    monkeypatch.setenv(options.DISABLE_VARIABLE, "router,topk")
    rows = start(Report(ENGINE, Choice(("router", "swiglu", "topk")), "m3"), "before_load")
    assert rows == [("engine", "switched off by MINIMAX_PLUGIN_DISABLE"), ("plugin", "ours")]


class Installer(install.BaseInstaller):
    part = "router"


@pytest.mark.parametrize(
    ("reason", "failure", "steps", "row"),
    [
        (None, None, ["self-test", "patch"], ("plugin", "1-2", "ours")),
        (None, "it is off", ["self-test"], ("engine", "1-2", "its self-test failed: it is off")),
        ("too wide", None, [], ("engine", "1-2", "too wide")),
    ],
)
def test_layers_are_patched_only_after_their_self_test_has_passed(reason, failure, steps, row):
    report, taken = Report(ENGINE, Choice(), "m3"), []
    test = mock.Mock(run=lambda: taken.append("self-test") or SimpleNamespace(failure=failure))
    replacement = install.Replacement("ours", lambda: taken.append("patch"), [test])
    Installer(None, report).install([1, 2], reason or replacement)
    assert (taken, report.rows()[0]) == (steps, Row("router", *row))
