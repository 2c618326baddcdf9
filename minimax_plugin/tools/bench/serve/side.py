"""One server of a pair, and a request to it, timed as its client sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...replies import BadReply
from ...smoke.recipe import Recipe
from ...smoke.server import Server
from ...timing import Timing, median, timed
from ...tiny import tokenizer
from .weights import WORDS

Prompt = list[int]
_VOCABULARY = tokenizer.vocabulary()


@dataclass(frozen=True)
class Side:
    recipe: Recipe
    server: Server
    work: Path
    seed: int = 0
    """The same for the two servers that are compared, and different for each start of them."""

    def ask(self, prompts: Sequence[Prompt], tokens: int = 1) -> Timing:
        """The median over the prompts, which go in one request."""
        request = {"model": self.recipe.model, "prompt": prompts, "max_tokens": tokens}
        request |= {"temperature": 0, "ignore_eos": True, "stream": True}
        try:
            answers = timed(self.server.client.timed_lines(request), request)
        except (BadReply, ValueError) as error:
            raise self.server.failure(str(error)) from None
        said = [text.strip() for text, _ in answers]
        if said != [continuation(prompt, tokens).strip() for prompt in prompts]:
            raise self.server.failure(f"the server said {str(said)[:80]}, not what its weights give")
        return median(timing for _, timing in answers)


def continuation(prompt: Prompt, tokens: int) -> str:
    """The answer that both servers must give. Other tokens would activate other experts."""
    after = WORDS.index(prompt[-1]) + 1
    words = (_VOCABULARY[WORDS[(after + step) % len(WORDS)]] for step in range(tokens))
    return "".join(words).replace(tokenizer.SPACE, " ")
