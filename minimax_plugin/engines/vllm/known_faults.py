"""vLLM's paths that compute a wrong activation when the `swiglu` part could not be installed.

The part's hooks may not match this release, so nothing here needs a name to exist.
"""

import math
from collections.abc import Iterator
from typing import Any

from ...checkpoint.config import quant_config_of
from ...checkpoint.values import as_number
from ...swiglu import MODEL_KEYS, QUANT_KEYS, resolve_swiglu
from ..core.patching import layer_of
from ..swiglu_guard import advice, guard
from ..swiglu_guard.probe import Finding
from .probing import backend_name

READS_ONLY_QUANT_CONFIG = (
    "FlashInferCutlassExperts",
    "FlashInferCuteDSLExperts",
    "DeepGemmExperts",
    "TritonOrDeepGemmExperts",
)
"""These kernels read the values from the run-time quant config alone, where some quant methods omit them."""
SILU = {"alpha": 1.0, "beta": 0.0, "clamp": math.inf}


def wrong_layers(vllm_config: Any) -> Iterator[guard.Layer]:
    config = vllm_config.model_config.hf_config
    params = resolve_swiglu(quant_config_of(config), config)
    for name, runner in getattr(vllm_config.compilation_config, "static_forward_context", {}).items():
        layer = getattr(runner, "routed_experts", runner)
        method = getattr(layer, "quant_method", None)
        given = _given(layer, method)
        if wrong := [
            field for field in given if not math.isclose(given[field], getattr(params, field), rel_tol=1e-6)
        ]:
            what = "vLLM gives it " + " and ".join(f"{field} {given[field]:g}" for field in wrong)
            other = advice.advise("vllm", advice.format_of(config), backend_name(method))
            yield guard.Layer(layer_of(name), backend_name(method), params, other, Finding("wrong", what))


def _given(layer: Any, method: Any) -> dict[str, float]:
    """The values that the layer's kernel gets, as far as they can be read."""
    run_time = getattr(method, "moe_quant_config", None)
    given: dict[str, float] = {}
    for field, key in QUANT_KEYS.items():
        if hasattr(run_time, key):
            otherwise = (
                SILU[field]
                if backend_name(method) in READS_ONLY_QUANT_CONFIG
                else getattr(layer, MODEL_KEYS[field], None)
            )
            value = otherwise if getattr(run_time, key) is None else getattr(run_time, key)
            given |= {} if value is None else {field: as_number(key, value)}
    return given
