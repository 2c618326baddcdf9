"""Questions for a running server, and what a right answer looks like. HTTP 200 alone proves little."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import openai

from ..client import MALFORMED, NO_ANSWER, UNAUTHORIZED, TooLarge, describe_error
from ..endpoint import concurrently
from ..replies import Incomplete
from . import long_prompts, trained, workers
from .answers import TRIES, Answer, Skipped, Wrong, require_agreement, sane
from .results import Result
from .under_test import NEW_TOKENS, ServerUnderTest, thoughts

PROMPTS = (
    "The three primary colours are",
    "Once upon a time, in a small village,",
    "def fibonacci(n):",
    "A short history of the bicycle:",
)
QUESTIONS = ("Name three rivers.", "How is bread made?", "Why is the sky blue?")
AT_ONCE = 8
ROUND_BATCH_SIZES = (2, 4, 8)
"""A right engine may compile a variant for each of these, once."""
NEW_BATCH_SIZES = (3, 5, 6, 7)
MORE_WORDS = 4
"""Such variants differ by the count's remainder too."""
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
    message = tested.chat(question, NEW_TOKENS).choices[0].message
    return sane(thoughts(message) + (message.content or ""), tested.trained)


def chat(tested: ServerUnderTest) -> str:
    return _distinct([_chat_text(tested, question) for question in QUESTIONS])


def streaming(tested: ServerUnderTest) -> str:
    def attempt(number: int) -> dict[str, tuple[Answer, Answer]]:
        prompt, question = PROMPTS[number], QUESTIONS[number]
        _chat_text(tested, question)  # Both of a pair find their prompt in the cache.
        text = "".join(piece.text or "" for piece in tested.stream_completion(prompt))
        deltas = [piece.delta for piece in tested.stream_chat(question, NEW_TOKENS)]
        said = "".join(thoughts(delta) + (delta.content or "") for delta in deltas)
        # A reasoning parser may trim the space between the two fields.
        chats = [Answer("".join(each.split())) for each in (said, _chat_text(tested, question))]
        return {
            "a streamed completion adds up to another text": (Answer(text), tested.answer(prompt)),
            "a streamed chat adds up to another text": (chats[0], chats[1]),
        }

    require_agreement(attempt)
    return "it adds up to the same text"


def same_answer_twice(tested: ServerUnderTest) -> str:
    require_agreement(
        lambda number: {
            "greedy answers differ": (tested.answer(PROMPTS[number]), tested.answer(PROMPTS[number]))
        }
    )
    return "they agree"


def _numbered(count: int, first: int = 1) -> list[str]:
    return [f"{first + number}. {PROMPTS[number % len(PROMPTS)]}" for number in range(count)]


def first_token_on_time(tested: ServerUnderTest) -> str:
    """A kernel that compiles for each batch size makes the first batch of most sizes late.

    Single prompts as long as the batches come first. A right engine compiles a few variants for token counts.
    """

    def seconds(size: int) -> float:
        start = time.monotonic()
        concurrently(lambda prompt: tested.ask(prompt, max_tokens=2).choices[0], _numbered(size))
        return time.monotonic() - start

    for size, more in itertools.product(range(1, AT_ONCE + 1), range(MORE_WORDS)):
        tested.ask(" ".join([str(size), *["a"] * more, *_numbered(size)]), max_tokens=1)
    for size in ROUND_BATCH_SIZES:
        seconds(size)
    times = {size: (seconds(size), min(seconds(size), seconds(size))) for size in NEW_BATCH_SIZES}
    late = [size for size, (new, old) in times.items() if new > max(LATE_FACTOR * old, old + LATE_SECONDS)]
    if len(late) > len(times) // 2:
        new, old = times[late[-1]]
        raise Wrong(f"{len(late)} of {len(times)} new batch sizes were late: {new:.2f} s, then {old:.2f} s")
    return f"{len(times) - len(late)} of {len(times)} new batch sizes"


def concurrent_requests(tested: ServerUnderTest) -> str:
    for attempt in range(TRIES):
        prompts = _numbered(AT_ONCE, 1 + attempt * AT_ONCE)
        batch = concurrently(tested.answer, prompts)
        _distinct([answer.text for answer in batch])
        alike = sum(said.agrees_with(tested.answer(p)) for p, said in zip(prompts, batch, strict=True))
        verdict = f"{alike} of {AT_ONCE} sent together agree with the same sent alone"
        if alike >= AT_ONCE - 1:
            return verdict
    raise Wrong(f"only {verdict}, in the last of {TRIES} tries")


CHECKS: dict[str, Callable[[ServerUnderTest], str]] = {
    "plugin ran": plugin_ran,
    "completions": completions,
    "chat": chat,
    "streaming": streaming,
    "same answer twice": same_answer_twice,
    "first token on time": first_token_on_time,  # Before any other check has made a batch.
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
    """Raises if the server stops answering, never stops, or refuses the key."""
    for name, check in checks.items():
        start = time.monotonic()
        try:
            verdict, detail = "passed", check(tested)
        except Skipped as reason:
            verdict, detail = "skipped", str(reason)
        except (TooLarge, *NO_ANSWER, *UNAUTHORIZED):
            raise
        except Incomplete as error:
            verdict, detail = "failed", f"the answer is incomplete: {error}"
        except MALFORMED as error:
            verdict, detail = "failed", f"the answer is not in OpenAI's format ({error})"
        except openai.APIError as error:
            verdict, detail = "failed", describe_error(error)
        except Wrong as error:
            verdict, detail = "failed", str(error)
        yield Result(name, verdict, detail, time.monotonic() - start)
