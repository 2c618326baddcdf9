"""The server under test, reached through the official `openai` client."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai

from ..errors import CannotRun
from .answers import Answer, Wrong, sane
from .key import KEY_VARIABLE

NEW_TOKENS = 24
ANSWER_SECONDS = 180
REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError)
KEY_REFUSALS = (openai.AuthenticationError, openai.PermissionDeniedError)


def connect(url: str, seconds: float = ANSWER_SECONDS, key: str | None = None) -> openai.OpenAI:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.query:
        raise CannotRun(f"the URL must look like http://HOST:PORT; a key goes in {KEY_VARIABLE}")
    if key and not (key.isascii() and key.isprintable()):
        raise CannotRun(f"{KEY_VARIABLE} holds characters that no key has")
    through_proxies = parts.hostname not in ("127.0.0.1", "localhost", "::1")
    return openai.OpenAI(
        base_url=parts._replace(path=parts.path.rstrip("/") or "/v1").geturl(),
        api_key=key or "none",
        timeout=seconds,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=through_proxies),
    )


def listed_models(client: openai.OpenAI) -> dict[str, dict[str, Any]]:
    """What the server says of each model: nothing, if it has no such page."""
    try:
        models = [model.to_dict(warnings=False) for model in client.models.list().data]
        return {str(model["id"]): model for model in models if isinstance(model.get("id"), str)}
    except KEY_REFUSALS:
        raise
    except (openai.APIStatusError, AttributeError, TypeError, ValueError):
        return {}


def stated_context(model: dict[str, Any]) -> int | None:
    text = str(model.get("max_model_len"))
    return int(text) if text.isdecimal() else None


@dataclass
class ServerUnderTest:
    client: openai.OpenAI
    model: str
    context: int | None
    trained: bool
    status_folder: Path | None = None
    seconds: float = ANSWER_SECONDS

    def ask(self, prompt: str, **options: Any) -> Any:
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, **options}
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def chat(self, question: str, max_tokens: int, **options: Any) -> Any:
        messages: Any = [{"role": "user", "content": question}]
        return self.client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=max_tokens, temperature=0, **options
        )

    def answer(self, prompt: str, cache_salt: str | None = None) -> Answer:
        """A greedy completion that is neither empty nor a loop."""
        options: dict[str, Any] = {"logprobs": 5} if self._takes_logprobs else {}
        if cache_salt and self._takes_salt:
            options["extra_body"] = {"cache_salt": cache_salt}
        reply = self.ask(prompt, **options)
        choice, usage = reply.choices[0], reply.usage
        return Answer(
            sane(choice.text, self.trained),
            prompt_tokens=usage and usage.prompt_tokens,
            cached_tokens=usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens,
            tokens=(choice.logprobs and choice.logprobs.tokens) or (),
            rivals=(choice.logprobs and choice.logprobs.top_logprobs) or (),
        )

    def streamed(self, stream: Iterable[Any]) -> Iterator[Any]:
        """The choice in each chunk of a stream, which must end in time."""
        deadline = time.monotonic() + self.seconds
        try:
            for chunk in stream:
                if time.monotonic() > deadline:
                    raise Wrong(f"the stream had not ended after {self.seconds:g} s")
                yield from (chunk.choices or ())[:1]
        except (Wrong, openai.APITimeoutError):
            raise
        except Exception as error:  # Older clients let their HTTP library's errors through.
            raise Wrong(f"the stream broke off ({error.__cause__ or error})") from None

    @cached_property
    def _takes_logprobs(self) -> bool:
        return self._takes(logprobs=5)

    @cached_property
    def _takes_salt(self) -> bool:
        return self._takes(extra_body={"cache_salt": "smoke"})

    def _takes(self, **options: Any) -> bool:
        try:
            self.ask("Hello", max_tokens=1, **options)
        except REFUSALS:
            return False
        return True


def thoughts(message: Any) -> str:
    """The reasoning in a chat message or in a piece of one, under either name that engines give it."""
    return getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
