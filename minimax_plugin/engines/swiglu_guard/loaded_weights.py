"""An engine's MoE layer at the moment when its weights are loaded, and its backend has not yet repacked them.

Both engines then hold the checkpoint's tensors, stacked over the experts, under the checkpoint's names with
`w13_` (gate and up) or `w2_` (down) in front.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ... import formats
from ...formats import Tensors, UnknownFormat, nvfp4
from ...formats.packing import E4M3_MAX
from .probe import Expert

TRANSPOSED_IN_CHECKPOINT = ("qweight", "qzeros", "scales")
"""AWQ's and GPTQ's tensors, which `formats` reads as they are stored."""
IGNORED = (
    "input_scale",
    "input_global_scale",
    "weight_shape",
    "blockscale_swizzled",
    "g_idx",
    "sort_indices",
)
SMALLEST_RANGE = 1.0
"""A static scale that saturates below this was never calibrated, and no kernel in use reads it."""


@dataclass(frozen=True)
class ExpertLayout:
    hidden: int
    """The model's hidden size. The weights may be padded beyond it."""
    expert_ids: Sequence[int]
    """The global id of each routed expert on this rank, in the order in which they are stacked."""
    up_first: bool = False
    """Whether the loader has put up before gate, for a kernel that wants that."""


def around_processing(layer: Any, hook: Callable[..., None]) -> None:
    """Have the engine call `hook(process, layer)` in place of `process(layer)`, which repacks the weights."""
    method = layer.quant_method
    method.process_weights_after_loading = partial(hook, method.process_weights_after_loading)


def read_expert(layer: Any, layout: ExpertLayout) -> tuple[int, Expert]:
    """The global id of one expert and its dequantised weights. Raises `UnknownFormat` for unreadable ones."""
    methods = [getattr(layer, name, None) for name in ("scheme", "quant_method")]
    if any(map(_reorders_columns, [*methods, *(getattr(each, "quant_config", None) for each in methods)])):
        raise UnknownFormat("the checkpoint reorders its activations")
    parameters = dict(layer.named_parameters(recurse=False))
    inputs, activations = (_static_ranges(parameters, prefix, layout) for prefix in ("w13_", "w2_"))
    index = activations.index(max(activations))  # The one that leaves most room to reach the clamp.
    gate, up = map(formats.dequantize, _matrices(parameters, "w13_", index, layout.up_first))
    (down,) = map(formats.dequantize, _matrices(parameters, "w2_", index))
    if gate.shape != down.T.shape or len(down) < layout.hidden:
        raise UnknownFormat(f"gate reads as {tuple(gate.shape)}, and down as {tuple(down.shape)}")
    hidden = slice(layout.hidden)
    expert = Expert(gate[:, hidden], up[:, hidden], down[hidden], inputs[index], activations[index])
    return layout.expert_ids[index], expert


def _reorders_columns(owner: object) -> bool:
    """GPTQ's `desc_act`, and compressed-tensors' `actorder` by groups. Both scatter a group over its row."""
    order = getattr(owner, "actorder", None)
    return getattr(owner, "desc_act", None) is True or getattr(order, "value", order) in ("group", "dynamic")


def _matrices(parameters: Tensors, prefix: str, index: int, up_first: bool = False) -> list[Tensors]:
    """The checkpoint's tensors for one expert: those of gate and of up for `w13_`, and of down for `w2_`."""
    matrices: list[Tensors] = [{}, {}] if prefix == "w13_" else [{}]
    for full_name, parameter in parameters.items():
        name = full_name.removeprefix(prefix)
        if name == full_name or name.endswith(IGNORED) or (name.endswith("bias") and not parameter.any()):
            continue
        if name == "qzeros" and parameter.is_floating_point():
            continue  # A kernel for symmetric GPTQ has a placeholder of the wrong dtype, and never reads it.
        tensor = parameter.data[index]
        if tensor.dim() < 2:  # One scale for each matrix, always the gate's first, or one for both.
            pieces = list(tensor.flatten().expand(len(matrices)))
        else:
            transposed = getattr(parameter, "is_transposed", False)
            pieces = list(tensor.chunk(len(matrices), dim=int(transposed)))[:: -1 if up_first else 1]
            if transposed and name not in TRANSPOSED_IN_CHECKPOINT:
                pieces = [piece.T for piece in pieces]
        for matrix, piece in zip(matrices, pieces, strict=True):
            matrix[name] = piece
    # A method that quantises while it repacks has made room for scales, and has not filled them yet.
    unquantized = "weight" in matrices[0] and matrices[0]["weight"].dtype in (torch.bfloat16, torch.float16)
    return [
        {name: each for name, each in matrix.items() if not (unquantized and "scale" in name)}
        for matrix in matrices
    ]


def _static_ranges(parameters: Tensors, prefix: str, layout: ExpertLayout) -> list[float]:
    """For each expert, the magnitude at which a GEMM's input saturates. Infinite without static scales."""
    count = len(layout.expert_ids)
    if (scales := parameters.get(f"{prefix}input_global_scale")) is not None:
        ranges = nvfp4.RANGE / scales.data
    elif (scales := parameters.get(f"{prefix}input_scale")) is not None:
        ranges = scales.data * (nvfp4.RANGE if f"{prefix}weight_scale_2" in parameters else E4M3_MAX)
    else:
        return [math.inf] * count
    listed = ranges.reshape(len(ranges), -1).amin(1).tolist()
    # Some methods keep these for the experts of all ranks.
    local = [listed[each] for each in layout.expert_ids] if len(listed) > max(layout.expert_ids) else listed
    return [each if each >= SMALLEST_RANGE else math.inf for each in local[:count]]


def fingerprint(layer: Any) -> list[bytes]:
    """A few bytes of each weight, to tell whether a loader has replaced them since."""
    stacks = [each.data for each in layer.parameters(recurse=False) if each.dim() > 2 and each.numel()]
    return [
        each[0, 0].flatten()[:256].contiguous().view(torch.uint8).cpu().numpy().tobytes() for each in stacks
    ]
