"""Score a task with `lm_eval`, and judge whether the plugin's score is significantly below stock's."""

import json
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import CannotRun
from .launch import arguments
from .processes import finished
from .recipe import Accuracy
from .results import Result
from .server import Server
from .under_test import ServerUnderTest

STANDARD_ERRORS = 2
CONCURRENT_REQUESTS = 32
LM_EVAL_ENVIRONMENT = {"OPENAI_API_KEY": "none", "OPENAI_ORG_ID": "", "OPENAI_PROJECT_ID": ""}
"""The user's own values are for another service, and `lm_eval` would send the key to this server."""


@dataclass(frozen=True)
class Score:
    value: float
    error: float
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.value:.3f} ± {self.error:.3f}"


def evaluate(accuracy: Accuracy, server: Server, tested: ServerUnderTest, work: Path) -> Score:
    connection = {
        "base_url": f"{server.url}/v1/completions",
        "model": tested.model,
        "tokenizer_backend": None,
        "tokenized_requests": False,
        "num_concurrent": CONCURRENT_REQUESTS,
        "timeout": int(tested.client.seconds) * CONCURRENT_REQUESTS,
    }
    flags = {
        "model": "local-completions",
        "model_args": connection,
        "tasks": accuracy.task,
        "num_fewshot": accuracy.shots,
        "limit": accuracy.limit or False,
        "include_path": accuracy.task_folder or False,
        "output_path": str(work / "scores"),
    }
    start = time.monotonic()
    try:
        command = [sys.executable, "-m", "lm_eval", *arguments(flags)]
        finished("lm_eval", command, work / "lm_eval.log", LM_EVAL_ENVIRONMENT)
    finally:
        server.require_alive()  # If the server died, its log explains more than lm_eval's.
    (file,) = (work / "scores").rglob("results*.json")
    report = json.loads(file.read_text("utf-8"))
    figures = report["results"].get(accuracy.task, {})
    name, _, how = accuracy.metric.partition(",")
    if report["higher_is_better"].get(accuracy.task, {}).get(name) is False:
        raise CannotRun(f"a lower {name} is better, and smoke only judges scores where higher is better")
    value, error = (figures.get(f"{key},{how or 'none'}") for key in (name, f"{name}_stderr"))
    if not isinstance(value, int | float) or not isinstance(error, int | float):
        known = "; ".join(key for key in figures if "," in key and "_stderr" not in key)
        raise CannotRun(f"{accuracy.task} gave no {accuracy.metric} with a standard error; it has: {known}")
    return Score(value, error, time.monotonic() - start)


def verdicts(off: Score, on: Score, published: float | None) -> Iterator[Result]:
    allowed = STANDARD_ERRORS * math.hypot(off.error, on.error)
    figures = f"on {on}, off {off}"
    if off.value == on.value == 0:
        yield Result("on against off", "skipped", "both scored 0, which shows nothing", on.seconds)
    else:
        verdict = "passed" if on.value >= off.value - allowed else "failed"
        yield Result("on against off", verdict, f"{figures}; {allowed:.3f} lower is allowed", on.seconds)
    if published is None:
        yield Result("against published", "skipped", "the recipe gives no published figure", 0)
    else:
        # Assume that the published figure has the same standard error as ours.
        allowed = STANDARD_ERRORS * math.sqrt(2) * on.error
        verdict = "passed" if on.value >= published - allowed else "failed"
        yield Result("against published", verdict, f"{on} against {published:g}", 0)
