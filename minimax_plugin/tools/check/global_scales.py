"""NVFP4 weights whose gate and up have different global scales, though the engines keep only one."""

import math
import re
from collections.abc import Iterator

from ...engines.swiglu_guard.rules import Problem

GATE = re.compile(r"(.*)\.(w1|gate_proj)\.(\w+)")
UP = {"w1": "w3", "gate_proj": "up_proj"}
RECIPROCAL = "weight_global_scale"
"""compressed-tensors stores 1 / scale."""
REPAIR = (
    "Do not serve it without the plugin, which folds the ratio into the block scales as the weights load, "
    "and stops the start if that would add over 5% error."
)


def mismatches(scales: dict[str, float]) -> Iterator[Problem]:
    ratios = dict(_ratios(scales))
    routed = {module: ratio for module, ratio in ratios.items() if ".experts." in module}
    if found := _describe(routed, "routed experts"):
        what = f"{found}. The stock engines keep the gate's scale for both, and answer wrongly"
        yield Problem(what, REPAIR)
    if found := _describe({module: ratios[module] for module in ratios.keys() - routed}, "other MLPs"):
        what = f"{found}. The engines keep one scale for both, and answer wrongly"
        yield Problem(what, "Quantise gate and up again, with one global scale.")


def _ratios(scales: dict[str, float]) -> Iterator[tuple[str, float]]:
    """Each MLP, with the ratio of up's scale to the gate's."""
    for name, gate in scales.items():
        if (parts := GATE.fullmatch(name)) is None:
            continue
        module, half, tensor = parts.groups()
        if (up := scales.get(f"{module}.{UP[half]}.{tensor}")) is not None:
            above, below = (gate, up) if tensor == RECIPROCAL else (up, gate)
            yield module, 1.0 if above == below else above / below if below else math.inf


def _describe(ratios: dict[str, float], kind: str) -> str | None:
    unequal = sorted(module for module, ratio in ratios.items() if not math.isclose(ratio, 1, rel_tol=1e-5))
    if not unequal:
        return None
    worst = max(unequal, key=lambda module: abs(math.log(ratios[module])) if ratios[module] > 0 else math.inf)
    return (
        f"in {len(unequal):,} of {len(ratios):,} {kind}, gate and up have different NVFP4 global scales. "
        f"At worst, in {worst}, up's is {ratios[worst]:.6g} times the gate's"
    )
