"""Questions for a running server, and what a right answer looks like. HTTP 200 alone proves little."""

import json
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import openai

NEW_TOKENS = 24
PROMPTS = (
    "The three primary colours are",
    "Once upon a time, in a small village,",
    "def fibonacci(n):",
    "A short history of the bicycle:",
)
WORDS = ("river", "stone", "garden", "window", "paper", "morning", "letter", "bridge", "market", "winter")
LONG_PROMPTS = (2048, 16_384)
"""M3 attends to every block up to the first. Past the second, prefill comes in several chunks."""


class Wrong(Exception):
    """The server answered, and the answer cannot be right."""


class Skipped(Exception):
    """The check cannot apply to this server."""


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str
    """`passed`, `failed` or `skipped`."""
    detail: str
    seconds: float


@dataclass(frozen=True)
class Subject:
    client: openai.OpenAI
    model: str
    context: int
    status_folder: Path

    def complete(self, prompt: str) -> openai.types.Completion:
        return self.client.completions.create(
            model=self.model, prompt=prompt, max_tokens=NEW_TOKENS, temperature=0
        )

    def answer(self, prompt: str) -> str:
        return sane(self.complete(prompt).choices[0].text)


def sane(text: str | None) -> str:
    if not text or not text.strip():
        raise Wrong("the answer is empty")
    if "\0" in text:
        raise Wrong("the answer holds NUL bytes")
    if re.search(rf"(.+?)\1{{{NEW_TOKENS * 2 // 3},}}$", text, re.DOTALL):
        raise Wrong(f"the answer repeats one token: {text[:60]!r}")
    return text


def plugin_ran(subject: Subject) -> str:
    workers = [json.loads(file.read_text()) for file in sorted(subject.status_folder.glob("*.json"))]
    if not workers:
        raise Wrong("no worker reported the plugin")
    rows = [row for worker in workers for row in worker["parts"]]
    running = dict.fromkeys(row["part"] for row in rows if row["runs"] == "plugin")
    left = "; ".join(
        dict.fromkeys(f"{row['part']}: {row['detail']}" for row in rows if row["runs"] == "engine")
    )
    if not running:
        raise Wrong(f"every part was left to the engine ({left})")
    return ", ".join(running) + (f" (left to the engine: {left})" if left else "")


def completions(subject: Subject) -> str:
    answers = [subject.answer(prompt) for prompt in PROMPTS]
    if len(set(answers)) == 1:
        raise Wrong(f"every prompt got the same answer: {answers[0][:60]!r}")
    return repr(answers[0][:40])


def chat_and_stream(subject: Subject) -> str:
    ask = partial(
        subject.client.chat.completions.create,
        model=subject.model,
        messages=[{"role": "user", "content": "Name three rivers."}],
        max_tokens=NEW_TOKENS,
        temperature=0,
    )
    ask()  # Rounding differs between a cold and a cached prompt, so compare two cached ones.
    whole = sane(ask().choices[0].message.content)
    chunks: Iterable[Any] = ask(stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    if streamed.strip() != whole.strip():
        raise Wrong(f"the stream adds up to {streamed!r}, not to {whole!r}")
    return repr(whole[:40])


def same_answer_twice(subject: Subject) -> str:
    _, first, second = (subject.answer(PROMPTS[1]) for _ in range(3))
    if first != second:
        raise Wrong(f"greedy answers differ: {first!r}, then {second!r}")
    return "identical"


def long_prompt(tokens: int, subject: Subject) -> str:
    target = tokens + tokens // 8
    if target + tokens // 16 + NEW_TOKENS > subject.context:
        raise Skipped(f"the context is {subject.context:,} tokens")
    words = random.Random(tokens).choices(WORDS, k=target)
    sample = 200
    count = sample * target // _prompt_tokens(subject.complete(" ".join(words[-sample:])))
    answer = subject.complete(" ".join(words[:count]))
    sane(answer.choices[0].text)
    if _prompt_tokens(answer) <= tokens:
        raise Wrong(f"the server counted only {_prompt_tokens(answer):,} tokens in the prompt")
    return f"{_prompt_tokens(answer):,} tokens"


def concurrent_requests(subject: Subject) -> str:
    prompts = [f"{number}. {prompt}" for number, prompt in enumerate(PROMPTS * 2)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(subject.answer, prompts))
    if len(set(answers)) == 1:
        raise Wrong("requests sent together all got the same answer")
    return f"{len(answers)} at once"


def _prompt_tokens(answer: openai.types.Completion) -> int:
    if answer.usage is None or not answer.usage.prompt_tokens:
        raise Wrong("the answer does not count the prompt's tokens")
    return answer.usage.prompt_tokens


CHECKS: dict[str, Callable[[Subject], str]] = {
    "plugin ran": plugin_ran,
    "completions": completions,
    "chat and stream": chat_and_stream,
    "same answer twice": same_answer_twice,
    **{f"prompt past {tokens:,}": partial(long_prompt, tokens) for tokens in LONG_PROMPTS},
    "concurrent requests": concurrent_requests,
}


def run_checks(subject: Subject) -> Iterator[Result]:
    """Raises `openai.APIConnectionError` if the server stops answering."""
    for name, check in CHECKS.items():
        start = time.monotonic()
        try:
            verdict, detail = "passed", check(subject)
        except Skipped as reason:
            verdict, detail = "skipped", str(reason)
        except (Wrong, openai.APIStatusError) as error:
            verdict, detail = "failed", str(error)
        except (
            openai.APIResponseValidationError,
            IndexError,
            TypeError,
            AttributeError,
            ValueError,
        ) as error:
            verdict, detail = "failed", f"the answer is not in OpenAI's format ({error})"
        yield Result(name, verdict, detail, time.monotonic() - start)
