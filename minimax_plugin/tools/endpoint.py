"""One model on a server: finding its name, and asking it for completions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, Self, TypeVar

from .client import Client, HttpError, Rejected
from .errors import CannotRun
from .replies import MALFORMED, BadReply, require_complete

T = TypeVar("T")
Item = TypeVar("Item")


@dataclass
class Endpoint:
    client: Client
    model: str
    context: int | None = None
    checkpoint: str | None = None
    """The path or name that the server loaded its model from, if it says."""
    _accepted: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def listed(cls, client: Client, model: str, entry: dict[str, Any], **more: Any) -> Self:
        """The model, with what its entry in `/v1/models` states."""
        length, root = str(entry.get("max_model_len")), entry.get("root")
        context = int(length) if length.isdecimal() and len(length) < 12 else None
        return cls(client, model, context, str(root) if root else None, **more)

    def complete(self, prompt: str | list[int], **fields: Any) -> Any:
        """A completion as plain JSON. Building the client's typed objects is too slow for 128K tokens."""
        request = {"model": self.model, "prompt": prompt, **fields}
        reply: Any = self.client.run(self.client.api.post("/completions", body=request, cast_to=object))
        require_complete(request, [reply])
        return reply

    def if_accepted(self, name: str, value: object) -> dict[str, Any]:
        """An optional field of a request, or nothing if the server rejects it. Each name is tried once."""
        if name not in self._accepted:
            try:
                self.complete("Hello", max_tokens=1, temperature=0, **{name: value})
                self._accepted[name] = True
            except Rejected:
                self._accepted[name] = False
        return {name: value} if self._accepted[name] else {}


def listed_models(client: Client) -> tuple[dict[str, dict[str, Any]], str]:
    """The entries of `/v1/models` by name, and a phrase for messages that says what the server listed."""
    try:
        listed = [model.to_dict(warnings=False) for model in client.run(client.api.models.list()).data]
        models = {str(model["id"]): model for model in listed if isinstance(model.get("id"), str)}
    except HttpError as error:
        doubt = "is the URL right" if error.status in (404, 405) else "is it ready"
        return {}, f"answers HTTP {error.status} for its list of models: {doubt}? If so"
    except MALFORMED:
        models = {}
    if not models:
        return {}, "gives no list of models: is the URL right? If so"
    return models, f"lists {', '.join(models)}"


def find_model(client: Client, name: str | None) -> tuple[str, dict[str, Any]]:
    """The name of the model to ask (`name`, or else the only one listed), and its entry in `/v1/models`."""
    models, listing = listed_models(client)
    if name is None and len(models) != 1:
        raise CannotRun(f"{client.url} {listing}; name the model with --model")
    name = name or next(iter(models))
    try:  # Some servers answer under names that they do not list.
        Endpoint(client, name).complete("Hello", max_tokens=1, temperature=0)
    except HttpError as error:
        if error.status == 404 and models and name not in models:
            raise CannotRun(f"{client.url} has no model {name!r}; it {listing}") from None
        if 400 < error.status < 500:
            raise CannotRun(f"{client.url}completions for {name!r} answers {error}") from None
    except (BadReply, *MALFORMED):
        pass  # The name was accepted. The caller's own requests will meet this fault and report it.
    return name, models.get(name, {})


def concurrently(ask: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Call `ask` on all items at once, so that the server batches the requests."""
    items = list(items)
    with ThreadPool(len(items)) as pool:  # Unlike an executor, it does not wait for its threads after Ctrl-C.
        return pool.map(ask, items, chunksize=1)
