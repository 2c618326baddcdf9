"""Ranks in processes of their own, in a real process group."""

import logging
import multiprocessing
import os
from unittest import mock

import pytest
import torch
from torch import distributed

from minimax_plugin import tuning
from minimax_plugin.common.settings import Routing
from minimax_plugin.engines.core import options, ranks
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Engine, PluginError
from minimax_plugin.engines.core.publishing import publish
from minimax_plugin.engines.core.report import Report
from minimax_plugin.ops import selftest

ENGINE = Engine("Pytest", "pytest", ())
TEST = selftest.Route(torch.device("cpu"), Routing(4, "sigmoid", True, 1.0, 0, 1.0, torch.int32), 128)


def start(choice=Choice(), outcome=selftest.Outcome(0.0), layers=(1, 2), dropped=False, gpu=None):  # noqa: B008
    tuned = tuning.shipped(gpu) if gpu else tuning.shipped()
    report = Report(ENGINE, choice, "m3", tuned=tuned)  # A forked process cannot ask CUDA.
    if ranks.compare_before_load(report):
        with mock.patch.multiple(selftest.Route, runs_kernels=True, run=lambda _: outcome):
            for layer in layers if report.passes("router", layers, TEST) else ():
                report.installed("router", layer, "sigmoid")
        with report.drop_on_mismatch("indexer"):
            ENGINE.read(report, "gone" if dropped else "family")
        publish(report, logging.getLogger("test"))
        ranks.compare_after_load(report)


def another_version():
    with mock.patch("importlib.metadata.version", return_value="9.9"):
        start()


def another_tuned_file():
    with mock.patch.dict(tuning.shipped().values.tiles, {"attention": (64, 4, 2)}):
        start()


def switched_off():
    os.environ[options.DISABLE_VARIABLE] = "all,swiglu"
    start()


def _rank(rank, count, store, work, said):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
    try:
        work()
        said.put((rank, None))
    except PluginError as error:
        said.put((rank, str(error)))
    distributed.barrier()  # The engine's own collectives are still in step.


@pytest.fixture
def errors(tmp_path):
    """What each rank stops with, given what each does."""

    def run(*works):
        context = multiprocessing.get_context("fork")
        said = context.Queue()
        processes = [
            context.Process(
                target=_rank, args=[rank, len(works), tmp_path / "store", work, said], daemon=True
            )
            for rank, work in enumerate(works)
        ]
        for process in processes:
            process.start()
        found = dict(said.get(timeout=120) for _ in processes)
        for process in processes:
            process.join(120)
        assert [process.exitcode for process in processes] == [0] * len(works)
        return [found[rank] for rank in range(len(works))]

    return run


def test_ranks_that_are_alike_start_and_can_start_again(errors):
    def twice():
        start()
        start(Choice(("router",)))

    assert errors(twice, twice, twice) == [None] * 3


def test_ranks_with_different_tuned_files_do_not_start(errors):
    (error,) = set(errors(start, another_tuned_file, start))
    assert "differ in the checksum of the tuned file" in error
    assert f"for rank 1 on {os.uname().nodename}, but {tuning.shipped().checksum} for ranks 0,2" in error


def test_two_kinds_of_gpu_serve_together_each_with_its_own_file(errors):
    assert tuning.shipped("NVIDIA H200").checksum != tuning.shipped().checksum
    assert errors(start, lambda: start(gpu="NVIDIA H200")) == [None] * 2


def test_stages_hold_other_layers(errors):
    assert (
        errors(lambda: start(layers=()), lambda: start(layers=(1,)), lambda: start(layers=(2,))) == [None] * 3
    )


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (another_version, "the plugin's version: 9.9 for rank 1"),
        (lambda: start(Choice(("router",))), "the parts that are switched on: router for rank 1"),
        (lambda: start(outcome=selftest.Outcome(0.0, "it differs")), f"router ({TEST}): failed for rank 1"),
        (
            lambda: start(outcome=selftest.Outcome(0.0, checksum=255)),
            f"results ({TEST}): 000000ff for rank 1",
        ),
        (lambda: start(dropped=True), "the hooks of indexer: not matched for rank 1"),
    ],
    ids=["version", "parts", "self-test", "bits", "hooks"],
)
def test_every_rank_names_the_odd_one(errors, odd, words):
    (error,) = set(errors(start, odd, start))
    assert f"{words} on {os.uname().nodename}, but" in error
    assert "for ranks 0,2." in error


def test_a_rank_without_the_plugin_is_named(errors, monkeypatch):
    monkeypatch.setenv(options.TIMEOUT_VARIABLE, "1")
    stock, ours = errors(lambda: None, start)
    assert stock is None
    assert "heard nothing from rank 0 in 1 s. Every node needs the package and --plugin" in ours


def test_a_rank_that_is_switched_off_stops_only_those_that_are_not(errors):
    first, second, off = errors(start, start, switched_off)
    assert (first == second, "none for rank 2" in first, off) == (True, True, None)


def test_a_rank_that_is_switched_off_may_serve_beside_one_without_the_plugin(errors):
    assert errors(switched_off, lambda: None) == [None, None]


def test_a_torch_without_the_store_stops_only_ranks_that_must_compare(errors, monkeypatch):
    monkeypatch.delattr(distributed.ProcessGroup, "get_group_store")
    on, off = errors(start, switched_off)
    assert ("cannot compare its ranks" in on, "get_group_store" in on, off) == (True, True, None)
