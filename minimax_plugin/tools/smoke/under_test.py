"""The server under test, reached through the official `openai` client."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..client import NoReply, collect
from ..endpoint import Endpoint
from ..metrics import Gauges
from ..replies import require_complete
from .answers import Answer, Wrong, sane
from .workers import Expected

NEW_TOKENS = 24


@dataclass
class ServerUnderTest(Endpoint):
    context: int | None
    trained: bool
    status_folder: Path | None = None
    expected: Expected = field(default_factory=Expected)
    gauges: Gauges | None = None
    """What its `/metrics` showed. `None` if `smoke` started it, and so knows whose the status folder is."""

    def ask(self, prompt: str, **options: Any) -> Any:
        return self._whole(self.client.api.completions.create, {"prompt": prompt, **options})

    def chat(self, question: str, max_tokens: int, **options: Any) -> Any:
        return self._whole(self.client.api.chat.completions.create, _chat(question, max_tokens, options))

    def stream_completion(self, prompt: str) -> list[Any]:
        return self._streamed(self.client.api.completions.create, {"prompt": prompt})

    def stream_chat(self, question: str, max_tokens: int, **options: Any) -> list[Any]:
        return self._streamed(self.client.api.chat.completions.create, _chat(question, max_tokens, options))

    def answer(self, prompt: str, cache_salt: str | None = None) -> Answer:
        """A greedy completion that is neither empty nor a loop."""
        options: dict[str, Any] = {"logprobs": 5} if self._accepts_logprobs else {}
        if cache_salt and self._accepts_salt:
            options["extra_body"] = {"cache_salt": cache_salt}
        said = self.ask(prompt, **options)
        choice, usage = said.choices[0], said.usage
        return Answer(
            sane(choice.text, self.trained),
            prompt_tokens=usage and usage.prompt_tokens,
            cached_tokens=usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens,
            tokens=(choice.logprobs and choice.logprobs.tokens) or (),
            top_logprobs=(choice.logprobs and choice.logprobs.top_logprobs) or (),
        )

    def _request(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"model": self.model, "max_tokens": NEW_TOKENS, "temperature": 0, **fields}

    def _whole(self, create: Callable[..., Any], fields: dict[str, Any]) -> Any:
        request = self._request(fields)
        said = self.client.run(create(**request))
        require_complete(request, [said.to_dict(warnings=False)])
        return said

    def _streamed(self, create: Callable[..., Any], fields: dict[str, Any]) -> list[Any]:
        """The choice in each chunk of a stream, which must end in time."""
        request = self._request({**fields, "stream": True})
        stream = self.client.run(create(**request))
        try:
            chunks = self.client.run(collect(stream))
        except NoReply as error:
            if not isinstance(error.__cause__, TimeoutError):
                raise
            raise Wrong(f"the stream had not ended after {self.client.seconds:g} s") from None
        require_complete(request, [chunk.to_dict(warnings=False) for chunk in chunks])
        return [choice for chunk in chunks for choice in (chunk.choices or ())[:1]]

    @cached_property
    def _accepts_logprobs(self) -> bool:
        return self.accepts(logprobs=5)

    @cached_property
    def _accepts_salt(self) -> bool:
        return self.accepts(cache_salt="smoke")


def _chat(question: str, max_tokens: int, options: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens, **options}


def reasoning_of(message: Any) -> str:
    """The reasoning text of a chat message or delta. The engines use two names for that field."""
    return getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
