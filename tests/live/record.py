"""Start a server and write down what it says. Judging a record needs no GPU.

    python -m tests.live.record FOLDER [--jobs N] [CASE ...]

records several side by side. With MINIMAX_TEST_RECORDS=FOLDER, the tests use those.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minimax_plugin import tuning
from minimax_plugin.engines.core.options import DISABLE_VARIABLE, OVERRIDE_VARIABLE, TIMEOUT_VARIABLE
from minimax_plugin.engines.core.status import STATUS_VARIABLE
from minimax_plugin.tools.errors import CannotRun
from minimax_plugin.tools.smoke.checks import run_checks
from minimax_plugin.tools.smoke.launch import Placement, launch
from minimax_plugin.tools.smoke.recipe import load_recipe
from minimax_plugin.tools.smoke.runs import under_test
from minimax_plugin.tools.smoke.server import running, started

from . import cases, faulty_experts, faulty_vllm, ranks, spoiled, stand_in, wrong_activation

READY_SECONDS = 900
BESIDE_THE_README = ("kv-cache-memory-bytes", "gpu-memory-utilization", "enable-prompt-tokens-details")
_writing = threading.Lock()


def checkpoint(name, root):
    with _writing:
        if not (root / name).exists():
            cases.write_checkpoint(name, root / name)
    return root / name


def readme_flags():
    readme = Path(__file__).parents[2].joinpath("README.md").read_text("utf-8").replace("\\\n", " ")
    return re.search(r"(?m)^vllm serve tiny-m3 --plugin minimax (.*)", readme)[1].split()


def text_logprobs(tested, text=cases.TEXT):
    answer = tested.ask(text, max_tokens=1, echo=True, logprobs=1)
    return answer.choices[0].logprobs.token_logprobs[1 : len(text)]


def continuation(tested, prompt, count=cases.NEW_TOKENS):
    answer = tested.ask(prompt, max_tokens=count, logprobs=1)
    said = answer.choices[0].logprobs
    return {"tokens": said.tokens, "logprobs": said.token_logprobs}


def expert_batches(case, tested):
    answers = {}
    for kind, prompts in cases.EXPERT_PROMPTS.items():
        if kind != cases.LONG_PREFILL:
            with ThreadPoolExecutor(len(prompts)) as pool:
                answers[kind] = list(
                    pool.map(lambda each: continuation(tested, each, cases.DECODED_TOKENS), prompts)
                )
        elif case.checkpoint.startswith("m2"):
            answers[kind] = [{"logprobs": text_logprobs(tested, text)} for text in prompts]
    return answers


def ask(case, tested, work, found):
    if case in cases.ASKED_FOR_EXPERTS:
        found["expert_batches"] = expert_batches(case, tested)
        if case.checkpoint == "m2_fp8_block" and case.variant != "default":
            return
    published = dataclasses.replace(case, plugin=True) in cases.PUBLISHED
    if published or case.checkpoint in cases.FORMATS or case in (*cases.LOST, *cases.UNEQUAL_SCALES):
        found["short"] = [text_logprobs(tested, text) for text in cases.SHORT_TEXTS]
        found["decoded"] = continuation(tested, cases.SHORT_PROMPT, cases.DECODED_TOKENS)
        if not published:
            return
    if case.checkpoint == "m3_tied":
        found["tied"] = [continuation(tested, prompt, 16) for prompt in cases.TIED]
    found["text"] = text_logprobs(tested)
    if case == cases.NO_BETA:
        return
    if case == cases.FAULTY:
        for fault in faulty_vllm.FAULTS:
            (work / "fault").write_text(fault)
            found[fault] = text_logprobs(tested)
        return
    if case in (*cases.COMPARED, *cases.PUBLISHED, *cases.ON_THE_STAND_IN):
        found["smoke"] = [dataclasses.asdict(result) for result in run_checks(tested)]
    with ThreadPoolExecutor(len(cases.PROMPTS)) as pool:
        found["continuations"] = list(pool.map(lambda prompt: continuation(tested, prompt), cases.PROMPTS))
        if case in cases.COMPARED:
            list(pool.map(lambda request: continuation(tested, *request), cases.RAGGED))


def counters(server):
    """The engine's own counts of cache hits and draft tokens."""
    lines = server.request("/metrics").splitlines()
    wanted = re.compile(r"^\w+:(prefix_cache_hits|cached_tokens|spec_decode_num_draft_tokens)_total")
    return {found[1]: float(line.split()[-1]) for line in lines if (found := wanted.match(line))}


def table(command, port, log, environment):
    """The start-up table, or nothing if the start is refused. It does not wait for the server to be ready."""
    folder, deadline = Path(environment[STATUS_VARIABLE]), time.monotonic() + READY_SECONDS
    with contextlib.suppress(CannotRun), started(command, port, log, environment) as server:
        while not any(folder.glob("*.json")) and time.monotonic() < deadline:
            server.require_alive(within=0.5)
    status = [json.loads(file.read_text()) for file in folder.glob("*.json")]
    return {"started": bool(status), "status": status, "log": log.read_text(errors="replace")}


def tuned_on_the_stand_in(engine, model, folder):
    command = [sys.executable, "-m", stand_in.__name__, "tune", model, "--engine", engine]
    done = subprocess.run(command, env={**os.environ, tuning.FOLDER_VARIABLE: str(folder)})
    file = json.loads((folder / tuning.file_name(stand_in.NAME)).read_text())
    return {"tuned": file, "tune_exit_code": done.returncode}


def record(case, folder, checkpoints):
    model, log = checkpoint(case.checkpoint, checkpoints), folder / f"{case.name}.log"
    recipe = load_recipe(f"tiny-{case.checkpoint[:2]}-{case.engine}").but(model=str(model))
    flags = [*case.flags, *(["--enable-metrics"] if case.engine == "sglang" else [])]
    if case.variant.startswith("default"):
        recipe = recipe.but(flags={**recipe.flags, "moe-backend": False})
    if case.variant == "readme":  # Only what lets it share the GPU, and what the checks read, is added.
        recipe = recipe.but(flags={name: recipe.flags[name] for name in BESIDE_THE_README})
        flags += readme_flags()
    if case in cases.SPOILED_AND_NAMED:
        recipe = recipe.but(plugin=case.variant.replace("spoiled-", "minimax:"))
    if case.names_the_gate or case in cases.UNTUNED_AND_NAMED:
        recipe = recipe.but(plugin=f"minimax:{','.join(case.parts)}")
    sharing, variables = ranks.placement(case.engine, case.ranks) if case.ranks > 1 else ([], {})
    if case in cases.ODD_RANK:
        variables = {**variables, ranks.STOCK_VARIABLE: "1", TIMEOUT_VARIABLE: "5"}
    plan = launch(recipe, case.plugin, Placement([*flags, *sharing]))
    command = plan.command
    if case.ranks > 1:
        command[1:3] = ["-m", ranks.__name__]
    if case.variant.startswith("spoiled"):
        command[1:3] = ["-m", spoiled.__name__]
    if case == cases.FAULTY:
        command[1:3] = ["-m", faulty_vllm.__name__]
    if case in cases.FAULTY_EXPERTS:
        command[1:3] = ["-m", faulty_experts.__name__]
    if case in cases.ON_THE_STAND_IN:
        command[1:3] = ["-m", stand_in.__name__]
    if case.fault:
        command[1:3] = ["-m", wrong_activation.__name__]
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        environment = {
            **plan.environment,
            **variables,
            DISABLE_VARIABLE: str(int(case in cases.DISABLED)),
            STATUS_VARIABLE: str(work / "status"),
            faulty_vllm.VARIABLE: str(work / "fault"),
            wrong_activation.VARIABLE: case.engine,
            wrong_activation.FAULT_VARIABLE: case.fault,
            OVERRIDE_VARIABLE: str(int(case in cases.OVERRIDDEN)),
            "SGLANG_TRITON_LOAD_WARNING_THRESHOLD_GB": "1000000",  # It then reports every late kernel.
        }
        if case in cases.ON_THE_STAND_IN:  # Never a file that an earlier `tune` left in the user's folder.
            environment[tuning.FOLDER_VARIABLE] = str(work / "tuned")
        if case in cases.TUNED:
            found |= tuned_on_the_stand_in(case.engine, model, work / "tuned")
        if case.variant == "silu" or case in (
            *cases.STATIC,
            *cases.NVFP4_SABOTAGED,
            cases.DUMMY,
            *cases.ODD_RANK,
            *cases.SPOILED_AND_NAMED,
        ):
            (folder / f"{case.name}.json").write_text(json.dumps(table(command, plan.port, log, environment)))
            return
        with running(command, plan.port, log, environment, READY_SECONDS) as server:
            found["status"] = [json.loads(file.read_text()) for file in work.glob("status/*.json")]
            found["gauge_files"] = [file.read_text() for file in work.glob("status/*.prom")]
            try:
                found["gauges_served"] = "".join(
                    re.findall(r"(?m)^minimax_plugin_part.*\n", server.request("/metrics"))
                )
                ask(case, under_test(recipe, server, work / "status", 180), work, found)
                found["counters"] = counters(server)
            finally:
                found["log"] = log.read_text(errors="replace")
                (folder / f"{case.name}.json").write_text(json.dumps(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(cases.CASES), metavar="CASE")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_intermixed_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    def attempt(case):
        start, failure = time.monotonic(), None
        try:
            record(case, args.folder, Path(checkpoints))
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error).splitlines()[0][:200]}"
        print(f"{case.name}: {failure or 'recorded'} after {time.monotonic() - start:.0f} s", flush=True)
        return failure

    with tempfile.TemporaryDirectory() as checkpoints, ThreadPoolExecutor(args.jobs) as pool:
        return any(list(pool.map(attempt, [cases.CASES[name] for name in args.names])))


if __name__ == "__main__":
    sys.exit(main())
