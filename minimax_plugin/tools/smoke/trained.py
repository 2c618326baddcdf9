"""Checks that only a trained model can pass."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..client import Rejected
from .answers import Skipped, Wrong, sane
from .sample_tools import SNIPPET, WEATHER, Tool
from .under_test import ServerUnderTest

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


def _max_tokens(tested: ServerUnderTest) -> int:
    """How many tokens an answer may take. Skips the check if the model is untrained."""
    if not tested.trained:
        raise Skipped("the model is not trained")
    return min(THINKING_TOKENS, tested.context // 2) if tested.context else THINKING_TOKENS


def known_answers(tested: ServerUnderTest) -> str:
    max_tokens = _max_tokens(tested)
    for question, right in KNOWN.items():
        said = sane(tested.chat(question, max_tokens).choices[0].message.content, trained=True)
        if right not in said.lower():
            raise Wrong(f"to {question!r} it said {said[-50:]!r}. If it is not trained, give --untrained")
    return f"{len(KNOWN)} of {len(KNOWN)}"


def thinking_markers(tested: ServerUnderTest) -> str:
    max_tokens, question = _max_tokens(tested), "Is 91 a prime number? Answer in one sentence."
    whole = tested.chat(question, max_tokens).choices[0].message.content
    pieces = tested.stream_chat(question, max_tokens)
    streamed = "".join(piece.delta.content or "" for piece in pieces)
    for how, content in (("", whole), (" when streaming", streamed)):
        _require_plain(sane(content, trained=True), "content", how)
    return "none in content, whole or streamed"


def _require_plain(text: str, field: str, how: str) -> None:
    for pattern, parser in ((THINKING, "reasoning"), (MARKUP, "tool-call")):
        if found := pattern.search(text):
            raise Wrong(f"{field} holds {found[0]}{how}; is the server's --{parser}-parser right?")


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: str = ""

    def add(self, piece: Any) -> "_Call":
        self.id = piece.id or self.id
        if piece.function:
            self.name += piece.function.name or ""
            self.arguments += piece.function.arguments or ""
        return self


def _assembled(deltas: Iterable[Any]) -> list[_Call]:
    """Join streamed pieces as clients do: those with the same index make one call."""
    calls: dict[int, _Call] = {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls or ()):
        if piece.index is None:
            raise Wrong("a piece of a call has no index when streaming")
        calls.setdefault(piece.index, _Call()).add(piece)
    return list(calls.values())


def _require_calls(tool: Tool, calls: list[_Call], content: str, cut_short: bool, how: str) -> None:
    if cut_short or len(calls) > MAX_CALLS:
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


def _try_tool(tested: ServerUnderTest, tool: Tool) -> None:
    max_tokens = _max_tokens(tested)
    try:
        whole = tested.chat(tool.question, max_tokens, tools=[tool.definition]).choices[0]
    except Rejected as error:
        if tool is not WEATHER:  # The server accepted the first tool, so this is a failure.
            raise
        raise Skipped(f"the server takes no tools ({error})") from None
    calls = [_Call().add(call) for call in whole.message.tool_calls or ()]
    _require_calls(tool, calls, whole.message.content or "", whole.finish_reason == "length", "")
    pieces = tested.stream_chat(tool.question, max_tokens, tools=[tool.definition])
    deltas = [piece.delta for piece in pieces if piece.delta]
    streamed, content = _assembled(deltas), "".join(delta.content or "" for delta in deltas)
    cut_short = any(piece.finish_reason == "length" for piece in pieces)
    _require_calls(tool, streamed, content, cut_short, " when streaming")
    if len(streamed) > len(calls):
        raise Wrong(f"it made {len(streamed)} calls when streaming, and {len(calls)} when not")


def tool_call(tested: ServerUnderTest) -> str:
    for tool in (WEATHER, SNIPPET):
        _try_tool(tested, tool)
    return "whole and streamed, with each argument's type and spaces kept"
