"""What the engines' indexer adapters share: the limits they check, even batches, and the warm-up."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from ..layout import Layout
from ..limits import BLOCK_SIZE
from ..ops.select_blocks import QUERY_DTYPES, select_blocks
from .coverage import uncovered_geometry

MOST_DECODE_TOKENS = 2**17


def uncovered(block_size: int, top_k: int, dim: int, score_type: str, key_dtype: object) -> str | None:
    """Why `select_blocks` cannot serve an indexer like this, if it cannot."""
    if reason := uncovered_geometry(block_size, top_k, dim, score_type):
        return reason
    if key_dtype not in QUERY_DTYPES:
        return f"its keys are {key_dtype}, not bf16, fp16 or fp8 e4m3"
    return None


def describe(layout: Layout, top_k: int, key_dtype: torch.dtype) -> str:
    return (
        f"top {top_k} blocks, {str(key_dtype).removeprefix('torch.')} keys, {layout.value.replace('_', '-')}"
    )


def even_starts(requests: int, tokens_each: int, device: torch.device) -> torch.Tensor:
    """`query_start` for requests of equal size, as a view, so that a step launches nothing for it."""
    return _counting(device)[: requests * tokens_each + 1 : tokens_each]


@cache
def _counting(device: torch.device) -> torch.Tensor:
    return torch.arange(MOST_DECODE_TOKENS + 1, dtype=torch.int32, device=device)


def warm(
    device: torch.device,
    heads: int,
    dim: int,
    query_dtype: torch.dtype,
    key_dtype: torch.dtype,
    max_seq_len: int,
    length_dtypes: Iterable[torch.dtype] = (torch.int32,),
    **options: Any,
) -> None:
    """Compile every variant that a server can reach. `options` go to `select_blocks`."""
    if device.type != "cuda":
        return
    from ..kernels.window import many_rows_from

    keys = torch.zeros(1, BLOCK_SIZE, dim, dtype=key_dtype, device=device)
    entries = max_seq_len if options.get("slot_table") else -(-max_seq_len // BLOCK_SIZE)
    table = torch.zeros(1, entries, dtype=torch.int32, device=device)
    for dtype in length_dtypes:
        for tokens in (1, many_rows_from(device)):
            query = torch.zeros(tokens, heads, dim, dtype=query_dtype, device=device)
            lengths = torch.zeros(1, dtype=dtype, device=device)
            starts = even_starts(1, tokens, device)
            # Short and long rows of scores have different variants.
            for bound in (1, max_seq_len):
                select_blocks(
                    query,
                    keys,
                    table,
                    lengths,
                    starts,
                    layout=Layout.TOKEN_MAJOR,
                    max_seq_len=bound,
                    **options,
                )
