"""Judge generated text: whether it is junk, and whether two answers differ by more than rounding."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..replies import BadReply

LOOP_REPEATS = {True: 6, False: 16}
"""How many repeats make a loop, keyed by whether the model is trained. Untrained ones repeat more."""
NEAR_TIE = 0.5
"""The gap in log-probability within which rounding may swap two tokens."""
TRIES = 3


class Wrong(BadReply):
    """The reply is complete, but the answer in it cannot be right."""


class Skipped(Exception):
    """The check cannot apply to this server."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    tokens: Sequence[str] = ()
    top_logprobs: Sequence[Mapping[str, float]] = ()
    """At each token, the log-probabilities of the likeliest ones, if the server gives them."""

    def agrees_with(self, other: "Answer") -> bool:
        """True for the same text, or if the first differing token was a near tie in both answers."""
        if self.text.strip() == other.text.strip():
            return True
        steps = zip(self.tokens, self.top_logprobs, other.tokens, other.top_logprobs, strict=False)
        for mine, my_top, theirs, their_top in steps:
            if mine != theirs:
                return _is_near_tie(my_top, theirs) and _is_near_tie(their_top, mine)
        return False


def _is_near_tie(top_logprobs: Mapping[str, float], token: str) -> bool:
    return bool(top_logprobs) and max(top_logprobs.values()) - top_logprobs.get(token, -math.inf) <= NEAR_TIE


def sane(text: str | None, trained: bool) -> str:
    """Return `text`, unless it is empty, binary junk or a loop."""
    if not text or not text.strip():
        raise Wrong("the answer is empty")
    if "\0" in text:
        raise Wrong("the answer holds NUL bytes")
    if text.count("\ufffd") > len(text) // 4:
        raise Wrong(f"the answer is not text: {text[:40]!r}")
    if unit := _loop(text, LOOP_REPEATS[trained]):
        raise Wrong(f"the answer repeats {unit[:40]!r} for ever")
    return text


def _loop(text: str, repeats: int) -> str | None:
    """The repeated piece, if at least the second half of the text is that piece, `repeats` times or more."""
    half = text[len(text) - len(text) // 2 :]
    period = half.find(half[: len(half) // 2], 1)  # In a loop, its start recurs after one period.
    tail = text[-max(repeats * period, len(half)) :]
    loops = 0 < period <= len(text) // repeats and tail[period:] == tail[:-period]
    return tail[-period:] if loops else None


def require_agreement(attempt: Callable[[int], Mapping[str, tuple[Answer, Answer]]]) -> None:
    """Fail unless each pair of answers agrees in at least one of `TRIES` attempts, each on a new prompt.

    `attempt` returns the pairs, keyed by the message to give if they differ. One disagreement proves nothing:
    rounding depends on the batch and the cache, and sometimes changes the choice of an expert or a block.
    A real fault makes the answers differ every time.
    """
    settled: set[str] = set()
    for number in range(TRIES):
        pairs = attempt(number)
        settled |= {name for name, (first, second) in pairs.items() if first.agrees_with(second)}
        if settled >= set(pairs):
            return
    name = next(name for name in pairs if name not in settled)
    first, second = pairs[name]
    raise Wrong(f"{name} in {TRIES} tries of {TRIES}: {first.text[:50]!r} against {second.text[:50]!r}")
