"""Servers with our expert kernels, at the batch sizes that those serve. Run with `-s` to see the figures."""

import functools

import pytest

from minimax_plugin.engines.swiglu_guard.guard import OUR_BACKEND

from . import cases
from .test_activation import SHARE, each
from .test_servers import AT_MOST, OURS, late_kernels


@pytest.fixture(scope="module")
def verdicts(recorded, checkpoints):
    @functools.cache
    def judge(name):
        from .experts import Experts
        from .record import checkpoint

        return Experts(checkpoint(name, checkpoints))

    @functools.cache
    def of(case):
        found = judge(case.checkpoint).verdicts(recorded(case))
        shown = (f"{kind}: error {error:.4f}, share {share:.2f}" for kind, (error, share) in found.items())
        print(f"\n{case.name}: {'; '.join(shown)}")
        return found

    return of


def failures(verdicts, case):
    """The kinds of batch in which the server is further from transformers than rounding explains.

    Rounding has a small share of its own, since it flips the same near ties between experts as the fault.
    """
    stock = verdicts(cases.EXPERT_NOISE_FLOORS[case.checkpoint[:2]])
    return [
        kind
        for kind, (error, share) in verdicts(case).items()
        if not (error <= AT_MOST * stock[kind].error and abs(share) < SHARE + abs(stock[kind].share))
    ]


@each([*cases.WITH_OUR_EXPERTS, *cases.FAULTY_EXPERTS])
def test_every_rank_tests_and_runs_them(recorded, case):
    record = recorded(case)
    assert len(record["status"]) == case.ranks
    for worker in record["status"]:
        (row,) = [row for row in worker["parts"] if row["part"] == "experts"]
        (test,) = [test for test in worker["self_tests"] if test["part"] == "experts"]
        print(f"\n{case.name}: {row['detail']}; tested in {test['seconds']} s")
        assert (row["runs"], test["verdict"]) == ("plugin", "passed")
        assert row["detail"].startswith(cases.WITH_OUR_EXPERTS.get(case, "fp8_block"))
        assert ("tokens or more" in row["detail"]) == (case.checkpoint == "m2_fp8_block")
        if case.checkpoint.startswith("m3"):
            probes = [row for row in worker["parts"] if row["part"] == "probe"]
            assert [row["runs"] for row in probes] == ["confirmed"] * 2
            assert probes[1]["detail"].startswith(OUR_BACKEND)
    if case.ranks == 1:  # Ranks that share a GPU have no graphs.
        assert ("Capturing CUDA graphs" if case.engine == "vllm" else "cuda graph: True") in record["log"]
    assert late_kernels(case, record) & OURS == set()


@each(cases.WITH_OUR_EXPERTS)
def test_they_are_as_close_to_transformers_as_stock(verdicts, case):
    assert failures(verdicts, case) == []


@each(cases.FAULTY_EXPERTS)
def test_a_fault_after_the_self_test_fails_the_comparison(verdicts, case):
    """In every kind of batch, which also shows that each one does reach our kernels."""
    assert failures(verdicts, case) == list(cases.EXPERT_PROMPTS)
    assert min(verdict.share for verdict in verdicts(case).values()) > 2 * SHARE
