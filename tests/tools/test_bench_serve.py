"""`bench serve`, without real servers."""

import contextlib
import itertools
import json
import os
import random
import signal
import statistics
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from minimax_plugin import formats
from minimax_plugin.tools import bench
from minimax_plugin.tools.bench import table
from minimax_plugin.tools.bench.floors import Ceilings
from minimax_plugin.tools.bench.serve import (
    PAIRS,
    Pair,
    cases,
    models,
    pairs_for,
    rank,
    serve,
    side,
    weights,
    workloads,
)
from minimax_plugin.tools.bench.serve.trace import by_kind
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.errors import CannotRun
from minimax_plugin.tools.intervals import change_over_starts, paired_change
from minimax_plugin.tools.timing import Timing
from minimax_plugin.tools.tiny import tokenizer


def test_overlapping_kernels_count_once():
    spans = {"_route": (10, 2), "fused_moe_kernel": (0, 5), "copy": (1, 1), "_block_select": (4, 3)}
    times = by_kind({"name": name, "ts": 1000 * ts, "dur": 1000 * dur} for name, (ts, dur) in spans.items())
    assert sum(times.values()) == 9
    assert times == {"router": 2, "indexer": 2, "attention": 0, "experts": 5, "rest": 0}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void sglang::moe::route_warp::route_warp_kernel<128u, 4u, 1u>()", "router"),
        ("void vllm::moe::topkGating<8, 256, 4, 16, 32, int, float>()", "router"),
        ("void vllm::moe::routing_kernel<int, true>()", "router"),
        ("triton_red_fused_fp32_router_gemm_dispatch_fused_add_rms_norm_0", "rest"),
        ("_flash_attn_fwd_with_block_score_kernel", "indexer"),
        ("_gqa_share_sparse_fwd_kernel", "attention"),
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::Fwd>>()", "attention"),
        ("_experts_gemv_up", "experts"),
        ("void humming<Config, 128>(int const*)", "experts"),
        ("void vllm::moe::moe_align_block_size_kernel<int>()", "experts"),
        ("kernel_cutlass_kernel_flashinfernormkernelsfused_add_rmsnorm", "rest"),
    ],
)
def test_the_engines_kernels_are_told_by_their_names(name, kind):
    assert by_kind([{"name": name, "ts": 0, "dur": 1000}])[kind] == 1


def test_the_steering_weights_say_what_the_client_expects(monkeypatch):
    monkeypatch.setitem(models.LAYERS, "m2", 0)
    embedding, head, _ = dict(weights.steering(models.config_for("m2"))).values()
    said = [weights.WORDS[-3]]
    for _ in range(5):
        said.append(int((head @ embedding[said[-1]]).argmax()))
    assert tokenizer.build().decode(said[1:]) == side.continuation(said[:1], 5)


@pytest.mark.parametrize(
    ("stored_as", "kind", "least", "most"),
    [("bf16", "WORDS", 20, 26), ("mxfp8", "WORDS", 20, 26), ("bf16", "SIGNS", 55, 64)],
)
def test_neighbours_choose_as_many_blocks_as_the_workload_means(monkeypatch, stored_as, kind, least, most):
    """M3's indexer on the steering weights, for the last tokens of 128K, in some layers."""
    monkeypatch.setitem(models.LAYERS, "m3", 8)
    config = models.config_for("m3", stored_as)
    text, steering = config["text_config"], list(weights.steering(config))
    prompt = workloads._prompt(workloads.LONG) + workloads._prompt(64, tokens=getattr(weights, kind))
    pairs = text["rotary_dim"] // 2
    angles = torch.arange(len(prompt))[:, None] * text["rope_theta"] ** (-torch.arange(pairs) / pairs)
    turns = torch.exp(1j * angles)

    def layers(projection, span):
        own = ((name.rpartition("."), each) for name, each in steering if projection in name)
        for _, tensors in itertools.groupby(own, lambda pair: pair[0][0]):
            weight = formats.dequantize({name[2]: each for name, each in tensors})
            each = torch.rms_norm(steering[0][1] @ weight.T, [text["head_dim"]])[prompt[span]]
            first, second, rest = each.tensor_split([pairs, 2 * pairs], 1)
            turned = torch.complex(first, second) * turns[span]
            yield torch.cat([turned.real, turned.imag, rest], 1).bfloat16().float()

    pairings = zip(layers("index_q", slice(-64, None)), layers("index_k", slice(-64)), strict=True)
    chosen = torch.cat([(q @ k.T).unflatten(1, (-1, 128)).amax(2).topk(15).indices for q, k in pairings])
    distinct = 1 + statistics.mean(len(four.unique()) for four in chosen.split(4))  # And their own block.
    print(f"\n{kind}: {distinct:.1f} blocks for four neighbours")
    assert least < distinct < most


@pytest.mark.parametrize("family", ["m2", "m3"])
def test_a_prompts_tokens_spread_over_the_experts(family, monkeypatch):
    monkeypatch.setitem(models.LAYERS, family, 1)
    config = models.config_for(family)
    text, steering = config.get("text_config", config), dict(weights.steering(config))
    embedding, gate = (
        next(each for name, each in steering.items() if key in name) for key in ("embed", "gate")
    )
    ids = (embedding @ gate.T).topk(text["num_experts_per_tok"]).indices[workloads._prompt(8192)]
    loads = ids.flatten().bincount(minlength=len(gate)) / (ids.numel() / len(gate))
    assert (loads > 0).float().mean() > 0.98
    assert loads.max() < 3


def test_a_drafted_prompt_holds_every_draft_of_its_answer():
    answers = set()
    for request in range(4):
        tokens = workloads.drafted_prompt(workloads._prompt(4096), request)
        prompt, follower = tokens.copy(), dict(itertools.pairwise(weights.WORDS))
        for _ in range(workloads.DRAFTED_TOKENS):
            ending = tokens[-models.LOOKUP :]
            after = 1 + next(at for at in range(len(prompt)) if tokens[at - 3 : at + 1] == ending)
            assert side.continuation(tokens, models.DRAFTS) == tokenizer.build().decode(
                prompt[after : after + 3]
            )
            tokens.append(follower[tokens[-1]])
        assert not answers & set(tokens[len(prompt) :])
        answers |= set(tokens[len(prompt) :])


def served(pairs, free_gib=1000, starts=1):
    results = {"missing": {}, "servers": [], "traces": []}
    serve(pairs, results, free_gib * 2**30, starts)
    return results


@pytest.fixture
def no_servers(monkeypatch):
    monkeypatch.setattr(Pair, "start", lambda pair, stack: {"off": "off", "on": "on"})
    monkeypatch.setattr(Pair, "wait", lambda pair, sides: None)
    monkeypatch.setattr(Pair, "terminate", lambda pair, sides: None)
    monkeypatch.setattr(workloads, "warm", lambda name, model: None)


def test_the_sides_take_turns_and_the_rehearsal_is_left_out(no_servers, capsys):
    calls = []

    def run(name, turn):
        calls.append((name, turn))
        return 999 if turn == 0 else {"off": 10, "on": 9}[name]

    (row,) = served([PAIRS[0].with_only([workloads.Workload("w", 2, run)])])["servers"]
    assert calls == [("on", 0), ("off", 0), ("off", 1), ("on", 1), ("on", 2), ("off", 2)]
    assert (row["off"], row["on"], row["change"]) == (10, 9, pytest.approx(-0.1))
    assert "vLLM M3, mxfp8 TP8, w: 10.0 ms off, 9.0 ms on" in capsys.readouterr().err


def test_no_server_warms_up_while_another_starts_and_one_that_fails_costs_only_its_pair(
    no_servers, monkeypatch
):
    done = []

    def wait(pair, sides):
        done.append(f"wait {pair.model.family}")
        if pair.model.family == "m2":
            raise CannotRun("it exited")

    monkeypatch.setattr(Pair, "wait", wait)
    monkeypatch.setattr(workloads, "warm", lambda name, model: done.append(f"warm {model.family} {name}"))
    results = served([pair.with_only([workloads.Workload("w", 2, lambda *_: 1)]) for pair in PAIRS[:2]])
    assert done == ["wait m3", "wait m2", "warm m3 off", "warm m3 on"]
    assert results["missing"] == {"vLLM M2, fp8_block TP4": "it exited"}
    assert [row["server"] for row in results["servers"]] == ["vLLM M3, mxfp8 TP8"]


def test_servers_that_autotune_as_they_start_load_one_at_a_time_after_the_others(monkeypatch):
    gates, released = [], []

    def started(command, port, log, environment):
        def wait_until_ready(seconds):
            released.append([gate.exists() for gate in gates])

        if models.MAY_LOAD_VARIABLE in environment:
            gates.append(Path(environment[models.MAY_LOAD_VARIABLE]))
        return contextlib.nullcontext(mock.Mock(wait_until_ready=wait_until_ready))

    monkeypatch.setattr(f"{Pair.__module__}.started", started)
    monkeypatch.setattr(f"{Pair.__module__}.living_workers", lambda _: [{"parts": [{"runs": "plugin"}]}])
    monkeypatch.setattr(workloads, "warm", lambda name, model: None)
    m3, m2 = (pair.with_only([workloads.Workload("w", 2, lambda *_: 1)]) for pair in PAIRS[2:4])
    assert served([m3, m2])["missing"] == {}
    assert released == [[False, False], [False, False], [True, False], [True, True]]


def test_a_server_builds_its_model_only_when_its_turn_has_come(tmp_path, monkeypatch):
    sleep = mock.Mock(side_effect=lambda _: sleep.call_count == 3 and (tmp_path / "go").touch())
    monkeypatch.setattr(rank.time, "sleep", sleep)
    monkeypatch.setattr(rank, "FILLS", {"sglang": mock.Mock()})
    monkeypatch.setenv(models.ENGINE_VARIABLE, "sglang")
    monkeypatch.setenv(models.MAY_LOAD_VARIABLE, str(tmp_path / "go"))
    with rank.install():
        torch.nn.Module().w13_weight = torch.nn.Parameter(torch.zeros(1))
    assert sleep.call_count == 3


@pytest.mark.parametrize(("free_gib", "together"), [(1000, 4), (50, 2), (10, 1)])
def test_every_start_is_timed_with_as_many_servers_as_fit(free_gib, together, no_servers, monkeypatch):
    running, counts = [], []

    def start(pair, stack):
        running.append(pair)
        counts.append(len(running))
        stack.callback(running.pop)
        return {"off": 10 + len(counts), "on": 9 + len(counts)}

    monkeypatch.setattr(Pair, "start", start)
    once = workloads.Workload("w", 1, lambda time, turn: time)
    rows = served([pair.with_only([once]) for pair in PAIRS[:2]], free_gib, starts=2)["servers"]
    assert (len(counts), max(counts)) == (4, together)
    assert [(row["starts"], row["rounds"], row["off"]) for row in rows] == [(2, 2, 12), (2, 2, 13)]
    assert all(row["low"] < -0.2 < 0 < row["high"] for row in rows)


def test_the_servers_of_a_group_shut_down_together(no_servers, monkeypatch):
    done = []

    def start(pair, stack):
        stack.callback(done.append, "stop")
        return {"off": 10, "on": 9}

    monkeypatch.setattr(Pair, "start", start)
    monkeypatch.setattr(Pair, "terminate", lambda pair, sides: done.append("terminate"))
    served([pair.with_only([workloads.Workload("w", 2, lambda time, turn: time)]) for pair in PAIRS[:2]])
    assert done == ["terminate", "terminate", "stop", "stop"]


def test_a_stop_ends_the_servers_and_prints_the_finished_rows(no_servers, monkeypatch, capsys):
    running = []

    def start(pair, stack):
        running.append(pair)
        stack.callback(running.pop)
        return {"off": 10, "on": 9}

    steps = [
        workloads.Workload("finished", 2, lambda time, turn: time),
        workloads.Workload("stopped", 2, lambda *_: signal.raise_signal(signal.SIGTERM)),
    ]
    monkeypatch.setattr(Pair, "start", start)
    monkeypatch.setattr(bench.serve, "pairs_for", lambda *_: [PAIRS[0].with_only(steps)])
    monkeypatch.setattr(bench.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(bench, "card_of", lambda: SimpleNamespace(name="H200"))
    monkeypatch.setattr(bench, "measure_ceilings", lambda: Ceilings(1, 1, 1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Pair, "overrides", lambda pair: "")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40, 2**40))
    assert main(["bench", "serve", "--json"]) == 128 + signal.SIGTERM
    printed = json.loads(capsys.readouterr().out)
    assert [(row["what"], row["starts"]) for row in printed["servers"]] == [("finished", 1)]
    assert (printed["missing"], running) == ({"The rest": "stopped by SIGTERM"}, [])


def test_the_warm_up_ends_in_the_same_chunk_as_the_longest_prompt():
    side = mock.Mock()
    workloads.warm(side, PAIRS[-1].with_only([workloads.COLD_1M]).model)
    ((prompt,),) = side.ask.call_args.args
    assert len(prompt) % models.CHUNK == 1_000_000 % models.CHUNK > 0


def test_the_interval_includes_the_difference_between_starts():
    """Each server has a bias of its own, twice the size of a round's noise."""
    rng = random.Random(0)

    def rounds():
        bias = rng.gauss(0, 0.02)
        return [rng.lognormvariate(bias, 0.01) for _ in range(8)]

    runs = [[(rounds(), rounds()) for _ in range(2)] for _ in range(1000)]
    assert 0.92 < statistics.mean(low < 0 < high for _, low, high in map(change_over_starts, runs)) < 0.98
    assert statistics.mean(low < 0 < high for _, low, high in (paired_change(*run[0]) for run in runs)) < 0.5
    assert change_over_starts(runs[0][:1]) == paired_change(*runs[0][0])


@pytest.mark.parametrize(("free_gib", "name"), [(139, "1M"), (78, "512K")])
def test_the_longest_prompt_is_the_one_for_which_two_servers_fit(free_gib, name):
    chosen = [case for case in cases() if case.pair == PAIRS[-1]]
    (pair,) = pairs_for(chosen, free_gib * 2**30)
    assert [each.name for each in pair.workloads] == [f"TTFT, {name} cold", "TPOT, 4 requests on 128K"]
    assert pair.model.pair_bytes < free_gib * 2**30


def test_agents_give_their_total_time_and_mean_ttft(no_servers, monkeypatch):
    class Server:
        def __init__(self, ttft):
            self.ttft, self.prompts, self.seed = ttft, [], 0

        def ask(self, prompts, tokens=1):
            self.prompts += [tuple(prompts[0])] * (tokens > 1)
            return Timing(self.ttft, 0)

    sides = {"off": Server(40), "on": Server(30)}
    monkeypatch.setattr(Pair, "start", lambda pair, stack: sides)
    agents = [each._replace(rounds=2, rehearsed=False) for each in workloads.M2 if "agents" in each.name]
    delays = []
    monkeypatch.setattr(workloads.time, "sleep", delays.append)
    rows = {row["what"]: row for row in served([PAIRS[0].with_only(agents)])["servers"]}
    for name in ("16 staggered agents", "16 agents at once"):
        assert rows[f"{name}, total time"]["off"] > 0
        assert rows[f"{name}, mean TTFT"]["change"] == pytest.approx(-0.25)
    assert (max(delays[:64]), max(delays[64:])) == (0.75, 0)
    assert len(set(sides["on"].prompts)) == len(sides["on"].prompts) == 2 * 2 * 16 * 4  # None is cached.


def test_staggered_agents_arrive_alike_on_both_sides_and_otherwise_in_each_round_and_start(monkeypatch):
    monkeypatch.setattr(f"{Pair.__module__}.started", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(side.Side, "ask", lambda *_: Timing(1, 1))
    (staggered,) = (each for each in workloads.M2 if "staggered" in each.name)

    def arrivals(server, turn):
        delays = []
        monkeypatch.setattr(workloads.time, "sleep", delays.append)
        staggered.run(server, turn)
        return tuple(sorted(delays))

    random.seed(0)
    with contextlib.ExitStack() as stack:
        starts = [PAIRS[1].start(stack) for _ in range(2)]
    off, on = ([arrivals(sides[name], turn) for sides in starts for turn in (1, 2)] for name in ("off", "on"))
    assert off == on
    assert len(set(off)) == 4
    assert {(len(each), each[0], each[-1]) for each in off} == {(16, 0, 0.75)}


def test_servers_get_the_default_backends_and_the_table_names_what_replaced_them(
    no_servers, monkeypatch, tmp_path_factory
):
    for pair in PAIRS:
        flags = models.recipe_for(pair.model, tmp_path_factory.mktemp("work")).flags
        assert not [name for name in flags if "backend" in name or "autotune" in name]
    for name in [name for name in os.environ if name.startswith("SGLANG_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SGLANG_ENABLE_JIT_DEEPGEMM", "0")
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    pair = PAIRS[2].with_only([workloads.Workload(name, 2, lambda *_: 1) for name in "ab"])
    rows = served([replace(pair, flags=("--attention-backend", "triton", "--api-key", "hunter22"))])[
        "servers"
    ]
    note = "SGLANG_ENABLE_JIT_DEEPGEMM=0 --attention-backend triton --api-key ..."
    assert table.servers(rows).endswith(f"|\n\n- SGLang M3, bf16 TP8 ran with `{note}`.")


def test_engine_flags_are_only_for_servers(capsys):
    assert main(["bench", "router", "--", "--attention-backend", "triton"]) == 2
    assert "for the servers of the suite serve" in capsys.readouterr().err


@pytest.mark.parametrize("in_place", [True, False])
def test_shared_experts_are_repacked_once_into_one_copy(in_place):
    def repack(layer):
        if in_place:
            layer.w13_weight.data.copy_(layer.w13_weight.roll(1))
        else:
            layer.w13_weight.data = layer.w13_weight.roll(1)

    shared, layers = torch.arange(4.0), [torch.nn.Module() for _ in range(3)]
    for layer in layers:
        layer.w13_weight, layer.w2_weight = (torch.nn.Parameter(each, False) for each in (shared, shared + 0))
        layer.quant_method = SimpleNamespace(process_weights_after_loading=repack)
    rank._keep_sharing(layers)
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
    assert [layer.w13_weight.tolist() for layer in layers] == [[3, 0, 1, 2]] * 3
    assert len({layer.w13_weight.data_ptr() for layer in layers}) == 1
