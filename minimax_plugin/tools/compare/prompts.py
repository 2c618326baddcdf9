"""The prompts that both servers get, with their lengths as the stock server counts them."""

import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..arguments import MAX_PROMPT_TOKENS
from ..errors import CannotRun
from ..filler import filler
from .sides import Sides

DENSE_TOKENS = 2048
"""Up to this length M3 attends to every block, so only later tokens depend on the indexer."""
NEW_TOKENS = 128
"""How many tokens each server samples after a prompt."""
SPARE_TOKENS = 32
"""Context kept free for the unique line that starts a timed prompt, and for the engine's own use."""
LONGEST, LONGEST_IF_UNSTATED = 32_768, 4096
"""The default for `--longest`, and the default when neither server states its context length."""
SHORT_LEDGER_TOKENS, LONG_LEDGERS = 1500, 4
OPENINGS = (
    "The lighthouse keeper had not spoken to anyone for a month when the boat came. She",
    "import csv\n\n\ndef totals_by_customer(path):\n",
    "Why do bridges have expansion joints? There are three reasons. First,",
    "从前,山脚下有一个小村庄。村里的老人常说",
)


class Prompt(NamedTuple):
    name: str
    text: str
    tokens: int


def is_long(prompt_tokens: int) -> bool:
    return prompt_tokens >= DENSE_TOKENS


def counted(sides: Sides, texts: Mapping[str, str]) -> Iterator[Prompt]:
    """Each named text with its token count. One that does not fit both servers is refused."""
    for name, text in texts.items():
        with sides.stock.asked(name):
            tokens = int(sides.stock.complete(text, max_tokens=1, temperature=0)["usage"]["prompt_tokens"])
        if not 0 < tokens <= (room := _max_tokens(sides)):
            raise CannotRun(f"{name} has {tokens:,} tokens, and there is room for 1 to {room:,}")
        yield Prompt(name, text, tokens)


def _max_tokens(sides: Sides) -> int:
    return min(
        [MAX_PROMPT_TOKENS, *(side.context - NEW_TOKENS - SPARE_TOKENS for side in sides if side.context)]
    )


def built_in(sides: Sides, longest: int | None) -> Iterator[Prompt]:
    """Four short openings, one short ledger, and four long ledgers of up to `longest` tokens."""
    yield from counted(sides, {f"built-in opening {number}": text for number, text in enumerate(OPENINGS, 1)})
    stated = any(side.context for side in sides)
    room = _max_tokens(sides) * 19 // 20  # With a margin, since a ledger's token count is only estimated.
    longest = min(longest or (LONGEST if stated else LONGEST_IF_UNSTATED), room)
    lengths = [min(SHORT_LEDGER_TOKENS, longest)]
    if is_long(longest):
        first = min(2 * DENSE_TOKENS, longest)
        lengths += [first + (longest - first) * step // (LONG_LEDGERS - 1) for step in range(LONG_LEDGERS)]
    # Each ledger is sized in characters, by the characters per token of the one before it.
    (last,) = counted(sides, {"a built-in sample": _ledger(0, 600)})
    for seed, tokens in enumerate(lengths, 1):
        (last,) = counted(
            sides, {f"built-in ledger {seed}": _ledger(seed, tokens * len(last.text) // last.tokens)}
        )
        yield last


def _ledger(seed: int, characters: int) -> str:
    """A text in which every other line copies a random earlier one, so predicting it needs distant blocks."""
    rng, entries = random.Random(seed), []
    lines = [f"Ledger {seed}. Each new entry is followed by a copy of an old one."]
    for number, sentence in enumerate(filler(str(seed), characters // 80 + 1), 1001):
        entries.append(f"{number}, code {rng.randrange(10_000, 100_000)}: {sentence}")
        lines += [f"Entry {entries[-1]}", f"Copy of {rng.choice(entries)}"]
    return "\n".join(lines)[: max(characters, 1)]
