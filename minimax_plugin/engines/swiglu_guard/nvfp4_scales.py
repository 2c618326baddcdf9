"""Repair NVFP4 experts whose gate and up have different global scales, in M2 and M3.

Most kernels take one global scale for both matrices. The engines give them the gate's and only warn, so up is
off by the ratio. Here both get the larger one, and the other's block scales shrink to make up for it.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ..core.options import DISABLE_VARIABLE
from ..core.patching import PluginError, Target
from ..core.report import Report
from . import advice, loaded_weights

PART = "swiglu"
REPAIRED = "NVFP4's gate and up had different global scales, and now share one"
MAX_ERROR = 0.05
"""The relative error that rounding the block scales again may add. NVFP4's own is about 0.1."""
SMALLEST_SCALE = torch.finfo(torch.float8_e4m3fn).smallest_normal
"""Marlin takes a smaller block scale for 0."""


class Nvfp4Layer(NamedTuple):
    number: int
    up_first: bool
    keeps_both: bool
    """Whether its kernel takes both global scales. A repair would then only add rounding."""


@contextlib.contextmanager
def repairing(
    constructor: Target,
    describe: Callable[[Any], Nvfp4Layer],
    config: object,
    report: Report,
    logger: logging.Logger,
) -> Iterator[None]:
    """Every MoE layer that is built within this is repaired when its weights load, and when they load again.

    It is on whenever the plugin is, whichever parts are named. `constructor` is that of the engine's experts.
    """
    if not report.family or PART in report.disabled:
        yield
        return
    if problem := constructor.problem():
        if "nvfp4" in advice.format_of(config):
            report.dropped[PART] = f"NVFP4's global scales were not checked, because {problem}"
        yield
        return

    def build(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if _global_scales(layer) is not None:
            loaded_weights.around_processing(layer, partial(_repair_and_process, describe, report, logger))

    with constructor.wrapped(build):
        yield


def _repair_and_process(
    describe: Callable[[Any], Nvfp4Layer],
    report: Report,
    logger: logging.Logger,
    process: Callable[[Any], None],
    layer: Any,
) -> None:
    number, up_first, keeps_both = describe(layer)
    if not keeps_both and (ratio := repair(layer, number, up_first)):
        report.installed(PART, number, REPAIRED)
        logger.info("minimax_plugin: in layer %d, %s. Their ratio was up to %.4g", number, REPAIRED, ratio)
    process(layer)


def _global_scales(layer: Any) -> torch.Tensor | None:
    """`[experts, 2]`, the gate's first. ModelOpt's multiply the weights; compressed-tensors' divide them."""
    for name in ("w13_weight_scale_2", "w13_weight_global_scale"):
        if (scales := getattr(layer, name, None)) is not None and scales.shape[1:] == (2,):
            return scales.data
    return None


@torch.no_grad()
def repair(layer: Any, number: int, up_first: bool) -> float | None:
    """Returns the largest ratio between the two scales of an expert, or `None` if nothing needed repair."""
    stored = _global_scales(layer)
    if stored is None or stored.is_meta or torch.allclose(stored[:, 0], stored[:, 1], atol=0):
        return None
    divides = getattr(layer, "w13_weight_scale_2", None) is None
    global_scales = 1 / stored if divides else stored
    block_scales = layer.w13_weight_scale.data.unflatten(1, (2, -1))
    before = block_scales.float()
    if not (global_scales.min() >= 0 and before.min() >= 0 and before.max() >= 1):
        return None  # These are dummy weights, or memory that a loader will fill later.
    factors = (global_scales / global_scales.amax(1, keepdim=True)).nan_to_num(1)
    factors = factors.where(factors > 0, 1)  # A matrix of zeros has a scale of 0. Any scale will do for it.
    ratio = 1 / factors.min().item()
    wanted = before * (factors.flip(1) if up_first else factors)[..., None, None]
    after = wanted.to(block_scales.dtype)
    lost = after.float().where(after.float() >= SMALLEST_SCALE, 0) - wanted
    if (lost.flatten(2).norm(dim=2) > MAX_ERROR * wanted.flatten(2).norm(dim=2)).any():
        raise PluginError(
            f"In layer {number}, the NVFP4 global scales of an expert's gate and up differ by a ratio of "
            f"{ratio:.4g}. The engine would use the gate's for both, and minimax_plugin cannot move so "
            "large a ratio into the block scales. Quantise the checkpoint again with one scale for both. "
            f"To serve it wrongly, add {PART} to {DISABLE_VARIABLE}."
        )
    block_scales.copy_(after)
    stored.copy_((stored.amin if divides else stored.amax)(1, keepdim=True).expand_as(stored))
    return ratio
