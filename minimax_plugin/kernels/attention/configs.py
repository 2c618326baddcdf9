"""The attention's tiles and grids. All were measured on an H100 with `minimax-plugin bench attention`."""

from typing import NamedTuple

from ...limits import HEAD_DIM
from ..common.device import Gpu
from .union import CAPACITY

MOST_TOKENS = 16
MOST_IDS = 256
"""In a tile. Finding their union takes the square of this."""
MOST_SPLITS = 16
MOST_VISITS = 56
"""A tile with more distinct blocks than this is quicker by block."""
LONGEST_DRAFT = 16
"""Requests of up to this many tokens are decodes."""


class Config(NamedTuple):
    rows: int
    """The most queries (tokens times heads) in a tile."""
    keys: int
    """Those of a block that are multiplied at a time."""
    num_warps: int
    num_stages: int
    occupancy: int
    """Programs to give each SM, where the work can be cut to suit."""
    decode: bool = False


DECODE = Config(rows=16, keys=128, num_warps=4, num_stages=2, occupancy=2, decode=True)
VERIFY = Config(rows=64, keys=64, num_warps=4, num_stages=3, occupancy=2, decode=True)
SMALL_PREFILL = Config(rows=64, keys=128, num_warps=4, num_stages=3, occupancy=1)
PREFILL = Config(rows=128, keys=128, num_warps=8, num_stages=3, occupancy=1)
BY_BLOCK = Config(rows=64, keys=128, num_warps=4, num_stages=2, occupancy=2)


def large_prefill_from(gpu: Gpu) -> int:
    """The queries from which large tiles keep most of the SMs busy."""
    return 96 * gpu.num_sms


def tile_for(gpu: Gpu, tokens: int, longest: int, width: int, slots: int) -> tuple[Config, int]:
    """The config, and the tokens in a tile. `tokens` counts each KV head's, and `width` is a token's rows."""
    if longest <= LONGEST_DRAFT:
        config = DECODE if longest == 1 else VERIFY
        most = 1 if longest == 1 else CAPACITY.value // slots
    else:
        large = tokens * width >= large_prefill_from(gpu)
        config, most = PREFILL if large else SMALL_PREFILL, MOST_IDS // slots
    if (config.rows * 2 + 2 * config.num_stages * config.keys * 2) * HEAD_DIM > gpu.shared_bytes:
        config = config._replace(keys=64, num_stages=2)
    return config, max(1, min(config.rows // width, most, MOST_TOKENS))


def splits_for(gpu: Gpu, config: Config, tiles: int, top_k: int) -> int:
    return max(1, min(config.occupancy * gpu.num_sms // tiles, top_k, MOST_SPLITS)) if config.decode else 1


def chunk_for(programs: int, tokens: int, max_blocks: int) -> int:
    """The tokens in one piece of `by_block`'s work: all, unless there are too few blocks to go round."""
    return max(256, -(-tokens // -(-3 * programs // max_blocks)))
