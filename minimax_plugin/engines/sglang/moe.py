"""What the parts read from one of SGLang's MoE layers, and how the probe runs it."""

from typing import Any

from ..core.patching import Target
from . import targets
from .compat import SGLANG

SCHEDULE = Target("sglang.srt.runtime_context:get_schedule")
ASKED_RUNNER = Target("sglang.srt.layers.moe.utils:get_moe_runner_backend")
_MOVE_WEIGHTS = ("KTEPWrapperMethod", "PagedExpertsMoEMethod")


def expert_values(experts: Any) -> tuple[float, float]:
    """The alpha and clamp that a layer's routed experts were given."""
    config = SGLANG.read(experts, "moe_runner_config")
    return SGLANG.read(config, "gemm1_alpha"), SGLANG.read(config, "gemm1_clamp_limit")


def mlp_values(mlp: Any) -> tuple[float, float]:
    return SGLANG.read(mlp, "swiglu_alpha"), SGLANG.read(mlp, "swiglu_limit")


def experts_of(block: Any) -> tuple[Any, bool]:
    """A module's routed experts, if it has any, and whether LoRA has wrapped them."""
    held = getattr(block, "experts", None)
    experts = getattr(held, "base_layer", held)
    return (experts, experts is not held) if isinstance(experts, targets.EXPERTS.get()) else (None, False)


def method_of(experts: Any) -> Any:
    """What runs a layer's experts: its scheme, or else its quant method, inside any wrapper that offloads."""
    method = SGLANG.read(experts, "quant_method")
    method = getattr(method, "gpu_method", None) or getattr(method, "base_method", None) or method
    return getattr(experts, "scheme", None) or method


def method_name(experts: Any) -> str:
    return type(method_of(experts)).__name__


def runner_name(experts: Any) -> str:
    backend = experts.runner_backend if hasattr(experts, "runner_backend") else _unstated_runner(experts)
    return str(getattr(backend, "value", "its own kernel"))


def _unstated_runner(experts: Any) -> Any:
    """Before 0.5.23 a layer does not say. A method without a runner follows the flag, as one other does."""
    asked, runner = ASKED_RUNNER.get()(), getattr(method_of(experts), "runner", None)
    passes_by = method_name(experts) == "ModelOptFp8MoEMethod" and asked.value == "flashinfer_trtllm"
    return asked if runner is None or passes_by else SGLANG.read(runner, "runner_backend")


def is_per_tensor_fp8(experts: Any) -> bool:
    return method_name(experts) == "Fp8MoEMethod" and not getattr(method_of(experts), "block_quant", True)


def has_fused_path(experts: Any) -> bool:
    runner = getattr(method_of(experts), "runner", None)
    return runner is None or SGLANG.read(runner, "fused_func") is not None


def runner_core(experts: Any) -> Any:
    """What runs the GEMMs outside a fused path, if the layer has one."""
    return getattr(getattr(method_of(experts), "runner", None), "runner_core", None)


def is_interleaved(experts: Any) -> bool:
    return bool(SGLANG.read(experts, "moe_runner_config.gate_up_interleaved"))


def keep_kernel_under_compile(method: Any) -> None:
    """At one token, `torch.compile` would swap the kernel for torch code that knows only plain SiLU."""
    method._torch_compile_forward = lambda num_tokens: None


def expert_map_of(experts: Any) -> dict[str, Any]:
    """What Marlin needs to know under expert parallelism."""
    places = getattr(experts.dispatcher, "local_expert_mapping", None)
    return {} if places is None else {"expert_map": places, "global_num_experts": experts.num_experts}


def all_to_all() -> str:
    return str(targets.ALL_TO_ALL.get()().value)


def on_hopper() -> bool:
    return bool(SGLANG.read(targets.PLATFORM.get()(), "is_sm90"))


def involves_other_ranks() -> bool:
    """Allocating symmetric memory is a collective too."""
    return bool(all_to_all() != "none" or targets.GATHERS.get()() or targets.SYMMETRIC.get()())


def moves_weights(experts: Any) -> bool:
    return type(experts.quant_method).__name__ in _MOVE_WEIGHTS or bool(
        getattr(experts, "_dwdp_bound", False)
    )


def loads_later(runner: Any) -> bool:
    return getattr(runner, "startup_weight_load", None) is not None


def max_tokens() -> int:
    """The largest batch that this server sizes its buffers for. A chunk size below 1 means no chunks."""
    limits = (SGLANG.read(SCHEDULE.get()(), name) for name in ("max_prefill_tokens", "chunked_prefill_size"))
    return int(min(limit for limit in limits if limit and limit > 0))


def expert_shape(experts: Any) -> dict[str, Any]:
    read = SGLANG.read
    count, shared = read(experts, "num_experts"), read(experts, "num_fused_shared_experts")
    routed = read(experts, "num_local_experts") - shared
    first = read(experts, "moe_ep_rank") * routed
    return {
        "hidden": getattr(experts, "hidden_size_unpadded", None) or read(experts, "hidden_size"),
        "dtype": read(experts, "moe_runner_config.params_dtype"),
        "experts": count,
        "top_k": read(experts, "top_k"),
        "held": [*range(first, first + routed), *range(count - shared, count)],
    }


def run_experts(block: Any, tokens: Any, weights: Any, ids: Any, logits: Any) -> Any:
    """The routed experts alone, with no sum over the ranks."""
    experts = block.experts
    logits = logits[:, : experts.num_experts - experts.num_fused_shared_experts].contiguous()
    if block.topk.topk_config.output_format == targets.BYPASSED_FORMAT.get():  # The kernel routes for itself.
        routing = block.topk(tokens, logits)
    else:
        routing = targets.STANDARD_ROUTING.get()(weights, ids, logits)
    dispatched = experts.dispatcher.dispatch(hidden_states=tokens, topk_output=routing)
    return experts.run_moe_core(dispatch_output=dispatched).hidden_states
