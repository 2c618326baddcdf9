"""The checks that `smoke` runs. Each returns a detail to print, or raises `Wrong` or `Skipped`."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from ..endpoint import concurrently
from ..replies import MALFORMED, BadReply
from . import long_prompts, trained, workers
from .answers import TRIES, Answer, Skipped, Wrong, require_agreement, sane
from .results import Result
from .under_test import ServerUnderTest

PROMPTS = (
    "The three primary colours are",
    "Once upon a time, in a small village,",
    "def fibonacci(n):",
    "A short history of the bicycle:",
)
QUESTIONS = ("Name three rivers.", "How is bread made?", "Why is the sky blue?")
CONCURRENCY = 8
WARM_BATCH_SIZES = (2, 4, 8)
"""These run untimed first: a healthy engine may compile a kernel once for each power of two."""
NEW_BATCH_SIZES = (3, 5, 6, 7)
EXTRA_WORDS = 4
"""Warm-up prompts get 0 to 3 extra words, since kernels also specialise on a token count's remainder."""
LATE_FACTOR, LATE_SECONDS = 4, 0.1


def plugin_ran(tested: ServerUnderTest) -> str:
    return workers.plugin_ran(tested.status_folder, tested.expected, tested.gauges)


def _distinct(answers: list[str]) -> str:
    if len(set(answers)) == 1:
        raise Wrong(f"every prompt got the same answer: {answers[0][:60]!r}")
    return repr(answers[0][:40])


def completions(tested: ServerUnderTest) -> str:
    return _distinct([tested.answer(prompt).text for prompt in PROMPTS])


def _chat_text(tested: ServerUnderTest, question: str) -> str:
    reply = tested.chat(question)
    return sane(reply.reasoning + reply.content, tested.trained)


def chat(tested: ServerUnderTest) -> str:
    return _distinct([_chat_text(tested, question) for question in QUESTIONS])


def streaming(tested: ServerUnderTest) -> str:
    def attempt(number: int) -> dict[str, tuple[Answer, Answer]]:
        prompt, question = PROMPTS[number], QUESTIONS[number]
        _chat_text(tested, question)  # So that both compared requests hit the prefix cache.
        completions = tested.streamed_answer(prompt), tested.answer(prompt)
        chats = tested.chat_answer(question, stream=True), tested.chat_answer(question, stream=False)
        return {
            "a streamed completion adds up to another text": completions,
            "a streamed chat adds up to another text": chats,
        }

    require_agreement(attempt)
    return "it adds up to the same text"


def same_answer_twice(tested: ServerUnderTest) -> str:
    def attempt(number: int) -> dict[str, tuple[Answer, Answer]]:
        return {"greedy answers differ": (tested.answer(PROMPTS[number]), tested.answer(PROMPTS[number]))}

    require_agreement(attempt)
    return "they agree"


def _numbered(count: int, first: int = 1) -> list[str]:
    return [f"{first + number}. {PROMPTS[number % len(PROMPTS)]}" for number in range(count)]


def first_token_on_time(tested: ServerUnderTest) -> str:
    """Detect a kernel that recompiles for every batch size, which makes the first batch of each size slow.

    A healthy engine compiles a few variants by token count. Single prompts as long as the batches are sent
    first, so that those compilations are not counted.
    """

    def seconds(size: int) -> float:
        start = time.monotonic()
        concurrently(lambda prompt: tested.ask(prompt, max_tokens=2).choices[0], _numbered(size))
        return time.monotonic() - start

    for size, more in itertools.product(range(1, CONCURRENCY + 1), range(EXTRA_WORDS)):
        tested.ask(" ".join([str(size), *["a"] * more, *_numbered(size)]), max_tokens=1)
    for size in WARM_BATCH_SIZES:
        seconds(size)
    times = {size: (seconds(size), min(seconds(size), seconds(size))) for size in NEW_BATCH_SIZES}
    late = [size for size, (new, old) in times.items() if new > max(LATE_FACTOR * old, old + LATE_SECONDS)]
    if len(late) > len(times) // 2:
        new, old = times[late[-1]]
        raise Wrong(f"{len(late)} of {len(times)} new batch sizes were late: {new:.2f} s, then {old:.2f} s")
    return f"{len(times) - len(late)} of {len(times)} new batch sizes"


def concurrent_requests(tested: ServerUnderTest) -> str:
    for attempt in range(TRIES):
        prompts = _numbered(CONCURRENCY, 1 + attempt * CONCURRENCY)
        batch = concurrently(tested.answer, prompts)
        _distinct([answer.text for answer in batch])
        alike = sum(said.agrees_with(tested.answer(p)) for p, said in zip(prompts, batch, strict=True))
        verdict = f"{alike} of {CONCURRENCY} sent together agree with the same sent alone"
        if alike >= CONCURRENCY - 1:
            return verdict
    raise Wrong(f"only {verdict}, in the last of {TRIES} tries")


CHECKS: dict[str, Callable[[ServerUnderTest], str]] = {
    "plugin ran": plugin_ran,
    "completions": completions,
    "chat": chat,
    "streaming": streaming,
    "same answer twice": same_answer_twice,
    "first token on time": first_token_on_time,  # Must come before any other check that sends a batch.
    "concurrent requests": concurrent_requests,
    **{f"prompt past {count:,}": partial(long_prompts.long_prompt, count) for count in long_prompts.LENGTHS},
    "prefix hits": long_prompts.prefix_hits,
    "known answers": trained.known_answers,
    "thinking markers": trained.thinking_markers,
    "tool call": trained.tool_call,
}


def run_checks(
    tested: ServerUnderTest, checks: Mapping[str, Callable[[ServerUnderTest], str]] = CHECKS
) -> Iterator[Result]:
    """Yield each check's result. `NoReply` ends the run, since no later check could pass."""
    for name, check in checks.items():
        start = time.monotonic()
        try:
            verdict, detail = "passed", check(tested)
        except Skipped as reason:
            verdict, detail = "skipped", str(reason)
        except BadReply as error:
            verdict, detail = "failed", str(error)
        except MALFORMED as error:
            verdict, detail = "failed", f"the answer is not in OpenAI's format ({error})"
        yield Result(name, verdict, detail, time.monotonic() - start)
