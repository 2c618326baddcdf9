"""The scorer's tile sizes and grids. The tuned file has the portable prefill's; the rest suit an H100."""

import math
from typing import NamedTuple

from ...common.limits import BLOCK_SIZE
from ..common.device import Gpu
from ..common.paging import LANES
from .shared_prefix import PROBED_BLOCK


class Config(NamedTuple):
    block_m: int
    """Rows (tokens times heads) in a query tile. From 64 up, Hopper uses the same WGMMA for every size."""
    store_blocks: int
    """A row's scores for this many blocks are stored together. Eight fill a 32-byte sector."""
    occupancy: int
    """Programs that an SM runs at once."""
    num_warps: int
    num_stages: int
    decode: bool = False
    """Each request's rows are expected to fit in one tile, so the prefetch and shared-prefix paths apply."""
    sm90_block_ms: tuple[int, ...] = ()
    """If not empty, `score_sm90.py` runs, with all of these tile sizes compiled into one kernel."""
    register_subtiles: int = 1
    """The query subtiles that it keeps in registers. With more, Triton 3.9's ptxas spills."""


DECODE = Config(block_m=64, store_blocks=1, occupancy=2, num_warps=4, num_stages=3, decode=True)
MMA_SYNC_DECODE = DECODE._replace(block_m=16)
"""One `mma.sync` has 16 rows. With 64, multiplying the padding takes longer than loading the keys. A GPU with
a wider instruction cannot use this tile: its prefill would not give a token the same bits as its decode."""
SM90_16_BIT = Config(
    block_m=128, store_blocks=8, occupancy=2, num_warps=4, num_stages=3, sm90_block_ms=(128,)
)
SM90_FP8 = SM90_16_BIT._replace(num_stages=4, sm90_block_ms=(128, 256), register_subtiles=2)

LARGE_PREFILL = 2**21
"""Rows times blocks. From here on, a larger tile's fewer key loads matter more than load balance."""
PREFILL_SPLIT_BLOCKS = 96
"""Blocks in a split, given enough work. Shorter splits balance better, but each pays for a prologue."""
MAX_WAVES = 16
REDUCTION_BYTES = 2**11
"""An upper bound on the shared memory that the maximum over a page's keys takes."""


def config_for(gpu: Gpu, max_rows: int, max_blocks: int, dim: int, itemsize: int, sm90: bool) -> Config:
    """For requests of up to `max_rows` rows. The tile shrinks if it would not fit in shared memory."""
    decode = MMA_SYNC_DECODE if gpu.has_only_mma_sync else DECODE
    if max_rows <= decode.block_m:
        config = decode
        if gpu.has_only_mma_sync and 2 * _shared_bytes(gpu, config, dim * itemsize) > gpu.shared_bytes:
            config = config._replace(num_stages=2)  # So that two programs share an SM.
    elif sm90:
        config = SM90_FP8 if itemsize == 1 else SM90_16_BIT
        if max_rows * max_blocks >= LARGE_PREFILL:
            config = config._replace(block_m=config.sm90_block_ms[-1])
    else:
        block_m, warps, stages = gpu.tiles["indexer fp8" if itemsize == 1 else "indexer 16_bit"]
        occupancy = 2 if itemsize == 1 else 1
        config = Config(block_m, store_blocks=8, occupancy=occupancy, num_warps=warps, num_stages=stages)
    if _shared_bytes(gpu, config, dim * itemsize) <= gpu.shared_bytes:
        return config
    return config._replace(block_m=64, occupancy=1, num_warps=4, num_stages=2, sm90_block_ms=())


def _shared_bytes(gpu: Gpu, config: Config, row_bytes: int) -> int:
    """`mma.sync` reads its operands from registers, so Triton keeps one page fewer than there are stages."""
    pages = config.num_stages - 1 if gpu.has_only_mma_sync else config.num_stages
    return (config.block_m + pages * BLOCK_SIZE) * row_bytes + REDUCTION_BYTES


def grid_for(
    gpu: Gpu, config: Config, requests: int, rows: int, max_query_len: int, max_blocks: int
) -> tuple[int, int]:
    """The number of splits to aim for, and the programs to launch: one more for each tile's remainder."""
    wave = config.occupancy * gpu.num_sms
    whole_tiles = rows // config.block_m
    if config.decode:
        # Leave room in the waves for the remainders. A last wave of a few programs wastes memory bandwidth.
        splits = wave * (1 + 4 * requests // wave) - requests
    else:
        # Without a long prefix, the causal mask leaves about half of a prompt's programs idle.
        min_waves = 2 if 2 * max_query_len > max_blocks * BLOCK_SIZE else 1
        waves = whole_tiles * max_blocks // (wave * PREFILL_SPLIT_BLOCKS)
        splits = wave * min(max(waves, min_waves), MAX_WAVES)
    return splits, splits + whole_tiles + requests


def shared_prefix_programs(gpu: Gpu, config: Config, requests: int, rows: int, max_blocks: int) -> int:
    """The programs that run `shared_prefix.py` if the requests share pages, or 0 if it cannot apply."""
    fits = config.decode and 1 < requests <= LANES.value and rows <= config.block_m
    if not fits or max_blocks <= PROBED_BLOCK.value:
        return 0
    # With a common factor, the same programs would get all of the first request's pairs, and all the work.
    return next(
        count for count in range(config.occupancy * gpu.num_sms, 0, -1) if math.gcd(count, requests) == 1
    )
