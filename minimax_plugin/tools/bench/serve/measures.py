"""What is measured on a running server. Each measure yields a name, a unit and a figure."""

import contextlib
import io
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...smoke.recipe import Recipe
from ...smoke.server import Server
from ...tiny import tokenizer
from ..problems import short
from . import models
from .trace import gpu_microseconds

Figures = Iterator[tuple[str, str, float]]

DECODED_TOKENS = 200
APPENDED_TOKENS = 512
REPEATS = 9
LOAD = {"random-input-len": 1024, "random-output-len": 128}
WAVES = 4
"""Requests for each one in flight."""
REHEARSAL_WAVES = 2
"""Unreported, since the engine compiles for some mixed batches only when it meets them."""


@dataclass(frozen=True)
class Side:
    """One server of a pair."""

    recipe: Recipe
    server: Server
    work: Path

    def generate(self, prompt: list[int], tokens: int = 1) -> None:
        request = {"model": self.recipe.model, "prompt": prompt, "max_tokens": tokens}
        self.server.request("/v1/completions", {**request, "temperature": 0, "ignore_eos": True})

    def gpu_time(self, prompt: list[int], tokens: int = 1) -> float:
        work = partial(self.generate, prompt, tokens)
        return gpu_microseconds(self.server, self.recipe, self.work / "traces", work)

    def warm(self) -> None:
        """So that the engine's own kernels have compiled and tuned themselves."""
        self.generate(_prompt(0, 2**14 + 100 if self.recipe.model.endswith("m3") else 1024), 8)


def _prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(len(tokenizer.SPECIAL), tokenizer.SIZE), k=length)


def _decode(side: Side, cached: list[int]) -> Figures:
    one, many = (side.gpu_time(cached, tokens) for tokens in (1, 1 + DECODED_TOKENS))
    yield f"decode at {short(len(cached))}", "GPU µs a token", (many - one) / DECODED_TOKENS


def prefill_and_decode(side: Side) -> Figures:
    for context in models.CONTEXTS[side.recipe.engine]:
        prompt = _prompt(context, context)
        yield f"prefill of {short(context)}", "GPU ms", side.gpu_time(prompt) / 1000
        side.generate(prompt, 2)
        yield from _decode(side, prompt)


def append_and_decode(side: Side) -> Figures:
    (context,) = models.CONTEXTS[side.recipe.engine]
    cached = _prompt(context, context)
    first, last, *others = (cached + _prompt(seed, APPENDED_TOKENS) for seed in range(1, REPEATS + 3))
    for prompt in (cached, cached, first):
        side.generate(prompt, 2)
    seconds = []
    for prompt in others:
        start = time.perf_counter()
        side.generate(prompt)
        seconds.append(time.perf_counter() - start)
    name = f"{APPENDED_TOKENS} new tokens on {short(context)}"
    yield name, "ms to first token", 1000 * statistics.median(seconds)
    yield name, "GPU ms", side.gpu_time(last) / 1000
    yield from _decode(side, cached)


def _load(side: Side, concurrency: int, waves: int) -> dict[str, Any]:
    """`vllm bench serve`, called in this process so that it is imported once."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    flags = {
        **LOAD,
        "base-url": side.server.url,
        "model": side.recipe.model,
        "dataset-name": "random",
        "temperature": 0,
        "max-concurrency": concurrency,
        "num-prompts": waves * concurrency,
        "seed": 1000 * waves + concurrency,  # Or the prefix cache would hold the prompts.
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    with contextlib.redirect_stdout(io.StringIO()):
        found: dict[str, Any] = serve.main(parser.parse_args([*words, "--disable-tqdm"]))
    if found["completed"] != waves * concurrency:
        raise side.server.failure(f"only {found['completed']} of the load's requests were answered")
    return found


def under_load(side: Side) -> Figures:
    for concurrency in models.CONCURRENCY:
        _load(side, concurrency, REHEARSAL_WAVES)
        found = _load(side, concurrency, WAVES)
        name = f"{concurrency} at once"
        yield name, "tokens a second", float(found["output_throughput"])
        yield name, "ms to first token", float(found["median_ttft_ms"])
        yield name, "ms a token", float(found["median_tpot_ms"])
