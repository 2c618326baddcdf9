"""Keep a worker from serving M3 on experts that compute another activation."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from ...swiglu import SwigluParams
from ..core.options import OVERRIDE_VARIABLE
from ..core.patching import PluginError
from ..core.report import Report
from . import probe

CHOSEN_LOGIT = 20.0
SECONDS = 3.0
"""For all layers but the first on each backend, which may have to compile the engine's kernels."""


@dataclass(frozen=True)
class Shape:
    hidden: int
    dtype: torch.dtype
    experts: int
    top_k: int
    held: Sequence[int]
    """The ids of the experts on this rank."""
    max_tokens: int = probe.LARGE_BATCH
    """The largest batch that the engine has made room for."""


@dataclass(frozen=True)
class Routing:
    """One choice of experts for all of the probe's tokens, in each form that a backend may want."""

    weights: torch.Tensor
    ids: torch.Tensor
    logits: torch.Tensor


@dataclass(frozen=True)
class Local:
    """A way to run a layer's experts that involves no other rank."""

    run: probe.Experts
    hidden: int
    dtype: torch.dtype
    device: torch.device
    static_scales: bool
    large_batch: int = probe.LARGE_BATCH


@dataclass(frozen=True)
class Layer:
    number: int
    backend: str
    params: SwigluParams
    advice: str
    experts: Local | probe.Finding
    """A finding, where the backend is known to be wrong or cannot be probed."""
    presumed: probe.Finding | None = None
    """What stands where the probe is inconclusive."""


def unprobed(reason: str) -> probe.Finding:
    return probe.Finding("inconclusive", f"not probed, because {reason}")


def local(
    module: torch.nn.Module,
    run: Callable[[torch.Tensor, Routing], torch.Tensor],
    shape: Shape,
    device: torch.device,
    static_scales: bool = False,
) -> Local | probe.Finding:
    if any(weight.device.type != device.type for weight in module.parameters() if weight.dim() == 3):
        return unprobed("the weights are offloaded")
    # The last experts that this rank holds, because a fused shared expert comes last.
    chosen = [*sorted(set(range(shape.experts)) - set(shape.held)), *shape.held][-shape.top_k :]
    choice = torch.tensor([chosen], dtype=torch.int32, device=device)
    logits = torch.full((1, shape.experts), -CHOSEN_LOGIT, dtype=torch.float32, device=device)
    logits.scatter_(1, choice.long(), CHOSEN_LOGIT)

    def routed(tokens: torch.Tensor) -> torch.Tensor:
        ids = choice.repeat(len(tokens), 1)
        weights = torch.ones_like(ids, dtype=torch.float32)
        return run(tokens, Routing(weights, ids, logits.repeat(len(tokens), 1)))

    static_scales = static_scales or _holds_input_scales(module)
    large_batch = min(probe.LARGE_BATCH, shape.max_tokens)
    return Local(routed, shape.hidden, shape.dtype, device, static_scales, large_batch)


def _holds_input_scales(module: torch.nn.Module) -> bool:
    held = {**vars(module), **dict(module.named_buffers()), **dict(module.named_parameters())}
    return any("input" in name and "scale" in name and torch.is_tensor(value) for name, value in held.items())


def examine(layers: Iterable[Layer], report: Report, override: bool, logger: logging.Logger) -> None:
    """Put each layer's verdict in the table. A wrong one stops the start, unless `override`."""
    first: dict[str, float] = {}
    later, told = 0.0, set()
    for layer in layers:
        start = time.monotonic()
        if isinstance(layer.experts, probe.Finding):
            finding = layer.experts
        elif layer.backend in first and later > SECONDS and not layer.presumed:
            finding = unprobed(f"other layers took the {SECONDS:g} s")
        else:
            finding = _probe(layer, layer.experts, logger)
            if layer.backend in first:
                later += time.monotonic() - start
            first.setdefault(layer.backend, time.monotonic() - start)
        if layer.presumed and finding.verdict == "inconclusive":
            finding = layer.presumed
        if finding.verdict == "wrong" and not override:
            raise PluginError(f"{_complaint(layer, finding)} To serve it anyway, set {OVERRIDE_VARIABLE}=1.")
        if finding.verdict == "wrong" and (layer.backend, finding) not in told:
            told.add((layer.backend, finding))
            loud = "minimax_plugin: THIS SERVER GIVES WRONG ANSWERS, and starts only because %s is set. %s"
            logger.error(loud, OVERRIDE_VARIABLE, _complaint(layer, finding))
        report.probed(layer.number, finding.verdict, f"{layer.backend}: {finding.detail}")
    if first:
        took = "minimax_plugin: the probe took %.3f s to compile and run one layer, and %.3f s for the rest"
        logger.info(took, sum(first.values()), later)


def _probe(layer: Layer, experts: Local, logger: logging.Logger) -> probe.Finding:
    """The worse finding of a small batch and a large one, since an engine may have a kernel for each."""
    small = _probe_batch(layer, experts, probe.TOKENS, logger)
    if small.verdict == "wrong" or experts.large_batch <= probe.TOKENS:
        return small
    large = _probe_batch(layer, experts, experts.large_batch, logger)
    if large.verdict in ("confirmed", small.verdict):
        return small
    return probe.Finding(large.verdict, f"in a batch of {experts.large_batch:,} tokens, {large.detail}")


def _probe_batch(layer: Layer, experts: Local, batch: int, logger: logging.Logger) -> probe.Finding:
    try:
        response = probe.measure(experts.run, experts.hidden, experts.dtype, experts.device, batch)
    except Exception as error:  # That a backend will not run outside a forward pass does not make it wrong.
        failed = "minimax_plugin: layer %d's experts could not be probed with %d tokens"
        logger.warning(failed, layer.number, batch, exc_info=True)
        return unprobed(f"the backend raised {type(error).__name__}")
    logger.debug(
        "minimax_plugin: layer %d on %s, %d tokens: %s", layer.number, layer.backend, batch, response
    )
    return probe.judge(response, layer.params, experts.static_scales)


def _complaint(layer: Layer, finding: probe.Finding) -> str:
    return (
        f"The experts of layer {layer.number}, on {layer.backend}, do not compute SwiGLU-OAI with "
        f"{layer.params}: {finding.detail}. {layer.advice}"
    )
