"""Checks that only a trained model can pass."""

import json
import re

from .answers import Skipped, Wrong, sane
from .subject import REFUSALS, Subject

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


def _room(subject: Subject) -> int:
    """The tokens that an answer may take."""
    if not subject.trained:
        raise Skipped("the model is not trained")
    return min(THINKING_TOKENS, subject.context // 2) if subject.context else THINKING_TOKENS


def known_answers(subject: Subject) -> str:
    room = _room(subject)
    for question, right in KNOWN.items():
        said = sane(subject.chat(question, room).choices[0].message.content, trained=True)
        if right not in said.lower():
            raise Wrong(f"to {question!r} it said {said[-50:]!r}. If it is not trained, give --untrained")
    return f"{len(KNOWN)} of {len(KNOWN)}"


def thinking_markers(subject: Subject) -> str:
    room, question = _room(subject), "Is 91 a prime number? Answer in one sentence."
    whole = subject.chat(question, room).choices[0].message.content
    pieces = subject.streamed(subject.chat(question, room, stream=True))
    streamed = "".join(piece.delta.content or "" for piece in pieces)
    for how, content in (("", whole), (" when streaming", streamed)):
        if marker := MARKER.search(sane(content, trained=True)):
            raise Wrong(f"content holds {marker[0]}{how}; is the server's --reasoning-parser right?")
    return "none in content, whole or streamed"


def tool_call(subject: Subject) -> str:
    room = _room(subject)
    try:
        choice = subject.chat("What is the weather in Paris now?", room, tools=[WEATHER]).choices[0]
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
