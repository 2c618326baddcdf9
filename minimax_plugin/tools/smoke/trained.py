"""Checks that only a trained model can pass."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..client import REFUSALS
from .answers import Skipped, Wrong, sane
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
"""Of tool calls, and the tokens that frame a turn or an image."""
MOST_CALLS = 3
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city, now.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def _room(tested: ServerUnderTest) -> int:
    """The tokens that an answer may take."""
    if not tested.trained:
        raise Skipped("the model is not trained")
    return min(THINKING_TOKENS, tested.context // 2) if tested.context else THINKING_TOKENS


def known_answers(tested: ServerUnderTest) -> str:
    room = _room(tested)
    for question, right in KNOWN.items():
        said = sane(tested.chat(question, room).choices[0].message.content, trained=True)
        if right not in said.lower():
            raise Wrong(f"to {question!r} it said {said[-50:]!r}. If it is not trained, give --untrained")
    return f"{len(KNOWN)} of {len(KNOWN)}"


def thinking_markers(tested: ServerUnderTest) -> str:
    room, question = _room(tested), "Is 91 a prime number? Answer in one sentence."
    whole = tested.chat(question, room).choices[0].message.content
    pieces = tested.streamed(tested.chat(question, room, stream=True))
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
    """As clients do it: pieces with one index are one call."""
    calls: dict[int, _Call] = {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls or ()):
        if piece.index is None:
            raise Wrong("a piece of a call has no index when streaming")
        calls.setdefault(piece.index, _Call()).add(piece)
    return list(calls.values())


def _require_weather(calls: list[_Call], content: str, cut_short: bool, how: str) -> str:
    if cut_short or len(calls) > MOST_CALLS:
        raise Wrong(f"the answer did not end{how}, after {len(calls)} calls")
    if not calls:
        raise Wrong(
            f"it called no tool{how} and said {content[:50]!r}; is the server's --tool-call-parser right?"
        )
    _require_plain(content, "content", how)
    for number, call in enumerate(calls, 1):
        which = f"call {number} of {len(calls)}"
        try:
            city = str(json.loads(call.arguments)["city"])
        except (ValueError, KeyError, TypeError):
            city = ""
        if call.name != "get_weather" or "paris" not in city.lower():
            raise Wrong(f"{which}{how} is to {call.name[:50] or 'no name'} with {call.arguments[:50]!r}")
        _require_plain(call.arguments, which, how)
        if not call.id:
            raise Wrong(f"{which} has no id{how}")
    return f"{call.name}({city})"


def tool_call(tested: ServerUnderTest) -> str:
    room, question = _room(tested), "What is the weather in Paris now?"
    try:
        whole = tested.chat(question, room, tools=[WEATHER]).choices[0]
    except REFUSALS as error:
        raise Skipped(f"the server takes no tools ({error.message[:120]})") from None
    calls = [_Call().add(call) for call in whole.message.tool_calls or ()]
    called = _require_weather(calls, whole.message.content or "", whole.finish_reason == "length", "")
    pieces = tested.streamed(tested.chat(question, room, tools=[WEATHER], stream=True))
    deltas = [piece.delta for piece in pieces if piece.delta]
    streamed, content = _assembled(deltas), "".join(delta.content or "" for delta in deltas)
    cut_short = any(piece.finish_reason == "length" for piece in pieces)
    _require_weather(streamed, content, cut_short, " when streaming")
    if len(streamed) > len(calls):
        raise Wrong(f"it made {len(streamed)} calls when streaming, and {len(calls)} when not")
    return f"{called}, whole and streamed"
