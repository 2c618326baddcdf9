"""One server of a pair, and a request to it, timed as its client sees it."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...smoke.recipe import Recipe
from ...smoke.server import Server
from ...tiny import tokenizer
from .weights import WORDS

Prompt = list[int]
_VOCABULARY = tokenizer.vocabulary()


class Timing(NamedTuple):
    """In milliseconds: the median over the prompts."""

    ttft: float
    tpot: float


@dataclass(frozen=True)
class Side:
    recipe: Recipe
    server: Server
    work: Path

    def ask(self, prompts: Sequence[Prompt], tokens: int = 1) -> Timing:
        """Streamed, and past the `openai` client, which takes longer over 128K ids than the server does."""
        request = {"model": self.recipe.model, "prompt": prompts, "max_tokens": tokens}
        request |= {"temperature": 0, "ignore_eos": True, "stream": True}
        arrivals: list[list[float]] = [[] for _ in prompts]
        texts = [""] * len(prompts)
        start = time.perf_counter()
        with self.server.open("/v1/completions", request) as stream:
            for line in stream:
                now = time.perf_counter()
                for choice in json.loads(line[6:]).get("choices", ()) if line.startswith(b"data: {") else ():
                    if choice["text"]:
                        arrivals[choice["index"]].append(1000 * (now - start))
                        texts[choice["index"]] += choice["text"]
        for prompt, text in zip(prompts, texts, strict=True):
            if text.strip() != continuation(prompt, tokens).strip():
                raise self.server.failure(f"the server said {text[:40]!r}, which its weights do not give")
        tpots = ((times[-1] - times[0]) / max(tokens - 1, 1) for times in arrivals)
        return Timing(statistics.median(times[0] for times in arrivals), statistics.median(tpots))


def continuation(prompt: Prompt, tokens: int) -> str:
    """What either side must say. With other tokens, it would wake other experts."""
    after = WORDS.index(prompt[-1]) + 1
    words = (_VOCABULARY[WORDS[(after + step) % len(WORDS)]] for step in range(tokens))
    return "".join(words).replace(tokenizer.SPACE, " ")
