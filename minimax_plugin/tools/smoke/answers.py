"""What a server said, and whether a right one could have said it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

LOOP_REPEATS = {True: 6, False: 16}
"""By whether the model is trained. One that is not may rightly go round a few tokens."""
NEAR_TIE = 0.5
"""The gap in log-probability within which rounding may swap two tokens."""
TRIES = 3


class Wrong(Exception):
    """The server answered, and the answer cannot be right."""


class Skipped(Exception):
    """The check cannot apply to this server."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    tokens: Sequence[str] = ()
    rivals: Sequence[Mapping[str, float]] = ()
    """At each token, the log-probabilities of the likeliest ones, if the server gives them."""

    def agrees_with(self, other: "Answer") -> bool:
        """The same text, or two that part where both found the choice a near tie."""
        if self.text.strip() == other.text.strip():
            return True
        steps = zip(self.tokens, self.rivals, other.tokens, other.rivals, strict=False)
        for mine, my_rivals, theirs, their_rivals in steps:
            if mine != theirs:
                return _close_second(my_rivals, theirs) and _close_second(their_rivals, mine)
        return False


def _close_second(rivals: Mapping[str, float], token: str) -> bool:
    return bool(rivals) and max(rivals.values()) - rivals.get(token, -math.inf) <= NEAR_TIE


def sane(text: str | None, trained: bool) -> str:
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
    """What the second half of the text, or more, consists of, if that is one piece many times over."""
    half = text[len(text) - len(text) // 2 :]
    period = half.find(half[: len(half) // 2], 1)  # In a loop, the first place where its start comes again.
    tail = text[-max(repeats * period, len(half)) :]
    loops = 0 < period <= len(text) // repeats and tail[period:] == tail[:-period]
    return tail[-period:] if loops else None


def require_agreement(attempt: Callable[[int], Mapping[str, tuple[Answer, Answer]]]) -> None:
    """Each named pair must agree in one attempt of a few, each with a prompt of its own.

    Rounding differs with the batch and the cache, and now and then it changes an expert or a block,
    which moves an answer by more than a near tie. A fault does so every time.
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
