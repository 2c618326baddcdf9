"""An operation's settings as one value: checked by `ops`, and part of a cached plan's key."""

from typing import NamedTuple

import torch


class Routing(NamedTuple):
    top_k: int
    scoring_func: str
    renormalize: bool
    scale: float
    shared_experts: int
    shared_weight: float
    ids_dtype: torch.dtype


class Selection(NamedTuple):
    top_k: int
    init_blocks: int
    local_blocks: int


class Experts(NamedTuple):
    weight_format: str
    weight_layout: str
    swiglu: tuple[float, float, float] | None
    """SwiGLU-OAI's alpha, beta and clamp, or `None` for SiLU."""
    scale: float
