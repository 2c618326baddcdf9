"""Log-probabilities of the same tokens from both servers.

Each server samples a continuation of a prompt, in a batch. That gives log-probabilities from its decode.
The prompt and the continuation are then sent back as one prompt, alone, which gives those of its prefill.
Both engines bypass their prefix caches when asked for a prompt's log-probabilities.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..client import HttpError, Rejected
from ..endpoint import concurrently
from ..errors import CannotRun
from ..replies import MALFORMED
from .prompts import NEW_TOKENS, Prompt, is_long
from .sides import Side, Sides

MIN_SAMPLES = 4
"""For short prompts, and again for long ones, so that no mean rests on a few tokens."""

WHOLE_DISTRIBUTION = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
"""vLLM takes any of these that a request leaves out from the checkpoint's generation_config.json."""
NOT_JSON = "Out of range float values"
"""Python's JSON encoder says this of NaN and infinity, and vLLM passes it on as HTTP 400."""

Logprobs = list[float | None]
"""`None` where a server gave no finite number."""


@dataclass(frozen=True)
class Sample:
    prompt_tokens: int
    stock_decode: Logprobs
    stock_prefill: Logprobs
    plugin_prefill: Logprobs
    """The three above score the tokens that the stock server sampled."""
    plugin_decode: Logprobs
    stock_prefill_of_plugin: Logprobs
    """The two above score the tokens that the plugin's server sampled."""


class NotFinite(Exception):
    """A server could not send its reply, because a log-probability in it was NaN or infinite."""

    def __init__(self, side: Side) -> None:
        super().__init__(f"{side} gave NaN or infinity")
        self.side = side


class _Continuation(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: Logprobs


def _logprobs(choice: Any, start: int, count: int) -> Logprobs:
    values = choice["logprobs"]["token_logprobs"][start : start + count]
    if len(values) != count or not count:
        raise ValueError(f"{len(values)} log-probabilities for {count} tokens")
    return [float(value) if value is not None and math.isfinite(value) else None for value in values]


def _score(side: Side, prompt: str | list[int], **fields: Any) -> Any:
    """The one choice of a completion with log-probabilities."""
    try:
        (choice,) = side.complete(prompt, logprobs=1, **WHOLE_DISTRIBUTION, **fields)["choices"]
    except HttpError as error:
        if NOT_JSON in str(error):
            raise NotFinite(side) from None
        raise
    return choice


def _decode(side: Side, text: str, count: int = NEW_TOKENS) -> _Continuation:
    """Sampled, not greedy: the top token is often so likely that no fault moves its log-probability."""
    choice = _score(side, text, max_tokens=count, ignore_eos=True, return_token_ids=True)
    prompt, tokens = list(choice["prompt_token_ids"]), list(choice["token_ids"])
    return _Continuation(prompt, tokens, _logprobs(choice, 0, len(tokens)))


def _prefill(side: Side, sampled: _Continuation) -> Logprobs:
    choice = _score(side, sampled.prompt + sampled.tokens, max_tokens=1, echo=True)
    return _logprobs(choice, len(sampled.prompt), len(sampled.tokens))


def why_unsupported(side: Side) -> str | None:
    """Why this server cannot give the log-probabilities that a sample needs, or `None` if it can."""
    what = "with token ids"
    with side.asked("a request for log-probabilities"):
        try:
            sampled = _decode(side, "Hello, world", 2)
            what = "for a prompt"
            _prefill(side, sampled)
        except Rejected as error:
            return f"{side} gives no log-probabilities {what} ({error})"
        except MALFORMED:
            return f"{side} gives no log-probabilities {what}"
    return None


def repeated_to_minimum(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Repeat the short prompts, and the long ones, until there are `MIN_SAMPLES` of each kind."""
    groups = ([prompt for prompt in prompts if is_long(prompt.tokens) == long] for long in (False, True))
    return [prompt for group in groups if group for prompt in group * math.ceil(MIN_SAMPLES / len(group))]


def sample(sides: Sides, prompts: Sequence[Prompt], concurrency: int) -> Iterator[Sample]:
    def decode(side: Side, prompt: Prompt) -> _Continuation:
        with side.asked(prompt.name):
            return _decode(side, prompt.text)

    def prefill(side: Side, prompt: Prompt, sampled: _Continuation) -> Logprobs:
        with side.asked(prompt.name):
            return _prefill(side, sampled)

    for start in range(0, len(prompts), concurrency):
        batch = prompts[start : start + concurrency]
        sampled = [concurrently(partial(decode, side), batch) for side in sides]
        for prompt, stocks, plugins in zip(batch, *sampled, strict=True):
            if stocks.prompt != plugins.prompt:
                raise CannotRun(f"the servers tokenize {prompt.name} differently; do they serve one model?")
            yield Sample(
                len(stocks.prompt),
                stock_decode=stocks.logprobs,
                stock_prefill=prefill(sides.stock, prompt, stocks),
                plugin_prefill=prefill(sides.plugin, prompt, stocks),
                plugin_decode=plugins.logprobs,
                stock_prefill_of_plugin=prefill(sides.stock, prompt, plugins),
            )
