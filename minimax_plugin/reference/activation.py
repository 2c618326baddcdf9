import torch

from ..swiglu import SwigluParams


def swiglu_oai(x: torch.Tensor, params: SwigluParams, *, interleaved: bool = False) -> torch.Tensor:
    width = x.shape[-1] // 2
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :width], x[..., width:])
    gate = gate.float().clamp(max=params.clamp)
    up = up.float().clamp(-params.clamp, params.clamp)
    return (gate * torch.sigmoid(params.alpha * gate) * (up + params.beta)).to(x.dtype)
