"""The indexer: score, then choose, for as many tokens at a time as the scratch memory holds."""

import torch

from .block_choice import block_choice
from .block_scores import block_scores


def select_blocks(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    table: torch.Tensor,
    table_rows: torch.Tensor | None,
    entries_per_page: int,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    init_blocks: int,
    local_blocks: int,
    max_blocks: int,
    max_query_len: int,
    scores: torch.Tensor,
    out: torch.Tensor,
) -> None:
    tokens, heads, top_k = out.shape
    at_a_time = len(scores) // heads
    for first in range(0, tokens, at_a_time):
        some = range(first, min(first + at_a_time, tokens))
        if max_blocks > top_k:
            block_scores(
                query,
                key_pages,
                table,
                table_rows,
                entries_per_page,
                seq_lens,
                query_start,
                some,
                top_k,
                local_blocks,
                max_blocks,
                max_query_len,
                scores,
            )
        block_choice(scores, seq_lens, query_start, some, init_blocks, local_blocks, max_blocks, out)
