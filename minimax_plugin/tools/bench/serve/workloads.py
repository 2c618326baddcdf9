"""The requests that are timed. In each round, both servers get the same prompts."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

from ....checkpoint.config import Family
from .models import CHUNK, CONCURRENCY
from .side import Prompt, Side
from .weights import SIGNS, WORDS

SHORT, LONG = 4096, 2**17
TURNS, TURN_IN, TURN_OUT = 4, 300, 24
ARRIVAL_SECONDS = 0.05
"""The delay between agents, so that most steps mix a prefill with decodes."""


class Workload(NamedTuple):
    name: str
    rounds: int
    run: Callable[[Side, int], float]
    """Takes a server and a round's number, and returns milliseconds."""
    rehearsed: bool = True
    """Whether a warm-up round comes first."""
    traced: bool = False
    """Whether one more round is profiled."""
    families: tuple[Family, ...] = ("m2", "m3")


def _prompt(length: int, *seed: object, tokens: Prompt = WORDS) -> Prompt:
    return random.Random(repr((length, seed))).choices(tokens, k=length)


@cache
def chats() -> list[Prompt]:
    return [_prompt(SHORT, chat) for chat in range(CONCURRENCY)]


def _on_a_chat(new: int, side: Side, turn: int) -> float:
    return side.ask([chats()[0] + _prompt(new, turn)]).ttft


def _decode(concurrency: int, tokens: int, side: Side, turn: int) -> float:
    return side.ask(chats()[:concurrency], tokens).tpot


def _agents(side: Side, turn: int) -> float:
    def agent(number: int) -> None:
        time.sleep(number * ARRIVAL_SECONDS)
        for step in range(TURNS):
            side.ask([chats()[number] + _prompt(TURN_IN, turn, number, step)], TURN_OUT)

    side.ask(chats())  # Earlier rounds may have pushed some out of the prefix cache.
    start = time.perf_counter()
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        list(pool.map(agent, range(CONCURRENCY)))
    return 1000 * (time.perf_counter() - start)


def _cold(length: int, side: Side, turn: int) -> float:
    return side.ask([_prompt(length, turn)]).ttft


def _on_the_long_prompt(signs: int, words: int, side: Side, turn: int) -> float:
    """`SIGNS` choose scattered blocks. The prompt ends in `WORDS`, whose last determines the answer."""
    new = _prompt(signs, turn, tokens=SIGNS) + _prompt(words, turn)
    return side.ask([_prompt(LONG, COLD_LONG.rounds) + new]).ttft


def warm(side: Side, family: Family) -> None:
    """The engine compiles and tunes some kernels only when it first sees their shapes."""
    _cold(LONG if family == "m3" else 2 * CHUNK, side, 0)  # Only M3's depend on the context.
    _agents(side, 0)


COLD_LONG = Workload("TTFT, 128K cold", 2, partial(_cold, LONG), rehearsed=False)
_scattered = partial(_on_the_long_prompt, 1492, 8)
SCATTERED = Workload("TTFT, 1,500 scattered tokens on 128K", 10, _scattered, families=("m3",))
WORKLOADS = (
    Workload("TTFT, 300 new tokens on 4K", 30, partial(_on_a_chat, 300), traced=True),
    Workload("TTFT, 1,500 new tokens on 4K", 30, partial(_on_a_chat, 1500), traced=True),
    Workload("TPOT, concurrency 1", 8, partial(_decode, 1, 65)),
    Workload(f"TPOT, concurrency {CONCURRENCY}", 5, partial(_decode, CONCURRENCY, 33), traced=True),
    Workload(f"{CONCURRENCY} agents, {TURNS} turns each", 5, _agents, rehearsed=False),
    Workload("TTFT, 8K cold", 5, partial(_cold, CHUNK)),
    COLD_LONG,
    Workload("TTFT, 512 new tokens on 128K", 10, partial(_on_the_long_prompt, 0, 512)),
    SCATTERED,
)
"""The order matters: each leaves in the prefix cache what the next one needs."""
