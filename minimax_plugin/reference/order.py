"""Top-k by a stable sort, in the order of scores that every operation shares."""

import torch
from torch.nn import functional

from .shapes import require_shape


def best_first(scores: torch.Tensor, allowed: torch.Tensor | None = None) -> torch.Tensor:
    """Each row's columns by falling score, ties by rising index. NaNs follow, then columns not `allowed`."""
    nan = scores.isnan()
    # Adding zero turns -0.0 into 0.0, which a radix sort would tell apart.
    order = (scores.float().masked_fill(nan, 0.0) + 0.0).sort(descending=True, stable=True).indices
    tier = nan.to(torch.uint8) if allowed is None else torch.where(allowed, nan.to(torch.uint8), 2)
    return order.gather(-1, tier.gather(-1, order).sort(stable=True).indices)


def ascending(chosen: torch.Tensor, k: int) -> torch.Tensor:
    """The indices of the true columns of each row, at most `k` of them, then -1."""
    columns = chosen.shape[-1]
    ids = torch.where(chosen, torch.arange(columns, device=chosen.device), columns).sort().values[..., :k]
    return functional.pad(ids.masked_fill(ids == columns, -1), (0, k - ids.shape[-1]), value=-1).int()


def choose(scores: torch.Tensor, allowed: torch.Tensor, k: int) -> torch.Tensor:
    """A mask of the `k` best allowed columns of each row."""
    return torch.zeros_like(allowed).scatter_(-1, best_first(scores, allowed)[..., :k], True) & allowed


def topk(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    rows, columns = scores.shape
    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    require_shape("starts", starts, rows)
    require_shape("ends", ends, rows)
    require_shape("out", out, rows, k)
    column = torch.arange(columns, device=scores.device)
    begin = column.new_zeros(rows, 1) if starts is None else starts.clamp(0, columns)[:, None]
    inside = column >= begin
    if ends is not None:
        inside &= column < ends[:, None]
    ids = ascending(choose(scores, inside, k), k)
    ids = torch.where(ids < 0, ids, ids - begin).int()
    return ids if out is None else out.copy_(ids)
