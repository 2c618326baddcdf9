"""The two servers that `compare` asks: the stock one, and the one with the plugin."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..client import Client
from ..endpoint import Endpoint, find_model
from ..errors import CannotRun, first_line
from ..metrics import HOW_TO_SHOW, Gauges, read_gauges
from ..replies import MALFORMED, BadReply

REPLY_MIB = 128
"""vLLM's reply has about 260 bytes for each prompt token that it scores."""


@dataclass(kw_only=True)
class Side(Endpoint):
    name: str
    gauges: Gauges

    def __str__(self) -> str:
        return f"the {self.name} server at {self.client.url}"

    @contextlib.contextmanager
    def asked(self, what: str) -> Iterator[None]:
        """Turn a bad reply inside into a `CannotRun` that names this server and `what` it was asked."""
        try:
            yield
        except BadReply as error:
            raise CannotRun(f"{self} failed on {what} ({error})") from None
        except MALFORMED as error:
            raise CannotRun(f"{self} gave an unusable reply to {what} ({first_line(error)})") from None


class Sides(NamedTuple):
    stock: Side
    plugin: Side

    def notes(self) -> Iterator[str]:
        """What a reader must know about the two servers before trusting the verdict."""
        stock, plugin = self
        if plugin.gauges.parts:
            yield f"The second server's /metrics show that the plugin runs {', '.join(plugin.gauges.parts)}."
        elif not plugin.gauges.conclusive:
            yield f"Nothing shows that the second server runs the plugin. To show it, {HOW_TO_SHOW}."
        if stock.gauges.parts:
            yield f"The first server is not stock: the plugin runs {', '.join(stock.gauges.parts)} there."
        if stock.model != plugin.model:
            yield f"The servers list different models: {stock.model} and {plugin.model}."
        elif len({side.checkpoint for side in self} - {None}) > 1:
            yield f"The servers list different checkpoints: {stock.checkpoint} and {plugin.checkpoint}."


def connect(urls: Sequence[str], keys: Sequence[str | None], model: str | None, seconds: float) -> Sides:
    clients = [Client(url, seconds, key, REPLY_MIB) for url, key in zip(urls, keys, strict=True)]
    if clients[0].url == clients[1].url:
        raise CannotRun(f"both URLs are {clients[0].url}; give a stock server's, then the plugin's")
    stock, plugin = (
        Side.listed(client, *find_model(client, model), name=name, gauges=read_gauges(client))
        for name, client in zip(Sides._fields, clients, strict=True)
    )
    return Sides(stock, plugin)
