import torch

from ..common.layout import BlockIds, Layout
from ..common.limits import BLOCK_SIZE


def sparse_attention(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    blocks: BlockIds,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    *,
    scale: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    out: torch.Tensor | None = None,
    max_query_len: int | None = None,
    max_seq_len: int | None = None,
    scratch: torch.Tensor | int | None = None,
    table_rows: torch.Tensor | None = None,
    slot_table: bool = False,
) -> torch.Tensor:
    """In fp64, a block at a time, rounded once to the dtype of `out` or else of the query."""
    tokens, _, dim = query.shape
    entries_per_page = BLOCK_SIZE if slot_table else 1
    rows = range(len(seq_lens)) if table_rows is None else table_rows.tolist()
    ids, starts = blocks.view(Layout.TOKEN_MAJOR), query_start.tolist()
    queries = query.double().unflatten(1, (key_pages.shape[1], -1)) * (
        k_scale * (dim**-0.5 if scale is None else scale)
    )
    result, lse = torch.zeros_like(queries), torch.full_like(queries[..., :1], -torch.inf)
    for request, length in enumerate(seq_lens.tolist()):
        token = torch.arange(
            min(starts[request], tokens), min(starts[request + 1], tokens), device=query.device
        )
        position = token + length - starts[request + 1]
        for head in range(key_pages.shape[1]):
            chosen = ids[token, head]
            chosen = chosen.masked_fill(chosen > position[:, None] // BLOCK_SIZE, -1)
            for block in chosen[chosen >= 0].unique().tolist():
                theirs = (chosen == block).any(1)
                at = (token[theirs], head)
                page = _page(block_table, rows[request], block, entries_per_page, len(key_pages))
                keys, values = (
                    pages[page, head, : length - block * BLOCK_SIZE].double()
                    for pages in (key_pages, value_pages)
                )
                later = (
                    block * BLOCK_SIZE + torch.arange(len(keys), device=query.device)
                    > position[theirs, None, None]
                )
                scores = (queries[at] @ keys.T).masked_fill(later, -torch.inf)
                joint = torch.logaddexp(lse[at], scores.logsumexp(2, keepdim=True))
                result[at] = result[at] * (lse[at] - joint).exp() + (scores - joint).exp() @ values
                lse[at] = joint
    result = result.flatten(1, 2) * v_scale
    return result.to(query.dtype) if out is None else out.copy_(result)


def _page(table: torch.Tensor, row: int, block: int, entries_per_page: int, pages: int) -> int:
    """A block's page. Left to torch, a negative index would count from the end."""
    if not 0 <= row < len(table):
        raise ValueError(f"table_rows must hold rows from 0 to {len(table) - 1}, got {row}")
    if block * entries_per_page >= table.shape[1]:
        raise ValueError(f"block_table must be wide enough for block {block}, got {table.shape[1]} columns")
    entry = int(table[row, block * entries_per_page])
    page, within = divmod(entry, entries_per_page)
    if within or not 0 <= page < pages:
        raise ValueError(f"block_table must point to the start of one of the {pages} pages, got {entry}")
    return page
