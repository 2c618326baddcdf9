"""Checks on long texts. Each holds a number far from its end, which a trained model must find."""

import random
import uuid

from .answers import Answer, Skipped, Wrong, require_agreement
from .under_test import NEW_TOKENS, ServerUnderTest

LENGTHS = (2048, 16_384)
"""M3 attends to every block up to the first. Past the second, prefill comes in several chunks."""
CODE = "48213"
NEEDLE = f"The code of the vault is {CODE}. Remember the code of the vault."
QUESTION = "As it says above, the code of the vault is"
_PEOPLE = ("The baker", "A sailor", "The teacher", "Her cousin", "The old miller", "A traveller")
_DEEDS = ("walked past", "painted", "wrote about", "looked for", "came back to", "spoke of")
_PLACES = ("the river.", "the garden.", "the bridge.", "the market.", "the harbour.", "the orchard.")


def filler(seed: str, sentences: int) -> list[str]:
    rng = random.Random(seed)
    return [" ".join(map(rng.choice, (_PEOPLE, _DEEDS, _PLACES))) for _ in range(sentences)]


def _sentences_for(tested: ServerUnderTest, tokens: int) -> int:
    """How many come to a little more than `tokens`."""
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
    """Its name comes first, so that no cache holds it. Texts of one name differ in their last third."""
    start, own = filler("start", sentences - sentences // 3), filler(ending, sentences // 3)
    start.insert(len(start) // 3, NEEDLE)
    return " ".join([f"Record {name}.", *start, *own, QUESTION])


def _read(tested: ServerUnderTest, sentences: int, tokens: int) -> Answer:
    answer = tested.answer(_text(uuid.uuid4().hex[:8], sentences))
    if (answer.prompt_tokens or 0) <= tokens:
        raise Wrong(f"the server counted only {answer.prompt_tokens or 0:,} tokens in the prompt")
    return answer


def long_prompt(tokens: int, tested: ServerUnderTest) -> str:
    answer = _read(tested, _sentences_for(tested, tokens), tokens)
    if tested.trained and CODE not in answer.text:
        raise Wrong(f"it missed the needle, {CODE}, in {answer.prompt_tokens:,} tokens: {answer.text[:50]!r}")
    return f"{answer.prompt_tokens:,} tokens" + (", needle found" if tested.trained else ", no loop or junk")


def prefix_hits(tested: ServerUnderTest) -> str:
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
            # Another salt is another cache, where the server knows of salts.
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
