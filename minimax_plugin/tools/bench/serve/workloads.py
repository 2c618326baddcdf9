"""The requests that are timed. In each round, both servers get the same prompts."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

from .models import CHUNK, CONCURRENCY, DRAFTS, LOOKUP, Model
from .side import Prompt, Side
from .weights import SIGNS, WORDS

SHORT, LONG = 4096, 2**17
TURNS, TURN_IN, TURN_OUT = 4, 300, 24
DRAFTED_TOKENS = 65
ARRIVAL_SECONDS = 0.05
"""The mean delay between staggered agents, so that most steps mix a prefill with decodes."""


class Workload(NamedTuple):
    name: str
    rounds: int
    """In each start of the servers."""
    run: Callable[[Side, int], float | dict[str, float]]
    """Takes a server and a round's number, and returns milliseconds, or several such figures by name."""
    context: int = 4 * CHUNK
    """The prompt tokens that the server's cache must hold."""
    rehearsed: bool = True
    """Whether a warm-up round comes first."""
    traced: bool = False
    """Whether one more round is profiled."""


def _prompt(length: int, *seed: object, tokens: Prompt = WORDS) -> Prompt:
    return random.Random(repr((length, seed))).choices(tokens, k=length)


@cache
def chats() -> list[Prompt]:
    return [_prompt(SHORT, chat) for chat in range(CONCURRENCY)]


def _on_a_chat(new: int, side: Side, turn: int) -> float:
    return side.ask([chats()[0] + _prompt(new, turn)]).ttft


def _decode(concurrency: int, tokens: int, side: Side, turn: int) -> float:
    return side.ask(chats()[:concurrency], tokens).tpot


def drafted_prompt(context: Prompt, request: int) -> Prompt:
    """It holds its own answer, where vLLM finds drafts that are all accepted. Requests' answers differ."""
    answer = WORDS[request * DRAFTED_TOKENS :][: LOOKUP + DRAFTED_TOKENS + DRAFTS]
    return context + answer + answer[:LOOKUP]


def _decode_with_drafts(concurrency: int, length: int, side: Side, turn: int) -> float:
    prompts = [drafted_prompt(_prompt(length, request), request) for request in range(concurrency)]
    return side.ask(prompts, DRAFTED_TOKENS).tpot


def _decode_long(concurrency: int, side: Side, turn: int) -> float:
    return side.ask([_prompt(LONG, "decode", request) for request in range(concurrency)], 65).tpot


def _agents(delay: float, side: Side, turn: int) -> dict[str, float]:
    """Agents arrive at random times, which differ between rounds and are the same for both servers.

    With a fixed delay, every round would replay one accident of timing: whether an agent's second turn
    meets another's first in one step. That can double the mean TTFT, on either side.
    """
    window, draw = (CONCURRENCY - 1) * delay, random.Random(repr((side.seed, turn)))
    arrivals = [0, *(draw.uniform(0, window) for _ in range(CONCURRENCY - 2)), window]

    def agent(number: int) -> float:
        time.sleep(arrivals[number])
        prompts = (chats()[number] + _prompt(TURN_IN, delay, turn, number, step) for step in range(TURNS))
        return statistics.fmean(side.ask([prompt], TURN_OUT).ttft for prompt in prompts)

    side.ask(chats())  # Earlier rounds may have pushed some out of the prefix cache.
    start = time.perf_counter()
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        ttft = statistics.fmean(pool.map(agent, range(CONCURRENCY)))
    return {"total time": 1000 * (time.perf_counter() - start), "mean TTFT": ttft}


def _cold(length: int, side: Side, turn: int) -> float:
    return side.ask([_prompt(length, turn)]).ttft


def _on_the_long_prompt(signs: int, words: int, side: Side, turn: int) -> float:
    """`SIGNS` choose scattered blocks. The prompt ends in `WORDS`, whose last determines the answer."""
    new = _prompt(signs, turn, tokens=SIGNS) + _prompt(words, turn)
    return side.ask([_prompt(LONG, COLD_LONG.rounds) + new]).ttft


def warm(side: Side, model: Model) -> None:
    """The engine compiles and tunes some kernels only when it first sees their shapes.

    Those depend on a chunk's size, and not on how many came before it. So this prompt is short, and ends in
    the same last chunk as the longest.
    """
    _cold(2 * CHUNK + model.context % CHUNK, side, 0)


def _long_cold(name: str, length: int, rounds: int) -> Workload:
    """`warm` has been its rehearsal."""
    return Workload(f"TTFT, {name} cold", rounds, partial(_cold, length), length, rehearsed=False)


COLD = Workload("TTFT, 8K cold", 3, partial(_cold, CHUNK))
COLD_LONG = _long_cold("128K", LONG, 3)
COLD_512K, COLD_1M = _long_cold("512K", 4 * LONG, 1), _long_cold("1M", 1_000_000, 1)
SCATTERED = Workload("TTFT, 1,500 scattered tokens on 128K", 5, partial(_on_the_long_prompt, 1492, 8), LONG)
M2 = (
    Workload("TTFT, 300 new tokens on 4K", 15, partial(_on_a_chat, 300), traced=True),
    Workload("TTFT, 1,500 new tokens on 4K", 15, partial(_on_a_chat, 1500), traced=True),
    Workload("TPOT, concurrency 1", 4, partial(_decode, 1, 65)),
    Workload(f"TPOT, concurrency {CONCURRENCY}", 3, partial(_decode, CONCURRENCY, 33), LONG, traced=True),
    Workload(f"{CONCURRENCY} staggered agents", 3, partial(_agents, ARRIVAL_SECONDS), LONG),
    Workload(f"{CONCURRENCY} agents at once", 3, partial(_agents, 0), LONG),
    COLD,
    COLD_LONG,
    Workload("TTFT, 512 new tokens on 128K", 5, partial(_on_the_long_prompt, 0, 512), LONG),
)
"""The order saves time: each leaves in the prefix cache what the next one needs."""
M3 = (*M2, SCATTERED)
DRAFTED = (
    Workload("TPOT, concurrency 1", 4, partial(_decode_with_drafts, 1, SHORT)),
    Workload("TPOT, concurrency 4", 4, partial(_decode_with_drafts, 4, SHORT)),
    COLD,
    COLD_LONG,
    Workload("TPOT, 1 request on 128K", 3, partial(_decode_with_drafts, 1, LONG), LONG),
)
LONGEST = (COLD_1M, COLD_512K, Workload("TPOT, 4 requests on 128K", 3, partial(_decode_long, 4), 4 * LONG))
