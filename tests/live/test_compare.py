"""`minimax-plugin compare` on real servers with the tiny M3. Run with `-s` to see the figures.

An engine's servers start side by side: two of SGLang, or three of vLLM. With MINIMAX_TEST_RECORDS=FOLDER,
the log-probabilities stay there, and are judged again without a GPU.
"""

import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from minimax_plugin.engines.core.status import STATUS_VARIABLE
from minimax_plugin.tools.compare import drift, text
from minimax_plugin.tools.compare.samples import Sample
from minimax_plugin.tools.smoke.launch import launch
from minimax_plugin.tools.smoke.recipe import load_recipe
from minimax_plugin.tools.smoke.server import started
from minimax_plugin.tools.smoke.workers import Expected, plugin_ran

from . import cases, faulty_vllm
from .record import READY_SECONDS, checkpoint

DEFAULT_PARTS = Expected(frozenset(cases.M3_PARTS), 1)


def record(engine, folder, checkpoints, work):
    def start(case):
        recipe = load_recipe(f"tiny-m3-{engine}").but(model=str(checkpoint(case.checkpoint, checkpoints)))
        plan = launch(recipe, case.plugin)
        command = plan.command
        if case == cases.FAULTY:
            command[1:3] = ["-m", faulty_vllm.__name__]
        variables = {STATUS_VARIABLE: str(work / case.name), faulty_vllm.VARIABLE: str(work / "fault")}
        log = folder / f"compare-{case.name}.log"
        return stack.enter_context(started(command, plan.port, log, {**plan.environment, **variables}))

    def compare(name, case):
        for each in (off, case):
            servers[each].wait_until_ready(READY_SECONDS)
        command = [
            "-m",
            "minimax_plugin",
            "compare",
            servers[off].url,
            servers[case].url,
            "--rounds=2",
            "--json",
        ]
        done = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=False)
        found = {**json.loads(done.stdout), "exit_code": done.returncode}
        (folder / f"compare-{engine}-{name}.json").write_text(json.dumps(found))
        plugin_ran(work / case.name, DEFAULT_PARTS)

    off = cases.Case(engine, "m3", False)
    on, *others = (cases.FAULTY, cases.NO_BETA) if engine == "vllm" else (cases.Case(engine, "m3", True),)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        servers = {case: start(case) for case in (off, on, *others)}
        beside = [pool.submit(compare, "no_beta", case) for case in others]
        compare("right", on)
        if on == cases.FAULTY:
            (work / "fault").write_text("wrong_blocks")
            compare("wrong_blocks", on)
        for future in beside:
            future.result()


@pytest.fixture(scope="module")
def judged(tmp_path_factory, checkpoints):
    """The verdict of each row, by today's rules, on what `compare` printed then."""
    folder = Path(os.environ.get("MINIMAX_TEST_RECORDS") or tmp_path_factory.mktemp("records"))
    tried = set()

    @functools.cache
    def of(engine, name):
        file = folder / f"compare-{engine}-{name}.json"
        if not file.exists() and engine not in tried:
            if not (torch.cuda.is_available() and importlib.util.find_spec(engine)):
                pytest.skip(f"needs a CUDA GPU and {engine}")
            tried.add(engine)
            folder.mkdir(parents=True, exist_ok=True)
            record(engine, folder, checkpoints, tmp_path_factory.mktemp(engine))
        found = json.loads(file.read_text())
        rows = list(drift.rows([Sample(**sample) for sample in found["samples"]]))
        now = {**found, "drift": [row._asdict() for row in rows], "verdict": drift.verdict(rows)}
        print(f"\n{engine}, {name}, which exited with {found['exit_code']}:\n{text.render(now)}")
        assert found["error"] is None
        assert [row["what"][:4] for row in found["timings"] if "change" in row] == ["TTFT", "TPOT"] * 3
        return {row.what: row.verdict for row in rows}

    return of


@pytest.mark.parametrize("engine", cases.ENGINES)
def test_off_against_on_passes(judged, engine):
    assert list(judged(engine, "right").values()) == ["passed"] * 4


def test_a_wrong_block_choice_on_vllm_fails_on_long_prompts_only(judged):
    """The fault is switched on in Python, so it reaches no captured decode."""
    verdicts = judged("vllm", "wrong_blocks")
    assert (verdicts["prefill below 2,048"], verdicts["prefill past 2,048"]) == ("passed", "failed")


def test_a_wrong_activation_on_vllm_fails(judged):
    verdicts = judged("vllm", "no_beta")
    assert (verdicts["prefill below 2,048"], verdicts["decode below 2,048"]) == ("failed", "failed")
