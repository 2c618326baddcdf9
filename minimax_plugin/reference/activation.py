import torch

from ..swiglu import SwigluParams


def swiglu_oai(x: torch.Tensor, params: SwigluParams, *, interleaved: bool = False) -> torch.Tensor:
    if x.shape[-1] % 2:
        raise ValueError(f"x must end in an axis of even size, holding gate and up, got {list(x.shape)}")
    clamp = params.clamp if params.clamp <= torch.finfo(torch.float32).max else torch.inf
    width = x.shape[-1] // 2
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :width], x[..., width:])
    gate = gate.float().clamp(max=clamp)
    up = up.float().clamp(-clamp, clamp)
    return (gate * torch.sigmoid(params.alpha * gate) * (up + params.beta)).to(x.dtype)
