"""The tools that the "tool call" check offers a model, and the arguments that it must call them with."""

import json
from typing import Any, NamedTuple

SCHEMAS: dict[type, dict[str, Any]] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    bool: {"type": "boolean"},
    list: {"type": "array", "items": {"type": "string"}},
}


class Tool(NamedTuple):
    name: str
    description: str
    question: str
    arguments: dict[str, Any]
    """What a call must hold. The tool's schema follows from their types."""
    verbatim: bool = False
    """If false, a value only has to contain the wanted one, so "Paris, France" will do."""

    @property
    def definition(self) -> dict[str, Any]:
        properties = {name: SCHEMAS[type(value)] for name, value in self.arguments.items()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}

    def mistake(self, given: dict[str, Any]) -> str | None:
        """What is wrong with a call's arguments, if anything is."""
        for name, value in self.arguments.items():
            # As JSON, because Python holds False equal to 0.
            got, wanted = json.dumps(given[name]) if name in given else "missing", json.dumps(value)
            if got != wanted and (self.verbatim or value.lower() not in got.lower()):
                return f"{name} is {got[:60]}, not {wanted}; does the tool-call parser change values?"
        return None


WEATHER = Tool("get_weather", "The weather in a city.", "What is the weather in Paris?", {"city": "Paris"})

# The models write every argument as bare text between tags, and the server's parser must restore its type
# from the schema. Each of these values is one that a careless parser changes.
_CODE = "    if ready:\n        start()"
_SNIPPET = {"version": "3", "license": "none", "tags": [], "line": 12, "public": False, "code": _CODE}
SNIPPET = Tool(
    "save_snippet",
    "Saves a piece of source code verbatim, with the indent of every line.",
    "Call save_snippet once, with exactly these arguments. Keep the four spaces at the start of the code, "
    f"and add nothing to its end.\n{json.dumps(_SNIPPET)}",
    _SNIPPET,
    verbatim=True,
)
