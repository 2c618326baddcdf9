"""Checks that only a trained model can pass."""

import json
import re

from ..client import Rejected
from .answers import Skipped, Wrong, sane
from .sample_tools import SNIPPET, WEATHER, Tool
from .under_test import Chat, ServerUnderTest

THINKING_TOKENS = 2048
KNOWN = {
    "What is the capital of France? Answer in one word.": "paris",
    "What is 12 plus 7? Answer with the number alone.": "19",
    "Which planet do we live on? Answer in one word.": "earth",
}
THINKING = re.compile(r"</?(\w{1,20}:)?think(ing)?>", re.IGNORECASE)
MARKUP = re.compile(
    r"</?(\w{1,20}:)?tool_calls?>|</(invoke|parameter)>|<(invoke|parameter) name="
    r"|\]<\][\w ]{1,30}\[>\[|\]~!?b[\[\]]|\[e~\["
)
"""Tool-call tags, and the special tokens around a turn or an image. None may reach a client."""
MAX_CALLS = 3
MODES = {False: "", True: " when streaming"}
"""Whether a request streams, and what messages then add."""


def _chat(tested: ServerUnderTest, question: str, stream: bool = False, **fields: object) -> Chat:
    """A chat reply with room for reasoning. Skips the check if the model is untrained."""
    if not tested.trained:
        raise Skipped("the model is not trained")
    max_tokens = min(THINKING_TOKENS, tested.context // 2) if tested.context else THINKING_TOKENS
    return tested.chat(question, stream, max_tokens=max_tokens, **fields)


def known_answers(tested: ServerUnderTest) -> str:
    for question, right in KNOWN.items():
        said = sane(_chat(tested, question).content, trained=True)
        if right not in said.lower():
            raise Wrong(f"to {question!r} it said {said[-50:]!r}. If it is not trained, give --untrained")
    return f"{len(KNOWN)} of {len(KNOWN)}"


def thinking_markers(tested: ServerUnderTest) -> str:
    for stream, how in MODES.items():
        content = _chat(tested, "Is 91 a prime number? Answer in one sentence.", stream).content
        _require_plain(sane(content, trained=True), "content", how)
    return "none in content, whole or streamed"


def _require_plain(text: str, field: str, how: str) -> None:
    for pattern, parser in ((THINKING, "reasoning"), (MARKUP, "tool-call")):
        if found := pattern.search(text):
            raise Wrong(f"{field} holds {found[0]}{how}; is the server's --{parser}-parser right?")


def _require_calls(tool: Tool, reply: Chat, how: str) -> None:
    calls, content = reply.calls.values(), reply.content
    if reply.finish_reason == "length" or len(calls) > MAX_CALLS:
        raise Wrong(f"the answer did not end{how}, after {len(calls)} calls")
    if not calls:
        raise Wrong(
            f"it called no tool{how} and said {content[:50]!r}; is the server's --tool-call-parser right?"
        )
    _require_plain(content, "content", how)
    for number, call in enumerate(calls, 1):
        which = f"call {number} of {len(calls)}"
        try:
            arguments = json.loads(call.arguments)
        except ValueError:
            arguments = None
        if call.name != tool.name or not isinstance(arguments, dict):
            raise Wrong(f"{which}{how} is to {call.name[:50] or 'no name'} with {call.arguments[:50]!r}")
        _require_plain(call.arguments, which, how)
        if mistake := tool.mistake(arguments):
            raise Wrong(f"in {which}{how}, {mistake}")
        if not call.id:
            raise Wrong(f"{which} has no id{how}")


def tool_call(tested: ServerUnderTest) -> str:
    for tool in (WEATHER, SNIPPET):
        counts = {}
        for stream, how in MODES.items():
            try:
                reply = _chat(tested, tool.question, stream, tools=[tool.definition])
            except Rejected as error:
                if tool is WEATHER and not stream:  # Once it has accepted a tool, a rejection is a failure.
                    raise Skipped(f"the server takes no tools ({error})") from None
                raise
            _require_calls(tool, reply, how)
            counts[stream] = len(reply.calls)
        if counts[True] > counts[False]:
            raise Wrong(f"it made {counts[True]} calls when streaming, and {counts[False]} when not")
    return "whole and streamed, with each argument's type and spaces kept"
