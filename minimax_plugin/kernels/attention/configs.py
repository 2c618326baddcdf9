"""The attention's tiles and grids. All were measured on an H100 with `minimax-plugin bench attention`."""

from typing import NamedTuple

from ...common.limits import HEAD_DIM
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
FEW_TOKENS = 32
"""On Hopper, a decode of up to this many tokens times KV heads is quicker by token than by tile."""
GATHERERS_PER_SM = 2
MERGES_PER_SM = 20
MERGED_HEADS = 2
"""What one warp loads at once."""


class Config(NamedTuple):
    """The kernels for Hopper have their own keys, warps and stages."""

    rows: int
    """The most queries (tokens times heads) in a tile."""
    keys: int
    """Those of a block that are multiplied at a time."""
    num_warps: int
    num_stages: int
    occupancy: int
    """Programs to give each SM, where the work can be cut to suit."""
    most_splits: int
    decode: bool


DECODE = Config(
    rows=16, keys=128, num_warps=4, num_stages=2, occupancy=2, most_splits=MOST_SPLITS, decode=True
)
VERIFY = Config(rows=64, keys=64, num_warps=4, num_stages=3, occupancy=2, most_splits=8, decode=True)
PREFILL = Config(rows=128, keys=128, num_warps=8, num_stages=3, occupancy=1, most_splits=8, decode=False)


def goes_by_token(longest: int, tokens: int) -> bool:
    return longest == 1 or (longest <= LONGEST_DRAFT and tokens <= FEW_TOKENS)


def tile_for(gpu: Gpu, longest: int, width: int, slots: int) -> tuple[Config, int]:
    """The config, and the tokens in a tile. `width` is a token's rows."""
    if longest == 1:
        config, most = DECODE, 1
    elif longest <= LONGEST_DRAFT:
        config, most = VERIFY, CAPACITY.value // slots
    else:
        config, most = PREFILL, MOST_IDS // slots
    if (config.rows * 2 + 2 * config.num_stages * config.keys * 2) * HEAD_DIM > gpu.shared_bytes:
        config = config._replace(keys=64, num_stages=2)
    return config, max(1, min(config.rows // width, most, MOST_TOKENS))


def splits_for(gpu: Gpu, config: Config, tiles: int, top_k: int) -> int:
    return max(1, min(config.occupancy * gpu.num_sms // max(tiles, 1), top_k, config.most_splits))


def chunk_for(programs: int, tokens: int, max_blocks: int) -> int:
    """The tokens in one piece of `by_block`'s work: all, unless there are too few blocks to go round."""
    return min(tokens, max(256, -(-tokens // -(-3 * programs // max_blocks))))
