"""The tools that the "tool call" check offers a model, and the arguments that it must call them with."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON schema of each. All are required."""
    question: str
    mistake: Callable[[dict[str, Any]], str | None]
    """Says what is wrong with a call's arguments, if anything is."""

    @property
    def definition(self) -> dict[str, Any]:
        schema = {"type": "object", "properties": self.parameters, "required": list(self.parameters)}
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


def _wrong_city(arguments: dict[str, Any]) -> str | None:
    city = arguments.get("city")
    return None if "paris" in str(city).lower() else f"city is {json.dumps(city)}, not Paris"


WEATHER = Tool(
    "get_weather",
    "The weather in a city, now.",
    {"city": {"type": "string"}},
    "What is the weather in Paris now?",
    _wrong_city,
)

# The models write every argument as bare text between tags, and the server's parser must restore its type
# from the schema. Each of these values is one that a careless parser changes.
SNIPPET_ARGUMENTS = {
    "version": "3",
    "license": "none",
    "tags": [],
    "line": 12,
    "public": False,
    "code": "    if ready:\n        start()",
}


def _changed_argument(arguments: dict[str, Any]) -> str | None:
    for name, value in SNIPPET_ARGUMENTS.items():
        # As JSON, because Python holds False equal to 0.
        got, wanted = json.dumps(arguments[name]) if name in arguments else "missing", json.dumps(value)
        if got != wanted:
            return f"{name} is {got[:60]}, not {wanted}; does the server's tool-call parser change values?"
    return None


SNIPPET = Tool(
    "save_snippet",
    "Saves a piece of source code exactly as it is given.",
    {
        "version": {"type": "string"},
        "license": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "line": {"type": "integer"},
        "public": {"type": "boolean"},
        "code": {"type": "string", "description": "Verbatim, with the indent of every line."},
    },
    "Call save_snippet once, with exactly these arguments. Keep the four spaces at the start of the code, "
    f"and add nothing to its end.\n{json.dumps(SNIPPET_ARGUMENTS)}",
    _changed_argument,
)
