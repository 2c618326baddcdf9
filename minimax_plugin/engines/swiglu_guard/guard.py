"""Keep a worker from serving M3 on experts that compute another activation.

While a layer loads, `watch` works out what one of its experts should give. Once the model is ready, `examine`
runs each layer's kernel on the same tokens. It puts the verdict in the table, and stops the start on `wrong`.
"""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...formats import UnknownFormat
from ...swiglu import SwigluParams
from ..core.expert_sizes import Sizes
from ..core.options import DISABLE_VARIABLE, OVERRIDE_VARIABLE
from ..core.patching import Missing, PluginError
from ..core.report import Report
from . import loaded_weights, probe, weight_free
from .probe import Finding

CHOSEN_LOGIT = 20.0
OUR_BACKEND = "minimax_plugin's kernels"


@dataclass
class Sample:
    """What one expert of a layer should compute. `watch` fills it in when the layer's weights load."""

    reference: probe.Reference | None = None
    why_not: str = "the engine did not load the weights in its usual way"
    expert_id: int | None = None
    fingerprint: list[bytes] | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Shape:
    hidden: int
    """Of the kernel's input, which may be padded."""
    dtype: torch.dtype
    experts: int
    top_k: int
    local_ids: Sequence[int]
    """The global ids of the routed experts on this rank."""
    max_tokens: int = probe.LARGE_BATCH
    """The largest batch that the engine has made room for."""


@dataclass(frozen=True)
class ProbeRouting:
    """The choice of experts for the probe's tokens, in each form that a backend may want."""

    weights: torch.Tensor
    ids: torch.Tensor
    logits: torch.Tensor


@dataclass(frozen=True)
class Kernel:
    """A way to run one expert of a layer that involves no other rank."""

    run: probe.Run
    hidden: int
    dtype: torch.dtype
    device: torch.device
    sample: Sample
    static_scales: bool = False
    exact_route: bool = True
    """See `probe.judge`."""
    large_batch: int = probe.LARGE_BATCH
    small_batch: int = probe.SMALL_BATCH


@dataclass(frozen=True)
class Layer:
    number: int
    backend: str
    params: SwigluParams
    advice: str
    experts: Kernel | Finding
    """A finding, where the backend is known to be wrong or cannot be probed."""
    presumed: Finding | None = None
    """What stands where the probe is inconclusive."""


def watch(
    layer: Any,
    layout: Callable[[], loaded_weights.ExpertLayout],
    params: Callable[[], SwigluParams],
    dtype: torch.dtype,
    logger: logging.Logger,
) -> Sample:
    """`params` is asked after the weights are repacked, since a backend may settle the values only then."""
    sample = Sample()

    def attempt(step: Callable[[], Any]) -> Any:
        start = time.monotonic()
        try:
            return step()
        except (UnknownFormat, Missing) as error:
            sample.why_not = f"the weights cannot be read: {getattr(error, 'reason', error)}"
        except Exception as error:  # A layout that is new to us does not make a server wrong.
            logger.warning("minimax_plugin: the probe could not read an expert's weights", exc_info=True)
            sample.why_not = f"reading the weights raised {type(error).__name__}"
        finally:
            sample.seconds += time.monotonic() - start

    def read_and_process(process: Callable[[Any], None], layer: Any) -> None:
        if sample.seconds:  # The weights are being reloaded.
            return process(layer)
        found = attempt(lambda: loaded_weights.read_expert(layer, layout()))
        process(layer)
        if found:
            sample.expert_id, expert = found
            sample.fingerprint = attempt(lambda: loaded_weights.fingerprint(layer))
            sample.reference = attempt(lambda: probe.reference(expert, params(), dtype))

    loaded_weights.around_processing(layer, read_and_process)
    return sample


def unprobed(reason: str) -> Finding:
    return Finding("inconclusive", f"not probed, because {reason}")


def kernel(
    layer: torch.nn.Module,
    run: Callable[[torch.Tensor, ProbeRouting], torch.Tensor],
    shape: Shape,
    device: torch.device,
    sample: Sample,
    static_scales: bool = False,
    exact_route: bool = True,
) -> Kernel | Finding:
    """`run` computes the routed experts. Here it is given a choice that puts all weight on the sample's."""
    if any(weight.device.type != device.type for weight in layer.parameters() if weight.dim() == 3):
        return unprobed("the weights are offloaded")
    if sample.reference and sample.fingerprint != loaded_weights.fingerprint(layer):
        sample = Sample(why_not="the loader replaced the weights after it had repacked them")
    expert = shape.local_ids[0] if sample.expert_id is None else sample.expert_id
    # The other slots only fill the row, with experts of this rank as far as it has them.
    chosen = [*dict.fromkeys([expert, *shape.local_ids, *range(shape.experts)])][: shape.top_k]
    ids = torch.tensor([chosen], dtype=torch.int32, device=device)
    logits = torch.full((1, shape.experts), -CHOSEN_LOGIT, dtype=torch.float32, device=device)
    logits[0, expert] = CHOSEN_LOGIT
    row = ((ids == expert).float(), ids, logits)

    def routed(tokens: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(tokens, (0, shape.hidden - tokens.shape[1]))
        return run(padded, ProbeRouting(*(each.repeat(len(tokens), 1) for each in row)))

    static_scales = static_scales or _holds_input_scales(layer)
    large_batch = min(probe.LARGE_BATCH, shape.max_tokens)
    return Kernel(routed, shape.hidden, shape.dtype, device, sample, static_scales, exact_route, large_batch)


def each_backend(layer: Layer, ours: Sizes | None) -> list[Layer]:
    """The layer on the engine's kernel, and on ours if the `experts` part takes these sizes over.

    Both are reached through the layer itself, so each gets batches that it serves.
    """
    if ours is None or isinstance(layer.experts, Finding):
        return [layer]
    kernel, large = layer.experts, ours.large or 0
    stock = replace(kernel, large_batch=min(kernel.large_batch, large - 1)) if large else kernel
    sample = replace(kernel.sample, seconds=0)  # It was read once, for both.
    plugin = replace(kernel, small_batch=ours.small or large, large_batch=large, sample=sample)
    advice = f"Add experts to {DISABLE_VARIABLE}."
    return [replace(layer, experts=stock), Layer(layer.number, OUR_BACKEND, layer.params, advice, plugin)]


def _holds_input_scales(layer: torch.nn.Module) -> bool:
    named = {**vars(layer), **dict(layer.named_buffers()), **dict(layer.named_parameters())}
    return any("input" in name and "scale" in name and torch.is_tensor(each) for name, each in named.items())


def examine(layers: Iterable[Layer], report: Report, override: bool, logger: logging.Logger) -> None:
    """Put each layer's verdict in the table. A wrong one stops the start, unless `override`."""
    first: dict[str, float] = {}
    reading, later, told = 0.0, 0.0, set()
    for layer in layers:
        if isinstance(layer.experts, Finding):
            finding = layer.experts
        else:
            start = time.monotonic()
            finding = _probe(layer, layer.experts, logger)
            reading += layer.experts.sample.seconds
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
        took = (
            "minimax_plugin: the probe took %.3f s for its references, %.3f s for the first layer, "
            "which may compile the engine's kernels, and %.3f s for the other layers"
        )
        logger.info(took, reading, sum(first.values()), later)


def _probe(layer: Layer, experts: Kernel, logger: logging.Logger) -> Finding:
    """The worse finding of a small batch and a large one, since an engine may have a kernel for each."""
    small = _probe_batch(layer, experts, experts.small_batch, logger)
    if small.verdict == "wrong" or experts.large_batch <= experts.small_batch:
        return small
    large = _probe_batch(layer, experts, experts.large_batch, logger)
    if large.verdict in ("confirmed", small.verdict):
        return small
    return Finding(large.verdict, f"in a batch of {experts.large_batch:,} tokens, {large.detail}")


def _probe_batch(layer: Layer, experts: Kernel, batch: int, logger: logging.Logger) -> Finding:
    reference, finding = experts.sample.reference, Finding("inconclusive", experts.sample.why_not)
    try:
        if reference:
            measured = probe.measure(experts.run, reference, experts.device, batch)
            finding = probe.judge(reference, measured, experts.exact_route)
        if finding.verdict != "inconclusive":
            return finding
        response = weight_free.measure(experts.run, experts.hidden, experts.dtype, experts.device, batch)
    except Exception as error:  # That a backend will not run outside a forward pass does not make it wrong.
        failed = "minimax_plugin: layer %d's experts could not be probed with %d tokens"
        logger.warning(failed, layer.number, batch, exc_info=True)
        return unprobed(f"the backend raised {type(error).__name__}")
    rough = weight_free.judge(response, layer.params, experts.static_scales)
    return rough if rough.verdict == "wrong" else Finding("inconclusive", f"{finding.detail}; {rough.detail}")


def _complaint(layer: Layer, finding: Finding) -> str:
    return (
        f"The experts of layer {layer.number}, on {layer.backend}, do not compute SwiGLU-OAI with "
        f"{layer.params}: {finding.detail}. {layer.advice}"
    )
