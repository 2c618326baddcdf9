"""The attention's tiles and grids. The tuned file has the portable prefill's; the rest suit an H100."""

from typing import NamedTuple

from ...common.limits import HEAD_DIM
from ..common.device import Gpu, cdiv
from .block_list import MAX_LIST_LEN

MAX_BLOCK_Q = 16
MAX_TILE_IDS = 256
"""The most block ids in a tile. Finding their union takes the square of this."""
MAX_SPLITS = 16
OVERFLOW_LIST_LEN = 56
"""If a tile has more distinct blocks than this, the kv-major kernel is quicker for the rarer ones."""
MAX_DRAFT_LEN = 16
"""Requests of up to this many tokens are treated as decodes."""
MAX_SPLIT_KV_DRAFTS = 32
"""On Hopper, split-KV is quicker than q-major for up to this many draft tokens times KV heads."""
KV_MAJOR_PROGRAMS_PER_SM = 2
MERGE_PROGRAMS_PER_SM = 20
MERGE_BLOCK_H = 2
"""The heads that one warp of the merge loads at once."""


class Config(NamedTuple):
    """For the q-major kernel. The one for Hopper has its own `block_n`, warps and stages."""

    block_m: int
    """The most query rows (tokens times heads) in a tile."""
    block_n: int
    """The keys that are multiplied at a time."""
    num_warps: int
    num_stages: int
    occupancy: int
    """The programs to give each SM, where splitting allows it."""
    max_splits: int
    decode: bool


DECODE = Config(16, 128, num_warps=4, num_stages=2, occupancy=2, max_splits=MAX_SPLITS, decode=True)
VERIFY = Config(64, 64, num_warps=4, num_stages=3, occupancy=2, max_splits=8, decode=True)
PREFILL = Config(128, 128, num_warps=8, num_stages=3, occupancy=1, max_splits=8, decode=False)


def prefers_split_kv(max_query_len: int, tokens: int) -> bool:
    return max_query_len == 1 or (max_query_len <= MAX_DRAFT_LEN and tokens <= MAX_SPLIT_KV_DRAFTS)


def tile_for(gpu: Gpu, max_query_len: int, group_pad: int, top_k_pad: int) -> tuple[Config, int]:
    """The config, and `BLOCK_Q`, the tokens in a tile."""
    if max_query_len == 1:
        config, limit = _fitted(gpu, DECODE), 1
    elif max_query_len <= MAX_DRAFT_LEN:
        config, limit = _fitted(gpu, VERIFY), MAX_LIST_LEN.value // top_k_pad
    else:
        config, limit = PREFILL if gpu.takes_sm90 else _tuned_prefill(gpu), MAX_TILE_IDS // top_k_pad
    return config, max(1, min(config.block_m // group_pad, limit, MAX_BLOCK_Q))


def _fitted(gpu: Gpu, config: Config) -> Config:
    shared_bytes = 2 * HEAD_DIM * (config.block_m + 2 * config.num_stages * config.block_n)
    return config if shared_bytes <= gpu.shared_bytes else config._replace(block_n=64, num_stages=2)


def _tuned_prefill(gpu: Gpu) -> Config:
    """Every tunable tile fits in shared memory from sm_80 on. An SM has the registers for 8 such warps."""
    block_n, warps, stages = gpu.tiles["attention"]
    return PREFILL._replace(block_n=block_n, num_warps=warps, num_stages=stages, occupancy=8 // warps)


def splits_for(gpu: Gpu, config: Config, tiles: int, top_k: int) -> int:
    return max(1, min(config.occupancy * gpu.num_sms // max(tiles, 1), top_k, config.max_splits))


def chunk_for(programs: int, tokens: int, max_blocks: int) -> int:
    """The tokens in one kv-major work item: all, unless that leaves too few items for the programs."""
    return min(tokens, max(256, cdiv(tokens, cdiv(3 * programs, max_blocks))))
