"""The one test of whether a server sent all that was asked for. Every generated reply passes through it."""

from collections.abc import Mapping, Sequence
from typing import Any

NORMAL_ENDS = ("stop", "length", "tool_calls")
"""Values of `finish_reason`. The engines also end a request with `abort` or `error`, under HTTP 200."""
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, RecursionError)
"""What code raises when it reads a reply that is not in OpenAI's format."""


class BadReply(Exception):
    """The server replied with an error or only in part, so no figure or verdict may rest on it."""


def require_complete(request: Mapping[str, Any], chunks: Sequence[Mapping[str, Any]]) -> None:
    """`chunks` are the events of a stream, or the whole reply as the only item."""
    for chunk in chunks:
        if chunk.get("error"):
            raise BadReply(f"the reply ended with the error {chunk['error']}")
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or ()]
    if not choices and not request.get("stream"):
        raise ValueError("it holds no choices")
    ends = {each.get("index") or 0: each["finish_reason"] for each in choices if each.get("finish_reason")}
    prompts = _count_prompts(request)
    for index in range(prompts):
        if index not in ends:
            raise BadReply("the reply ended without a finish_reason")
        if ends[index] not in NORMAL_ENDS:
            raise BadReply(f"the reply ended early: its finish_reason is {ends[index]!r}")

    reached_limit = set(ends.values()) == {"length"}
    if reached_limit or request.get("ignore_eos"):
        wanted, generated = prompts * request["max_tokens"], generated_tokens(chunks)
        if generated is None and not reached_limit:
            raise BadReply(f"the reply stopped before its {wanted} tokens, despite ignore_eos")
        if generated is not None and generated < wanted:
            raise BadReply(f"the reply stopped after {generated} of {wanted} tokens")


def generated_tokens(chunks: Sequence[Mapping[str, Any]]) -> int | None:
    """The lower of the server's own count and the number of token ids that it sent, if it gave either."""
    stated = [chunk["usage"].get("completion_tokens") for chunk in chunks if chunk.get("usage")]
    ids = [choice.get("token_ids") for chunk in chunks for choice in chunk.get("choices") or ()]
    counts = [*stated[-1:], sum(len(each or ()) for each in ids) or None]
    return min((count for count in counts if count is not None), default=None)


def _count_prompts(request: Mapping[str, Any]) -> int:
    """A list of token ids is one prompt. A list of anything else is a batch."""
    prompt = request.get("prompt")
    return len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
