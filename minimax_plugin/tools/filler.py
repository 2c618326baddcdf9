"""Seeded sentences that pad a prompt to a given length."""

import random

_PEOPLE = ("The baker", "A sailor", "The teacher", "Her cousin", "The old miller", "A traveller")
_DEEDS = ("walked past", "painted", "wrote about", "looked for", "came back to", "spoke of")
_PLACES = ("the river.", "the garden.", "the bridge.", "the market.", "the harbour.", "the orchard.")


def filler(seed: str, sentences: int) -> list[str]:
    rng = random.Random(seed)
    return [" ".join(map(rng.choice, (_PEOPLE, _DEEDS, _PLACES))) for _ in range(sentences)]
