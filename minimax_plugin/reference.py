"""The operations in plain torch, on a stable sort: what CPU tensors run, and what the kernels must equal.

Each takes the arguments of its public twin, and checks none of them.
"""

from collections.abc import Iterator

import torch
from torch.nn import functional

from .layout import BlockIds, Layout
from .limits import BLOCK_SIZE, MAX_WEIGHT
from .swiglu import SwigluParams

PRODUCTS_AT_A_TIME = 2**25
QUERY_TILE = 64


def _best_first(scores: torch.Tensor, allowed: torch.Tensor | None = None) -> torch.Tensor:
    """Each row's columns: higher score first, then lower index, then NaNs, then those not allowed."""
    nan = scores.isnan()
    # Adding zero turns -0.0 into 0.0, which a radix sort would tell apart.
    order = (scores.float().masked_fill(nan, 0.0) + 0.0).sort(descending=True, stable=True).indices
    tier = nan.to(torch.uint8) if allowed is None else torch.where(allowed, nan.to(torch.uint8), 2)
    return order.gather(-1, tier.gather(-1, order).sort(stable=True).indices)


def _ascending(chosen: torch.Tensor, k: int) -> torch.Tensor:
    """The indices of the true columns of each row, at most `k` of them, then -1."""
    columns = chosen.shape[-1]
    ids = torch.where(chosen, torch.arange(columns, device=chosen.device), columns).sort().values[..., :k]
    return functional.pad(ids.masked_fill(ids == columns, -1), (0, k - ids.shape[-1]), value=-1).int()


def _choose(scores: torch.Tensor, allowed: torch.Tensor, k: int) -> torch.Tensor:
    """A mask of the `k` best allowed columns of each row."""
    return torch.zeros_like(allowed).scatter_(-1, _best_first(scores, allowed)[..., :k], True) & allowed


def topk(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    rows, columns = scores.shape
    column = torch.arange(columns, device=scores.device)
    begin = column.new_zeros(rows, 1) if starts is None else starts.clamp(0, columns)[:, None]
    inside = column >= begin
    if ends is not None:
        inside &= column < ends[:, None]
    ids = _ascending(_choose(scores, inside, k), k)
    ids = torch.where(ids < 0, ids, ids - begin).int()
    return ids if out is None else out.copy_(ids)


def expert_scores(logits: torch.Tensor, scoring_func: str) -> torch.Tensor:
    """fp32 scores. Exponentials are rounded from fp64: on a CPU, torch's fp32 ones vary along a row."""
    logits = logits.double()
    if scoring_func == "sigmoid":
        return 1 / (1 + (-logits).exp().float())
    if scoring_func == "softmax":
        return logits.softmax(-1).float()
    return functional.softplus(logits).float().sqrt()


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring_func: str = "sigmoid",
    bias: torch.Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    padding: torch.Tensor | None = None,
    real_rows: torch.Tensor | None = None,
    shared_experts: int = 0,
    shared_weight: float = 1.0,
    ids_dtype: torch.dtype = torch.int32,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    scores = expert_scores(logits, scoring_func)
    ids = _best_first(scores if bias is None else scores + bias.float())[:, :top_k]
    weights = scores.gather(1, ids).nan_to_num(0.0).clamp(max=MAX_WEIGHT)
    if renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / torch.where(total > 0, total, 1.0)
    weights = functional.pad(weights * scale, (0, shared_experts), value=shared_weight)
    shared = torch.arange(experts, experts + shared_experts, device=ids.device)
    ids = torch.cat([ids, shared.expand(tokens, -1)], dim=1)

    dead = ids.new_zeros(tokens, dtype=torch.bool) if padding is None else padding
    if real_rows is not None:
        within = torch.arange(tokens // len(real_rows), device=ids.device)
        dead = dead | (within >= real_rows[:, None]).flatten()
    return weights.masked_fill(dead[:, None], 0.0), ids.masked_fill(dead[:, None], -1).to(ids_dtype)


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
    if table_rows is not None:
        block_table = block_table[table_rows]

    ids = torch.full((tokens, heads, top_k), -1, dtype=torch.int32, device=device)
    for request, some, span in _tiles(seq_lens, query_start, tokens):
        positions = torch.arange(span.start, span.stop, device=device)
        block = torch.arange(span[-1] // BLOCK_SIZE + 1, device=device)
        last = (positions // BLOCK_SIZE)[:, None, None].expand(-1, heads, 1)
        chosen = block <= last
        if len(block) > top_k:
            forced = chosen & ((block < init_blocks) | (block > last - local_blocks))
            scores = block_scores(query[some], key_pages[block_table[request, : len(block)]], positions)
            chosen = forced | _choose(scores, chosen & ~forced, top_k - init_blocks - local_blocks)
        ids[some] = _ascending(chosen, top_k)

    ids = BlockIds(ids, Layout.TOKEN_MAJOR).view(layout)
    if out is None:
        return BlockIds(ids.contiguous(), layout)
    return BlockIds(out[: ids.shape[0], : ids.shape[1]].copy_(ids), layout)


def swiglu_oai(x: torch.Tensor, params: SwigluParams, *, interleaved: bool = False) -> torch.Tensor:
    width = x.shape[-1] // 2
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :width], x[..., width:])
    gate = gate.float().clamp(max=params.clamp)
    up = up.float().clamp(-params.clamp, params.clamp)
    return (gate * torch.sigmoid(params.alpha * gate) * (up + params.beta)).to(x.dtype)
