"""One expert written in torch, with any activation and the rounding of any kind of kernel."""

import math

import torch

from minimax_plugin import SwigluParams
from minimax_plugin.engines.swiglu_guard import probe

M3, CPU = SwigluParams(1.702, 1.0, 7.0), torch.device("cpu")


def activation(alpha=1.702, beta=1.0, clamp=7.0, up_clamp=None):
    def act(gate, up):
        gate, limit = gate.clamp(max=clamp), up_clamp or clamp
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)

    return act


def _interleaved(gate, up):
    both = torch.cat([gate, up], dim=-1)
    return RIGHT(both[..., ::2], both[..., 1::2])


RIGHT, SILU = activation(), activation(1.0, 0.0, math.inf)
FAULTS = {
    "plain SiLU": SILU,
    "alpha of 1": activation(alpha=1.0),
    "no clamp": activation(clamp=math.inf),
    "clamp of 10": activation(clamp=10.0),
    "beta of 0.5": activation(beta=0.5),
    "up times 1.3": lambda gate, up: RIGHT(gate, 1.3 * up),
    "interleaved": _interleaved,
    "swapped": lambda gate, up: RIGHT(up, gate),
}


def _fp8(x, scale):
    scale = torch.as_tensor(scale).clamp(min=1e-12)
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def _fp8_in_groups(x):
    groups = x.unflatten(1, (-1, 64))
    return _fp8(groups, groups.abs().amax(2, keepdim=True) / 448).flatten(1)


def _fp4(x, scale):
    """NVFP4: an fp8 scale for each 16 values, under one fixed scale. It shares no code with the probe's."""
    groups, levels = x.unflatten(1, (-1, 16)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = _fp8(groups.abs().amax(2, keepdim=True) / 6, scale)
    nearest = torch.bucketize((groups / scales).nan_to_num().abs(), (levels[1:] + levels[:-1]) / 2)
    return (levels[nearest] * groups.sign() * scales).flatten(1)


ROUNDINGS = {
    "none": lambda x, largest: x,
    "token": lambda x, largest: _fp8(x, x.abs().amax(1, keepdim=True) / 448),
    "group": lambda x, largest: _fp8_in_groups(x),
    "batch": lambda x, largest: _fp8(x, x.abs().amax() / 448),
    "static fp8": lambda x, largest: _fp8(x, largest / 448),
    "static fp4": lambda x, largest: _fp4(x, largest / 448 / 6),
}
"""How a kernel rounds the input of each GEMM."""


def weights(hidden=128, width=256, gains=(1.0, 1.0), spread=0.0, largest=(math.inf, math.inf), seed=0):
    """Gaussian weights. `spread` makes the rows' sizes log-normal, and `largest` gives the static scales."""
    generator = torch.Generator().manual_seed(seed)
    gate, up, down = torch.randn(3, width, hidden, generator=generator) / hidden**0.5
    uneven = (spread * torch.randn(2, width, 1, generator=generator)).exp()
    return probe.Expert(gate * gains[0] * uneven[0], up * gains[1] * uneven[1], down.T, *largest)


def kernel(expert, act, rounding="none"):
    """Like many real kernels, it writes its output over its input."""
    rounded = ROUNDINGS[rounding]

    def run(tokens):
        x, dtype = rounded(tokens.float(), expert.largest_input), tokens.dtype
        inner = act((x @ expert.gate.T).to(dtype).float(), (x @ expert.up.T).to(dtype).float()).to(dtype)
        return tokens.copy_(rounded(inner.float(), expert.largest_activation) @ expert.down.T)

    return run
