"""SwiGLU-OAI's three parameters, settled one by one: the quant config first, then the model config."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

from .checkpoint.values import as_number, lookup

MODEL_KEYS = {"alpha": "swiglu_alpha", "beta": "swiglu_beta", "clamp": "swiglu_limit"}
QUANT_KEYS = {"alpha": "gemm1_alpha", "beta": "gemm1_beta", "clamp": "gemm1_clamp_limit"}
DEFAULT_BETA = 1.0


class SwigluConflictWarning(UserWarning):
    """Two configs give different values for one parameter."""


@dataclass(frozen=True)
class SwigluParams:
    """The parameters of `swiglu_oai`. `source` maps each to `"quant"`, `"model"` or `"default"`."""

    alpha: float
    beta: float
    clamp: float
    source: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in MODEL_KEYS:
            object.__setattr__(self, name, _checked(name, name, getattr(self, name)))

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {getattr(self, name):g}" + (f" ({self.source[name]})" if name in self.source else "")
            for name in MODEL_KEYS
        )


def resolve_swiglu(quant: object, model: object) -> SwigluParams:
    """Settle alpha, beta and the clamp from two mappings or objects, either of which may be `None`.

    The quant config may say `gemm1_alpha`, `gemm1_beta` and `gemm1_clamp_limit`, or use the model's
    spellings: `swiglu_alpha`, `swiglu_beta` and `swiglu_limit`. `None` is unset, and so is a clamp of 0.
    Beta defaults to 1. Warns where the two differ, and raises `ValueError` without an alpha or a clamp.
    """
    values, source = {}, {}
    for name, key in MODEL_KEYS.items():
        from_quant = _read(quant, name, QUANT_KEYS[name], key)
        from_model = _read(model, name, key)
        if from_model is None:
            from_model = _read(lookup(model, "text_config"), name, key)
        if from_quant is not None:
            values[name], source[name] = from_quant, "quant"
            # A backend may hold the model's own value, rounded to fp32.
            if from_model is not None and not math.isclose(from_quant, from_model, rel_tol=2**-23):
                warnings.warn(
                    f"SwiGLU {name} is {from_quant} in the quant config and {from_model} in the model "
                    f"config ({key}); using {from_quant}",
                    SwigluConflictWarning,
                    stacklevel=2,
                )
        elif from_model is not None:
            values[name], source[name] = from_model, "model"
        elif name == "beta":
            values[name], source[name] = DEFAULT_BETA, "default"
        else:
            raise ValueError(
                f"SwiGLU-OAI has no {name}: set {QUANT_KEYS[name]} in the quant config, "
                f"or {key} in the model config"
            )
    return SwigluParams(values["alpha"], values["beta"], values["clamp"], source)


def _read(config: object, name: str, *keys: str) -> float | None:
    for key in keys:
        value = lookup(config, key)
        if value is not None and not (name == "clamp" and as_number(key, value) == 0):
            return _checked(name, key, value)
    return None


def _checked(name: str, key: str, value: object) -> float:
    number = as_number(key, value)
    if name == "clamp":
        if not number > 0:
            raise ValueError(f"{key} must be above 0, got {number:g}")
    elif not math.isfinite(number):
        raise ValueError(f"{key} must be finite, got {number:g}")
    return number
