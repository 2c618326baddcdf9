import torch

from .order import ascending, choose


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
    ids = ascending(choose(scores, inside, k), k)
    ids = torch.where(ids < 0, ids, ids - begin).int()
    return ids if out is None else out.copy_(ids)
