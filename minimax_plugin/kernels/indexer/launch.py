"""Score, then select, for as many tokens at a time as the scratch memory holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...common.batch import Requests
from ...common.limits import BLOCK_SIZE
from ...common.settings import Selection
from ..common.device import describe
from ..common.launcher import Launch
from ..common.paging import batch_arguments, batch_scalars, table_scalars
from . import configs, prefetch, score_sm90
from .qk import tile_depth
from .score import _block_scores
from .select import BLOCK_SELECT


def plan(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    requests: Requests,
    selection: Selection,
    out: torch.Tensor,
    scores_shape: tuple[int, int],
) -> Callable[..., None]:
    """Returns a function of a query, keys and requests like these, fp32 scratch, and `out` in any view."""
    (tokens, heads, top_k), (rows, columns), max_blocks = out.shape, scores_shape, requests.max_blocks
    passes = []
    for first in range(0, tokens, rows // heads):
        some = range(first, min(first + rows // heads, tokens))
        score = (
            plan_scores(query, key_pages, requests, selection, some, columns) if max_blocks > top_k else None
        )
        select = BLOCK_SELECT.plan(
            out.device,
            len(some) * heads,
            max_blocks,
            top_k,
            ("out", "scores", "query_start", "seq_lens"),
            stride_out_token=out.stride(0),
            stride_out_head=out.stride(1),
            stride_out_slot=out.stride(2),
            stride_scores=columns,
            max_blocks=max_blocks,
            HEADS=heads,
            **batch_arguments(requests, some),
            **selection._asdict(),
        )
        # `Replays` sees only this kind of launch.
        passes.append(
            (score, Launch(select.kernel, select.grid, out.device, select._fixed, **select._options))
        )

    def run(
        query: torch.Tensor,
        key_pages: torch.Tensor,
        requests: Requests,
        scores: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        table, seq_lens, query_start, table_rows = requests[:4]
        for score, select in passes:
            if score:
                score(query, key_pages, scores, query_start, seq_lens, table, table_rows)
            select(out, scores, query_start, seq_lens)

    return run


def plan_scores(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    requests: Requests,
    selection: Selection,
    tokens: range,
    columns: int,
) -> Callable[..., None]:
    """The launch that fills a row of scores for each head of `tokens`, as far as a choice depends on it."""
    (_, heads, dim), device = query.shape, query.device
    gpu, count, rows = describe(device), len(requests.seq_lens), len(tokens) * heads
    longest, max_blocks = requests.longest_query(len(query)), requests.max_blocks
    sm90 = selection.local_blocks > 0 and score_sm90.takes(gpu, query, key_pages)
    config = configs.config_for(gpu, longest * heads, max_blocks, tile_depth(dim), query.itemsize, sm90)
    splits, programs = configs.grid_for(gpu, config, count, rows, longest, max_blocks)
    scalars = (*query.stride(), len(key_pages), columns, *batch_scalars(requests, tokens))
    scalars += (*table_scalars(requests), selection.top_k, selection.local_blocks, max_blocks, splits)
    options: dict[str, Any] = {"HEADS": heads, "PER_PAGE": requests.entries_per_page, "FLUSH": config.flush}
    options |= {"num_warps": config.num_warps, "enable_fp_fusion": False, **gpu.pdl_options}
    if config.sm90:
        page_rows = key_pages.stride(0) // key_pages.stride(1)
        matrix = (key_pages.dtype, (len(key_pages) - 1) * page_rows + BLOCK_SIZE, key_pages.stride(1))
        options |= {
            "ROWS": config.compiled_rows,
            "STAGES": config.num_stages,
            "REGISTER_SLICES": config.register_slices,
        }
        options["descriptor"] = (1, partial(score_sm90.descriptor, *matrix))
        scalars += (page_rows, config.rows)
        return Launch(score_sm90._block_scores_sm90, (programs,), device, scalars, **options)
    sharers = configs.sharing_programs(gpu, config, count, rows, max_blocks)
    scalars += (*key_pages.stride(), sharers, *prefetch.extent(key_pages, count))
    options |= {"DIM": dim, "ROWS": config.rows, "num_stages": config.num_stages}
    options |= {
        "DENSE": key_pages.stride(1) == dim,
        "CAUSAL": selection.local_blocks == 0,
        "DECODE": config.decode,
    }
    options["PREFETCH"] = config.decode and gpu.has_pdl and gpu.has_tma
    return Launch(_block_scores, (programs,), device, scalars, **options)
