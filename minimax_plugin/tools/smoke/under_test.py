"""The server under test, reached through the official `openai` client."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..client import Endpoint, TooLarge, connect as connect, reply
from ..errors import first_line
from .answers import Answer, Wrong, sane
from .workers import Expected

NEW_TOKENS = 24


@dataclass
class ServerUnderTest(Endpoint):
    context: int | None
    trained: bool
    status_folder: Path | None = None
    expected: Expected = field(default_factory=Expected)

    def ask(self, prompt: str, **options: Any) -> Any:
        options = {"model": self.model, "max_tokens": NEW_TOKENS, "temperature": 0, **options}
        return reply(self.seconds, lambda: self.client.completions.create(prompt=prompt, **options))

    def chat(self, question: str, max_tokens: int, **options: Any) -> Any:
        options = {"model": self.model, "max_tokens": max_tokens, "temperature": 0, **options}
        messages: Any = [{"role": "user", "content": question}]
        return reply(self.seconds, lambda: self.client.chat.completions.create(messages=messages, **options))

    def answer(self, prompt: str, cache_salt: str | None = None) -> Answer:
        """A greedy completion that is neither empty nor a loop."""
        options: dict[str, Any] = {"logprobs": 5} if self._takes_logprobs else {}
        if cache_salt and self._takes_salt:
            options["extra_body"] = {"cache_salt": cache_salt}
        said = self.ask(prompt, **options)
        choice, usage = said.choices[0], said.usage
        return Answer(
            sane(choice.text, self.trained),
            prompt_tokens=usage and usage.prompt_tokens,
            cached_tokens=usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens,
            tokens=(choice.logprobs and choice.logprobs.tokens) or (),
            rivals=(choice.logprobs and choice.logprobs.top_logprobs) or (),
        )

    def streamed(self, stream: Iterable[Any]) -> list[Any]:
        """The choice in each chunk of a stream, which must end in time."""
        try:
            return reply(
                self.seconds, lambda: [each for chunk in stream for each in (chunk.choices or ())[:1]]
            )
        except TooLarge:
            raise
        except TimeoutError:
            raise Wrong(f"the stream had not ended after {self.seconds:g} s") from None
        except Exception as error:  # Older clients let their HTTP library's errors through.
            raise Wrong(f"the stream broke off ({first_line(error)})") from None

    @cached_property
    def _takes_logprobs(self) -> bool:
        return self.takes(logprobs=5)

    @cached_property
    def _takes_salt(self) -> bool:
        return self.takes(cache_salt="smoke")


def thoughts(message: Any) -> str:
    """The reasoning in a chat message or in a piece of one, under either name that engines give it."""
    return getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
