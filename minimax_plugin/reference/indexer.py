from collections.abc import Iterator

import torch

from ..common.layout import BlockIds, Layout
from ..common.limits import BLOCK_SIZE
from .order import ascending, choose

PRODUCTS_AT_A_TIME = 2**25
QUERY_TILE = 64


def block_scores(query: torch.Tensor, keys: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """`[tokens, heads, blocks]` from one request's `[blocks, 128, dim]` keys. NaN where nothing is seen.

    The products are taken in fp64 and rounded, so that they do not depend on the shape of the batch.
    """
    tokens, heads, _ = query.shape
    query = query.double()
    at_a_time = max(1, PRODUCTS_AT_A_TIME // (tokens * heads * BLOCK_SIZE))
    parts = []
    for first in range(0, len(keys), at_a_time):
        some = keys[first : first + at_a_time].double().flatten(0, 1)
        products = (query @ some.T).float()
        position = first * BLOCK_SIZE + torch.arange(len(some), device=keys.device)
        ignored = products.isnan() | (position > positions[:, None, None])
        best = products.masked_fill_(ignored, -torch.inf).unflatten(2, (-1, BLOCK_SIZE)).amax(3)
        parts.append(best.masked_fill(ignored.unflatten(2, (-1, BLOCK_SIZE)).all(3), torch.nan))
    return torch.cat(parts, dim=2)


def _tiles(
    seq_lens: torch.Tensor, query_start: torch.Tensor, tokens: int
) -> Iterator[tuple[int, slice, range]]:
    """Runs of tokens that are no padding: their request, their indices and their positions."""
    starts = query_start.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        to_position = length - starts[request + 1]
        end = min(starts[request + 1], tokens)
        for first in range(max(starts[request], -to_position), end, QUERY_TILE):
            stop = min(first + QUERY_TILE, end)
            yield request, slice(first, stop), range(first + to_position, stop + to_position)


def _live_pages(table: torch.Tensor, row: int, request: int, blocks: int, pages: int) -> torch.Tensor:
    """The pages of a request's first `blocks`. Left to torch, a negative index would count from the end."""
    if not 0 <= row < len(table):
        raise ValueError(f"table_rows must hold rows from 0 to {len(table) - 1}, got {row}")
    live = table[row, :blocks]
    if len(live) < blocks:
        raise ValueError(f"block_table must cover all {blocks} blocks of request {request}, got {len(live)}")
    if len(wrong := live[(live < 0) | (live >= pages)]):
        raise ValueError(f"block_table must hold pages from 0 to {pages - 1}, got {int(wrong[0])}")
    return live


def select_blocks(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    *,
    layout: Layout,
    top_k: int = 16,
    init_blocks: int = 0,
    local_blocks: int = 1,
    out: torch.Tensor | None = None,
    max_query_len: int | None = None,
    max_seq_len: int | None = None,
    scratch: torch.Tensor | int | None = None,
    table_rows: torch.Tensor | None = None,
    slot_table: bool = False,
) -> BlockIds:
    tokens, heads, _ = query.shape
    device = query.device
    if slot_table:
        block_table = block_table[:, ::BLOCK_SIZE] // BLOCK_SIZE
    rows = range(len(seq_lens)) if table_rows is None else table_rows.tolist()

    ids = torch.full((tokens, heads, top_k), -1, dtype=torch.int32, device=device)
    for request, some, span in _tiles(seq_lens, query_start, tokens):
        positions = torch.arange(span.start, span.stop, device=device)
        block = torch.arange(span[-1] // BLOCK_SIZE + 1, device=device)
        last = (positions // BLOCK_SIZE)[:, None, None].expand(-1, heads, 1)
        chosen = block <= last
        if len(block) > top_k:
            forced = chosen & ((block < init_blocks) | (block > last - local_blocks))
            pages = _live_pages(block_table, rows[request], request, len(block), len(key_pages))
            scores = block_scores(query[some], key_pages[pages], positions)
            chosen = forced | choose(scores, chosen & ~forced, top_k - init_blocks - local_blocks)
        ids[some] = ascending(chosen, top_k)

    ids = BlockIds(ids, Layout.TOKEN_MAJOR).view(layout)
    if out is None:
        return BlockIds(ids.contiguous(), layout)
    return BlockIds(out[: ids.shape[0], : ids.shape[1]].copy_(ids), layout)
