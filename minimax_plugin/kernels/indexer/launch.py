"""Score, then select, for as many tokens at a time as the scratch memory holds."""

import torch

from ...batch import Requests
from ..common.device import describe
from ..common.paging import batch_scalars, table_scalars
from . import configs, prefetch, score_sm90
from .qk import tile_depth
from .score import _block_scores
from .select import BLOCK_SELECT


def select_blocks(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    requests: Requests,
    forced: tuple[int, int],
    scores: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """`forced` are the initial and the local blocks. `out` is token-major."""
    tokens, heads, top_k = out.shape
    at_a_time, max_blocks = len(scores) // heads, requests.max_blocks
    for first in range(0, tokens, at_a_time):
        some = range(first, min(first + at_a_time, tokens))
        if max_blocks > top_k:
            score_blocks(query, key_pages, requests, some, top_k, forced[1], scores)
        select = BLOCK_SELECT.sized(describe(out.device), len(some) * heads, max_blocks, top_k)
        scalars = (
            *out.stride(),
            scores.stride(0),
            *batch_scalars(requests, some),
            top_k,
            *forced,
            max_blocks,
        )
        select(out, scores, requests.query_start, requests.seq_lens, *scalars, HEADS=heads)


def score_blocks(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    requests: Requests,
    tokens: range,
    top_k: int,
    local_blocks: int,
    scores: torch.Tensor,
) -> None:
    """Fill `scores`, which has a row for each head of each of `tokens`, as far as a choice depends on it."""
    (_, heads, dim), gpu = query.shape, describe(query.device)
    count, rows = len(requests.seq_lens), len(tokens) * heads
    longest, max_blocks = requests.longest_query(len(query)), requests.max_blocks
    sm90 = local_blocks > 0 and score_sm90.takes(gpu, query, key_pages)
    config = configs.config_for(gpu, longest * heads, max_blocks, tile_depth(dim), query.itemsize, sm90)
    splits, programs = configs.grid_for(gpu, config, count, rows, longest, max_blocks)
    shared = (scores, requests.query_start, requests.seq_lens, requests.block_table, requests.table_rows)
    scalars = (*query.stride(), len(key_pages), scores.stride(0), *batch_scalars(requests, tokens))
    scalars += (*table_scalars(requests), top_k, local_blocks, max_blocks, splits)
    options = {"HEADS": heads, "PER_PAGE": requests.entries_per_page, "FLUSH": config.flush}
    options |= {"num_warps": config.num_warps, **gpu.pdl_options}
    if config.sm90:
        scalars += (key_pages.stride(0) // key_pages.stride(1), config.rows)
        tiles = {"ROWS": config.compiled_rows, "STAGES": config.num_stages}
        keys = score_sm90.descriptor(key_pages)
        score_sm90._block_scores_sm90[(programs,)](query, keys, *shared, *scalars, **tiles, **options)
        return
    sharers = configs.sharing_programs(gpu, config, count, rows, max_blocks)
    scalars += (*key_pages.stride(), sharers, *prefetch.extent(key_pages, count))
    options |= {"DIM": dim, "ROWS": config.rows, "num_stages": config.num_stages}
    options |= {"DENSE": key_pages.stride(1) == dim, "CAUSAL": local_blocks == 0, "DECODE": config.decode}
    prefetches = config.decode and gpu.has_pdl and gpu.has_tma
    _block_scores[(programs,)](query, key_pages, *shared, *scalars, PREFETCH=prefetches, **options)
