"""The server under test, reached through the official `openai` client."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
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
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Chat:
    """A chat reply. The pieces of a stream are joined as clients join them."""

    reasoning: str = ""
    content: str = ""
    calls: dict[int, ToolCall] = field(default_factory=lambda: defaultdict(ToolCall))
    finish_reason: str | None = None
    logprobs: list[Any] = field(default_factory=list)
    """An entry for each token, if they were asked for."""

    def add(self, message: Any, streamed: bool) -> None:
        # The engines use two names for the reasoning field.
        self.reasoning += getattr(message, "reasoning", "") or getattr(message, "reasoning_content", "") or ""
        self.content += message.content or ""
        for position, piece in enumerate(message.tool_calls or ()):
            if streamed and piece.index is None:
                raise Wrong("a piece of a call has no index when streaming")
            call = self.calls[piece.index if streamed else position]
            call.id = piece.id or call.id
            if piece.function:
                call.name += piece.function.name or ""
                call.arguments += piece.function.arguments or ""


@dataclass
class ServerUnderTest(Endpoint):
    trained: bool = True
    status_folder: Path | None = None
    expected: Expected = field(default_factory=Expected)
    gauges: Gauges | None = None
    """What its `/metrics` showed. `None` if `smoke` started it, and so knows whose the status folder is."""

    def ask(self, prompt: str, **fields: Any) -> Any:
        """A completion, or with `stream=True` the list of its chunks."""
        return self._send(self.client.api.completions.create, prompt=prompt, **fields)

    def chat(self, question: str, stream: bool = False, **fields: Any) -> Chat:
        messages, chat = [{"role": "user", "content": question}], Chat()
        reply = self._send(
            self.client.api.chat.completions.create, messages=messages, stream=stream, **fields
        )
        for choice in (chunk.choices[0] for chunk in (reply if stream else [reply]) if chunk.choices):
            chat.finish_reason = choice.finish_reason or chat.finish_reason
            chat.logprobs += (choice.logprobs and choice.logprobs.content) or ()
            if message := choice.delta if stream else choice.message:
                chat.add(message, stream)
        return chat

    def answer(self, prompt: str, cache_salt: str | None = None) -> Answer:
        """A greedy completion that is neither empty nor a loop."""
        salt = self.if_accepted("cache_salt", cache_salt) if cache_salt else {}
        said = self.ask(prompt, extra_body=self.if_accepted("logprobs", 5) | salt)
        choice, usage = said.choices[0], said.usage
        return Answer(
            sane(choice.text, self.trained),
            prompt_tokens=usage and usage.prompt_tokens,
            cached_tokens=usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens,
            tokens=(choice.logprobs and choice.logprobs.tokens) or (),
            top_logprobs=(choice.logprobs and choice.logprobs.top_logprobs) or (),
        )

    def streamed_answer(self, prompt: str) -> Answer:
        chunks = self.ask(prompt, stream=True, extra_body=self.if_accepted("logprobs", 5))
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
        logprobs = [choice.logprobs for choice in choices if choice.logprobs]
        return Answer(
            "".join(choice.text or "" for choice in choices),
            tokens=[token for each in logprobs for token in each.tokens or ()],
            top_logprobs=[top for each in logprobs for top in each.top_logprobs or ()],
        )

    def chat_answer(self, question: str, stream: bool) -> Answer:
        """Its text has no spaces, since a reasoning parser may trim the one before the content."""
        fields = {"logprobs": True, "top_logprobs": 5} if self.if_accepted("logprobs", 5) else {}
        reply = self.chat(question, stream, **fields)
        return Answer(
            "".join(sane(reply.reasoning + reply.content, self.trained).split()),
            tokens=[each.token for each in reply.logprobs],
            top_logprobs=[
                {top.token: top.logprob for top in each.top_logprobs or ()} for each in reply.logprobs
            ],
        )

    def _send(self, create: Callable[..., Any], **fields: Any) -> Any:
        request = {"model": self.model, "max_tokens": NEW_TOKENS, "temperature": 0, **fields}
        reply, streamed = self.client.run(create(**request)), fields.get("stream")
        try:
            chunks = self.client.run(collect(reply)) if streamed else [reply]
        except NoReply as error:
            if isinstance(error.__cause__, TimeoutError):  # The server is up, so the other checks can run.
                raise Wrong(f"the stream had not ended after {self.client.seconds:g} s") from None
            raise
        require_complete(request, [chunk.to_dict(warnings=False) for chunk in chunks])
        return chunks if streamed else reply
