"""The two servers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import openai

from ..client import (
    KEY_REFUSALS,
    MALFORMED,
    Endpoint,
    complaint,
    connect,
    find_model,
    reaching,
    stated_context,
    users_key,
)
from ..errors import CannotRun, first_line

REPLY_MIB = 128
"""vLLM takes about 260 bytes for each token of a prompt that it scores."""


@dataclass
class Side(Endpoint):
    name: str
    context: int | None

    def __str__(self) -> str:
        return f"the {self.name} server at {self.client.base_url}"

    @contextlib.contextmanager
    def asked(self, what: str) -> Iterator[None]:
        """Names the server and the request in whatever goes wrong."""
        with reaching(self.client, self.seconds):
            try:
                yield
            except (openai.APIConnectionError, *KEY_REFUSALS):
                raise
            except MALFORMED as error:
                raise CannotRun(f"{self} gave an unusable reply to {what} ({first_line(error)})") from None
            except openai.APIError as error:
                raise CannotRun(f"{self} failed on {what} ({complaint(error)})") from None


class Sides(NamedTuple):
    stock: Side
    plugin: Side


def reach(urls: tuple[str, str], model: str | None, seconds: float) -> Sides:
    clients = [connect(url, seconds, users_key(), REPLY_MIB) for url in urls]
    if clients[0].base_url == clients[1].base_url:
        raise CannotRun(f"both URLs are {clients[0].base_url}; give a stock server's, then the plugin's")
    sides = []
    for name, client in zip(Sides._fields, clients, strict=True):
        with reaching(client, seconds):
            served, stated = find_model(client, model, seconds)
        sides.append(Side(client, served, seconds, name, stated_context(stated)))
    return Sides(*sides)
