"""The scorer's tile sizes and grids. All were measured on an H100 with `minimax-plugin bench`."""

import math
from typing import NamedTuple

from ...common.limits import BLOCK_SIZE
from ..common.device import Gpu
from ..common.paging import LANES
from .shared_prefix import PROBED_BLOCK


class Config(NamedTuple):
    rows: int
    """Queries (tokens times heads) in a tile. From 64 up, Hopper uses one and the same WGMMA."""
    flush: int
    """Blocks whose scores are stored together. Eight fill a 32-byte sector."""
    occupancy: int
    """Programs that an SM runs at once."""
    num_warps: int
    num_stages: int
    decode: bool = False
    """Each request's queries fit in one tile, which allows shared-prefix scoring and the prefetch."""
    sm90: bool = False
    """For `score_sm90.py`, which has every size of `compiled_rows` in one kernel."""
    compiled_rows: tuple[int, ...] = ()
    register_slices: int = 1
    """Its slices of queries that stay in registers. With more, Triton 3.9's assembler spills."""


DECODE = Config(rows=64, flush=1, occupancy=2, num_warps=4, num_stages=3, decode=True)
PREFILL_16_BIT = Config(rows=256, flush=8, occupancy=1, num_warps=8, num_stages=3)
PREFILL_FP8 = Config(rows=128, flush=8, occupancy=2, num_warps=4, num_stages=3)
SM90_16_BIT = Config(
    rows=128, flush=8, occupancy=2, num_warps=4, num_stages=3, sm90=True, compiled_rows=(128,)
)
SM90_FP8 = SM90_16_BIT._replace(num_stages=4, compiled_rows=(128, 256), register_slices=2)

LARGE_PREFILL = 2**21
"""Queries times blocks. From here on, fewer reads of the keys matter more than an even spread of the work."""
PREFILL_SPLIT = 96
"""Blocks in a split, where there is work enough. Shorter ones balance better, and each costs a start."""
MOST_WAVES = 16


def config_for(gpu: Gpu, most_rows: int, max_blocks: int, depth: int, itemsize: int, sm90: bool) -> Config:
    """For requests of up to `most_rows` queries. Wide keys, or little shared memory, shrink the tile."""
    if most_rows <= DECODE.rows:
        config = DECODE
    elif sm90:
        config = SM90_FP8 if itemsize == 1 else SM90_16_BIT
        if most_rows * max_blocks >= LARGE_PREFILL:
            config = config._replace(rows=config.compiled_rows[-1])
    else:
        config = PREFILL_FP8 if itemsize == 1 else PREFILL_16_BIT
    fits = (config.rows + config.num_stages * BLOCK_SIZE) * depth * itemsize <= gpu.shared_bytes
    return config if fits else config._replace(rows=64, occupancy=1, num_warps=4, num_stages=2, sm90=False)


def grid_for(
    gpu: Gpu, config: Config, requests: int, rows: int, max_query_len: int, max_blocks: int
) -> tuple[int, int]:
    """The number of splits to cut the work into, and the programs to launch."""
    wave = config.occupancy * gpu.num_sms
    whole_tiles = rows // config.rows
    if config.decode:
        # The short splits, one a request, must fit in too: a last wave of a few programs starves the memory.
        splits = wave * (1 + 4 * requests // wave) - requests
    else:
        # A prompt without a long prefix leaves about half its programs idle.
        least = 2 if 2 * max_query_len > max_blocks * BLOCK_SIZE else 1
        splits = wave * min(max(whole_tiles * max_blocks // (wave * PREFILL_SPLIT), least), MOST_WAVES)
    return splits, splits + whole_tiles + requests


def sharing_programs(gpu: Gpu, config: Config, requests: int, rows: int, max_blocks: int) -> int:
    """The programs that score a batch with shared pages, or 0 if this batch cannot be scored that way."""
    fits = config.decode and 1 < requests <= LANES.value and rows <= config.rows
    if not fits or max_blocks <= PROBED_BLOCK.value:
        return 0
    # With a common factor, some programs would be dealt the first request's pairs every time.
    return next(
        count for count in range(config.occupancy * gpu.num_sms, 0, -1) if math.gcd(count, requests) == 1
    )
