"""Checks on long prompts. Each hides a number (the needle) far from its end, for a trained model to find."""

import uuid

from ..filler import filler
from .answers import Answer, Skipped, Wrong, require_agreement
from .under_test import NEW_TOKENS, ServerUnderTest

LENGTHS = (2048, 16_384)
"""Past the first length M3's attention is sparse. Past the second, the engines prefill in several chunks."""
CODE = "48213"
NEEDLE = f"The code of the vault is {CODE}. Remember the code of the vault."
QUESTION = "As it says above, the code of the vault is"


def _sentences_for(tested: ServerUnderTest, tokens: int) -> int:
    """How many filler sentences make a prompt of a little more than `tokens`."""
    target, sample = tokens + tokens // 8, 40
    if tested.context is not None and target + tokens // 16 + 4 * NEW_TOKENS > tested.context:
        raise Skipped(f"the context is {tested.context:,} tokens")
    if tested.context is None and tokens > LENGTHS[0]:
        raise Skipped("the server does not state its context; give --context")
    usage = tested.ask(" ".join(filler("sample", sample)), max_tokens=1).usage
    if not usage or not usage.prompt_tokens:
        raise Skipped("the server does not count a prompt's tokens")
    return int(sample * target // usage.prompt_tokens)


def _text(name: str, sentences: int, ending: str = "") -> str:
    """A new `name` misses the prefix cache. Texts with the same name share all but their last third."""
    start, own = filler("start", sentences - sentences // 3), filler(ending, sentences // 3)
    start.insert(len(start) // 3, NEEDLE)
    return " ".join([f"Record {name}.", *start, *own, QUESTION])


def long_prompt(tokens: int, tested: ServerUnderTest) -> str:
    answer = tested.answer(_text(uuid.uuid4().hex[:8], _sentences_for(tested, tokens)))
    if (answer.prompt_tokens or 0) <= tokens:
        raise Wrong(f"the server counted only {answer.prompt_tokens or 0:,} tokens in the prompt")
    if tested.trained and CODE not in answer.text:
        raise Wrong(f"it missed the needle, {CODE}, in {answer.prompt_tokens:,} tokens: {answer.text[:50]!r}")
    return f"{answer.prompt_tokens:,} tokens" + (", needle found" if tested.trained else ", no loop or junk")


def prefix_hits(tested: ServerUnderTest) -> str:
    """A full or partial hit in the prefix cache must not change the answer."""
    sentences = _sentences_for(tested, LENGTHS[0])
    hits: list[int | None] = []

    def attempt(_: int) -> dict[str, tuple[Answer, Answer]]:
        name = uuid.uuid4().hex[:8]
        first, second = (_text(name, sentences, ending) for ending in "ab")
        cold, full, partial, again = (tested.answer(text, name) for text in (first, first, second, second))
        hits[:] = full.cached_tokens, partial.cached_tokens
        return {
            "a full hit differs from a cold prompt": (cold, full),
            "a partial hit differs from a full one": (partial, again),
            # A new `cache_salt` misses the prefix cache, on servers that support that field.
            "a partial hit differs from a cold prompt": (partial, tested.answer(second, f"{name}-cold")),
        }

    require_agreement(attempt)
    full, partial = hits
    if not full:
        how = "vLLM needs --enable-prompt-tokens-details for that, SGLang --enable-cache-report"
        raise Skipped(f"the answers agree, but the server reported no cache hit ({how})")
    if not partial:
        raise Skipped("the answers agree, but the server reported no partial hit")
    return f"they agree, with {full:,} and {partial:,} tokens cached"
