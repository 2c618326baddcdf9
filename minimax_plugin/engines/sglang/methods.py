"""Which of SGLang's paths a MoE layer takes: its quant method, its runner and its all-to-all backend.

A path that is known to be wrong must stop the start even in a release where our hooks no longer match. So
nothing here needs a name to exist: what cannot be read is taken to be SGLang's default.
"""

from typing import Any

from ..core.patching import Target
from ..swiglu_guard import sglang_paths

_UTILS = "sglang.srt.layers.moe.utils"
ASKED_RUNNER = Target(f"{_UTILS}:get_moe_runner_backend")
ALL_TO_ALL = Target(f"{_UTILS}:get_moe_a2a_backend")
PLATFORM = Target("sglang.srt.runtime_context:get_platform")
FLAGS = Target("sglang.srt.runtime_context:get_flags")
TARGETS = (ASKED_RUNNER, ALL_TO_ALL, PLATFORM)
"""The part itself does require these."""


def _call(target: Target) -> Any:
    return None if target.problem() else target.get()()


def experts_of(block: Any) -> tuple[Any, bool]:
    """A module's routed experts, if it has any, and whether LoRA has wrapped them."""
    outer = getattr(block, "experts", None)
    experts = getattr(outer, "base_layer", outer)
    return (experts, experts is not outer) if hasattr(experts, "quant_method") else (None, False)


def method_of(experts: Any) -> Any:
    """What runs a layer's experts: its scheme, or else its quant method, inside any wrapper that offloads."""
    method = experts.quant_method
    method = getattr(method, "gpu_method", None) or getattr(method, "base_method", None) or method
    return getattr(experts, "scheme", None) or method


def method_name(experts: Any) -> str:
    return type(method_of(experts)).__name__


def runner_of(experts: Any) -> Any:
    return getattr(method_of(experts), "runner", None)


def runner_name(experts: Any) -> str:
    """Before 0.5.23 a layer does not say. Then its runner does, or else the command line."""
    asked = _call(ASKED_RUNNER)
    skips_runner = method_name(experts) == "ModelOptFp8MoEMethod" and _value(asked) == "flashinfer_trtllm"
    unstated = asked if skips_runner else getattr(runner_of(experts), "runner_backend", asked)
    return _value(getattr(experts, "runner_backend", unstated)) or "its own kernel"


def all_to_all() -> str:
    return _value(_call(ALL_TO_ALL)) or "none"


def _value(backend: Any) -> str:
    return str(getattr(backend, "value", ""))


def path_of(experts: Any, version: str, under_lora: bool, repaired: bool) -> sglang_paths.Path:
    method, name = method_of(experts), method_name(experts)
    return sglang_paths.Path(
        version,
        runner_name(experts),
        name,
        all_to_all(),
        on_hopper=bool(getattr(_call(PLATFORM), "is_sm90", False)),
        per_tensor_fp8=name == sglang_paths.FP8 and not getattr(method, "block_quant", True),
        fused=getattr(runner_of(experts), "fused_func", True) is not None,
        under_lora=under_lora,
        compiled=bool(getattr(getattr(_call(FLAGS), "capture", None), "enable_torch_compile", False)),
        repaired=repaired,
    )
