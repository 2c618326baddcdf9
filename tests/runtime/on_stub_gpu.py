"""The checks of `test_launch.py` that need Triton's real launcher. Run it without TRITON_INTERPRET."""

import contextlib
import logging
import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from minimax_plugin.common.batch import Requests
from minimax_plugin.ops import selftest
from minimax_plugin.ops.sparse_attention import scale_arguments, step_plan
from minimax_plugin.runtime import launch as launching
from minimax_plugin.runtime.launch import Launch, tritons_launcher
from minimax_plugin.runtime.step import View

from ..attention_inputs import make_attention
from .stub_gpu import StubGpu

X, Y = torch.zeros(16), torch.zeros(16)


@triton.jit
def _fill(out_ptr, unused_ptr, value, one, size, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out_ptr + index * one, value, mask=index < size)


def fill_on(device):
    fixed = {"BLOCK": 16, "size": 7, "one": 1, "num_warps": 2, "launch_pdl": True}
    launch = Launch(
        _fill, (3, 2), torch.device(device), ("value", "unused", "out"), enable_fp_fusion=False, **fixed
    )
    return lambda out, value: launch({"out": out, "unused": None, "value": value})


def without_tritons_launcher():
    return mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("not direct"))


def a_direct_launch_is_tritons_with_the_new_values(gpu):
    fill = fill_on("cuda:0")
    fill(X, 1.5)
    gpu.streams[0] = 80
    with without_tritons_launcher():
        fill(Y, 2.5)
    with tritons_launcher():
        fill(Y, 2.5)
    first, direct, tritons = gpu.take()
    gpu.streams[0] = 70
    assert direct == tritons
    assert (first.stream, first.parameters[:3]) == (70, [X.data_ptr(), 1.5, 7])
    assert (direct.stream, direct.parameters[:3]) == (80, [Y.data_ptr(), 2.5, 7])
    assert (direct.grid, direct.block, direct.num_attributes) == ((3, 2, 1), (64, 1, 1), 1)


def a_launch_runs_on_its_own_device_whichever_is_current(gpu):
    fill = fill_on("cuda:1")
    for _ in range(2):
        fill(X, 1.0)
    with torch.cuda.device(1), without_tritons_launcher():
        fill(X, 1.0)
    assert [(each.device, each.stream) for each in gpu.take()] == [(1, 71)] * 3
    assert gpu.device == 0


def a_profilers_hook_sees_every_launch(gpu):
    fill, seen, hooks = fill_on("cuda:0"), [], triton.knobs.runtime.launch_enter_hook
    fill(X, 1.0)
    hooks.add(seen.append)
    fill(X, 1.0)
    hooks.remove(seen.append)
    assert (len(seen), len(gpu.take())) == (1, 2)


def a_steps_later_layers_launch_what_triton_would(gpu):
    """Two phases, with each layer's own tensors and scales. The arguments are views of those tensors."""
    step = make_attention([(1, 300), (1, 200), (1, 100)], "cpu", top_k=2)
    phases = [
        (Requests(step.block_table[rows], step.seq_lens[rows], step.query_start, max_query_len=1), rows)
        for rows in (slice(0, 1), slice(1, 3))
    ]
    phases = [
        (each._replace(query_start=each.query_start[: len(each.seq_lens) + 1]), rows) for each, rows in phases
    ]
    with (
        mock.patch("minimax_plugin.ops.sparse_attention.runs_kernels", return_value=True),
        mock.patch.object(torch.Tensor, "is_cpu", False),  # Or else every run checks the lengths.
    ):
        plan = step_plan(
            phases,
            step.ids,
            torch.empty(2**20, dtype=torch.uint8),
            query=View("query", lambda query: query),
            out=View("out", lambda out: out.view(step.query.shape)),
            key_pages=View("cache", lambda cache: cache.view(step.query.dtype)[0]),
            value_pages=View("cache", lambda cache: cache.view(step.query.dtype)[1]),
        )
        for number in range(3):
            cache = torch.stack([step.key_pages] * (2 + number))[number:].view(torch.uint8)
            layer = {"query": step.query.clone(), "cache": cache, "out": step.query.flatten().clone()}
            arguments = (layer, scale_arguments(0.1, 1 + number, 2 + number))
            with tritons_launcher():
                plan.run(*arguments)
            expected = gpu.take()
            with (
                without_tritons_launcher(),
                mock.patch.object(plan, "_viewed", side_effect=AssertionError),
            ):
                plan.run(*arguments)
            assert gpu.take() == expected
            assert [each.kernel for each in expected] == ["_attend_split_kv_sm90", "_attend_merge_splits"] * 2
            assert expected[2].parameters[:3] == [each.data_ptr() for each in (layer["query"][1:], *cache)]
        with pytest.raises(ValueError, match="out must not overlap query"):
            plan.run({**layer, "out": layer["query"]}, arguments[1])


@contextlib.contextmanager
def broken_direct_launch():
    """As if Triton's private call took other arguments. Only its own launcher passes tensors."""
    launcher = triton.runtime.driver.active.launcher_cls
    call = launcher.__call__

    def changed(self, *arguments):
        if not any(isinstance(each, torch.Tensor) for each in arguments):
            raise TypeError("takes 14 arguments")
        call(self, *arguments)

    with (
        mock.patch.object(launcher, "__call__", changed),
        mock.patch.object(logging.getLogger("minimax_plugin"), "warning") as warning,
        mock.patch.object(launching, "_state", launching._State()),
    ):
        yield warning


def a_failed_direct_launch_falls_back_and_says_so_once(gpu):
    with broken_direct_launch() as warning:
        for fill in (fill_on("cuda:0"), fill_on("cuda:0")):
            for value in (1.0, 2.0, 3.0):
                fill(X, value)
    assert [each.parameters[1] for each in gpu.take()] == [1.0, 2.0, 3.0] * 2
    assert [each.args[1] for each in warning.call_args_list] == ["TypeError: takes 14 arguments"]


def a_self_test_launches_both_ways_and_passes_if_the_direct_launch_fails(gpu):
    """The stub computes nothing, so results are not compared."""
    test, run = selftest.SwigluOai(X.device, torch.float32, False), triton.JITFunction.run
    with (
        mock.patch("minimax_plugin.ops.swiglu_oai.runs_kernels", return_value=True),
        mock.patch("minimax_plugin.ops.selftest.base._compare"),
        mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=run) as tritons,
    ):
        assert (test.run().failure, len(gpu.take()), tritons.call_count) == ("", 2, 1)
        with broken_direct_launch() as warning:
            assert (test.run().failure, len(gpu.take()), tritons.call_count) == ("", 2, 3)
    assert warning.call_count == 1


def tuples_reach_the_attention_in_order(gpu):
    """All strides differ. That of a query's last axis is 1, which Triton compiles in."""
    step = make_attention([(1, 100)], "cpu", top_k=2)
    query = torch.empty_strided(step.query.shape, (4096, 256, 1), dtype=step.query.dtype)
    keys, values = (
        torch.empty_strided(step.key_pages.shape, (page, head, 128, 1), dtype=query.dtype)
        for page, head in ((2**15, 16), (2**16, 32))
    )
    with mock.patch("minimax_plugin.ops.sparse_attention.runs_kernels", return_value=True):
        for _ in range(2):
            step.but(query=query, key_pages=keys, value_pages=values).result(out=None, v_scale=2.0)
    for launched in gpu.take()[::2]:
        assert launched.parameters[10:18] == [2.0, 4096, 256, 2**15, 16, 2**16, 32, len(keys)]


if __name__ == "__main__":
    stub = StubGpu(sys.argv[1])
    a_direct_launch_is_tritons_with_the_new_values(stub)
    a_launch_runs_on_its_own_device_whichever_is_current(stub)
    a_profilers_hook_sees_every_launch(stub)
    a_steps_later_layers_launch_what_triton_would(stub)
    tuples_reach_the_attention_in_order(stub)
    a_failed_direct_launch_falls_back_and_says_so_once(stub)
    a_self_test_launches_both_ways_and_passes_if_the_direct_launch_fails(stub)
