"""The scorer's tile sizes and grids. All were measured on an H100 with `minimax-plugin bench`."""

import math
from typing import NamedTuple

from ..limits import BLOCK_SIZE
from .device import Device
from .shared_pages import PROBED_BLOCK
from .shares import LANES


class Tiling(NamedTuple):
    rows: int
    """Queries (tokens times heads) in a tile. From 64 up, Hopper uses one and the same matrix instruction."""
    flush: int
    """Blocks whose scores are stored together. Eight fill a 32-byte sector."""
    resident: int
    """Programs that a processor runs at once."""
    num_warps: int
    num_stages: int
    any_rows: tuple[int, ...] = ()
    """For `hopper_prefill` alone: the values of `rows` that one kernel serves."""


DECODE = Tiling(rows=64, flush=1, resident=2, num_warps=4, num_stages=3)
PREFILL_16_BIT = Tiling(rows=256, flush=8, resident=1, num_warps=8, num_stages=3)
PREFILL_FP8 = Tiling(rows=128, flush=8, resident=2, num_warps=4, num_stages=3)
HOPPER_16_BIT = Tiling(rows=128, flush=8, resident=2, num_warps=4, num_stages=3, any_rows=(128,))
HOPPER_FP8 = Tiling(rows=128, flush=8, resident=2, num_warps=4, num_stages=4, any_rows=(128, 256))
SMALLEST = Tiling(rows=64, flush=8, resident=1, num_warps=4, num_stages=2)
"""For wide keys, and for GPUs with little shared memory."""

LARGE_PREFILL = 2**21
"""Queries times blocks. From here on, fewer reads of the keys matter more than an even spread of the work."""
PREFILL_RUN = 96
"""Blocks in a run, where there is work enough. Shorter runs balance better, and each costs a start."""
MOST_WAVES = 16


def tiling_for(
    device: Device, most_rows: int, max_blocks: int, depth: int, itemsize: int, pipelined: bool
) -> Tiling:
    """For requests of up to `most_rows` queries."""
    if most_rows <= DECODE.rows:
        tiling = DECODE
    elif pipelined:
        tiling = HOPPER_FP8 if itemsize == 1 else HOPPER_16_BIT
        if most_rows * max_blocks >= LARGE_PREFILL:
            tiling = tiling._replace(rows=tiling.any_rows[-1])
    else:
        tiling = PREFILL_FP8 if itemsize == 1 else PREFILL_16_BIT
    fits = (tiling.rows + tiling.num_stages * BLOCK_SIZE) * depth * itemsize <= device.shared_bytes
    return tiling if fits else SMALLEST


def plan(
    device: Device, tiling: Tiling, requests: int, rows: int, max_query_len: int, max_blocks: int
) -> tuple[int, int]:
    """The number of runs to cut the work into, and the programs to launch."""
    wave = tiling.resident * device.processors
    whole_tiles = rows // tiling.rows
    if tiling == DECODE:
        # The short runs, one a request, must fit in too: a last wave of a few programs starves the memory.
        shares = wave * (1 + 4 * requests // wave) - requests
    else:
        # A prompt without a long prefix leaves about half its programs idle.
        least = 2 if 2 * max_query_len > max_blocks * BLOCK_SIZE else 1
        shares = wave * min(max(whole_tiles * max_blocks // (wave * PREFILL_RUN), least), MOST_WAVES)
    return shares, shares + whole_tiles + requests


def sharing_programs(device: Device, tiling: Tiling, requests: int, rows: int, max_blocks: int) -> int:
    """The programs that score a batch with shared pages, or 0 if this batch cannot be scored that way."""
    fits = tiling == DECODE and 1 < requests <= LANES.value and rows <= tiling.rows
    if not fits or max_blocks <= PROBED_BLOCK.value:
        return 0
    # With a common factor, some programs would be dealt the first request's pairs every time.
    wave = tiling.resident * device.processors
    return next(count for count in range(wave, 0, -1) if math.gcd(count, requests) == 1)
