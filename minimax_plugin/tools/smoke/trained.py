"""Checks that only a trained model can pass."""

import json
import re

from .answers import Skipped, Wrong, sane
from .under_test import REFUSALS, ServerUnderTest

THINKING_TOKENS = 2048
KNOWN = {
    "What is the capital of France? Answer in one word.": "paris",
    "What is 12 plus 7? Answer with the number alone.": "19",
    "Which planet do we live on? Answer in one word.": "earth",
}
MARKER = re.compile(r"</?(\w+:)?think>")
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
        if marker := MARKER.search(sane(content, trained=True)):
            raise Wrong(f"content holds {marker[0]}{how}; is the server's --reasoning-parser right?")
    return "none in content, whole or streamed"


def tool_call(tested: ServerUnderTest) -> str:
    room = _room(tested)
    try:
        choice = tested.chat("What is the weather in Paris now?", room, tools=[WEATHER]).choices[0]
    except REFUSALS as error:
        raise Skipped(f"the server takes no tools ({error.message[:120]})") from None
    calls = choice.message.tool_calls or []
    if choice.finish_reason == "length" or len(calls) > MOST_CALLS:
        raise Wrong(f"the answer did not end, after {len(calls)} calls")
    if not calls:
        said = (choice.message.content or "")[:50]
        raise Wrong(f"it called no tool and said {said!r}; is the server's --tool-call-parser right?")
    call = calls[0].function
    try:
        city = str(json.loads(call.arguments)["city"])
    except (ValueError, KeyError, TypeError):
        city = ""
    if call.name != "get_weather" or "paris" not in city.lower():
        raise Wrong(f"it called {call.name} with {call.arguments[:50]!r}")
    return f"{call.name}({city})"
