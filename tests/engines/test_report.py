import logging

import pytest

from minimax_plugin.engines.core.install import Installation
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Engine, PluginError
from minimax_plugin.engines.core.publishing import publish
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.core.table import Row

ADAPTER = "minimax_plugin.engines.transformers"
ENGINE = Engine("Pytest", "pytest", ("1.0",))


def test_the_table_is_a_warning_when_a_part_falls_back(caplog):
    report = Report(ENGINE, Choice(), "m3")
    for layer in (3, 4, 5, 9):
        report.installed("router", layer, "sigmoid")
    report.fell_back("indexer", [3], "too wide")
    publish(report, logging.getLogger("test"))
    notice, table = caplog.messages
    assert "is untested" in notice
    assert table.splitlines()[1:] == [
        "  part       runs     layers  detail",
        "  router     plugin   3-5,9   sigmoid",
        "  swiglu     nothing  -       this worker holds no such layer",
        "  indexer    engine   3       too wide",
        "  attention  nothing  -       this worker holds no such layer",
        "  gate       engine   -       for M3, ours is slower in some batches; name the part to run it",
        "  experts    nothing  -       this worker holds no such layer",
    ]


@pytest.mark.parametrize(
    ("family", "named", "wanted"), [("m2", (), True), ("m3", (), False), ("m3", ("router", "gate"), True)]
)
def test_m3s_gate_waits_to_be_named_and_that_is_no_warning(caplog, family, named, wanted):
    report = Report(ENGINE, Choice(named), family)
    assert ("gate" in report.wanted) == wanted
    for part in report.wanted:
        report.installed(part, 1, "")
    with caplog.at_level(logging.INFO):
        publish(report, logging.getLogger("test"))
    assert (caplog.records[-1].levelname, "  gate" in caplog.messages[-1]) == ("INFO", True)


@pytest.mark.parametrize(
    ("part", "family", "words"),
    [
        ("swiglu", "m2", "M2 has none"),
        ("router", None, "not MiniMax"),
        ("topk", "m3", "M3 has no token indexer"),
    ],
)
def test_a_named_part_that_cannot_apply_stops_the_start(part, family, words):
    with pytest.raises(PluginError, match=f"cannot install {part}.*{words}"):
        Report(ENGINE, Choice((part,)), family)


def test_a_hook_that_was_never_reached_is_shown_or_if_named_stops_the_start():
    plain, named = Report(ENGINE, Choice(), "m2"), Report(ENGINE, Choice(("router",)), "m2")
    Installation(ADAPTER, None, named).finish(local_parts=["swiglu"])
    with pytest.raises(PluginError, match="without reaching the hook for router"):
        Installation(ADAPTER, None, named).finish(local_parts=["router"])
    Installation(ADAPTER, None, plain).finish(local_parts=["router"])
    assert plain.rows()[0] == Row(
        "router", "engine", "-", "the model was built without reaching the hook for router"
    )


def test_a_part_that_the_adapter_lacks_is_said_to_be_missing():
    report = Report(ENGINE, Choice(), "m2")
    Installation("tests", None, report).finish(local_parts=["router"])
    assert report.rows()[0] == Row("router", "engine", "-", "this adapter has no router")
