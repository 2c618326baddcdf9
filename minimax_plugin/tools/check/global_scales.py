"""NVFP4 weights whose gate and up have different global scales, though most kernels take only one."""

import math
import re
from collections.abc import Iterator

from ...engines.swiglu_guard.rules import Problem

GATE = re.compile(r"(.*)\.(w1|gate_proj)\.(\w+)")
UP = {"w1": "w3", "gate_proj": "up_proj"}
RECIPROCAL = "weight_global_scale"
"""compressed-tensors stores 1 / scale."""
ROUTED, OTHER = "routed experts", "other MLPs"
CURES = {
    ROUTED: "Do not serve it without the plugin, which folds the ratio into the block scales as the weights "
    "load, and stops the start if that would add over 5% error.",
    OTHER: "Quantise gate and up again, with one global scale.",
}


def mismatches(scales: dict[str, float]) -> Iterator[Problem]:
    every = dict(_ratios(scales))
    for kind, cure in CURES.items():
        ratios = {mlp: ratio for mlp, ratio in every.items() if (".experts." in mlp) == (kind == ROUTED)}
        if unequal := sorted(mlp for mlp in ratios if not math.isclose(ratios[mlp], 1, rel_tol=1e-5)):
            worst = max(unequal, key=lambda mlp: abs(math.log(ratios[mlp])) if ratios[mlp] > 0 else math.inf)
            what = (
                f"in {len(unequal):,} of {len(ratios):,} {kind}, gate and up have different NVFP4 global "
                f"scales. At worst, in {worst}, up's is {ratios[worst]:.6g} times the gate's. Most stock "
                "kernels take the gate's scale for both, and answer wrongly"
            )
            yield Problem(what, cure)


def _ratios(scales: dict[str, float]) -> Iterator[tuple[str, float]]:
    """Each MLP, with the ratio of up's scale to the gate's."""
    for name, gate in scales.items():
        if (parts := GATE.fullmatch(name)) is None:
            continue
        module, half, tensor = parts.groups()
        if (up := scales.get(f"{module}.{UP[half]}.{tensor}")) is not None:
            above, below = (gate, up) if tensor == RECIPROCAL else (up, gate)
            yield module, 1.0 if above == below else above / below if below else math.inf
