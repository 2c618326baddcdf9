"""How the guard reads and runs one of SGLang's MoE layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...swiglu import SwigluParams
from ..core.patching import Target
from ..swiglu_guard import advice, guard, probe, sglang_paths
from ..swiglu_guard.loaded_weights import ExpertLayout
from ..swiglu_guard.probe import Finding
from . import deep_gemm, methods, moe, targets, workarounds
from .compat import SGLANG

_STANDARD = "sglang.srt.layers.moe.token_dispatcher.standard"
LOCAL_DISPATCHER = Target(f"{_STANDARD}:StandardDispatcher", "moe_runner_config")
GATHERS = Target(f"{_STANDARD}:should_use_flashinfer_cutlass_moe_fp4_allgather")
SCHEDULE = Target("sglang.srt.runtime_context:get_schedule")
TARGETS = (LOCAL_DISPATCHER, GATHERS, SCHEDULE)

PURE_DISPATCHERS = ("deepep", "flashinfer_nvlink", "mooncake", "nixl", "pplx")
"""Name prefixes of the all-to-all backends that only move tokens, so the experts can run without them."""
MOVE_WEIGHTS = ("KTEPWrapperMethod", "PagedExpertsMoEMethod")
SWAPPED_FOR_TRTLLM = (sglang_paths.FP8, sglang_paths.UNQUANTIZED, "CompressedTensorsMxInt4MoE")


def up_first(experts: Any) -> bool:
    """Whether SGLang's loader puts up before gate. It has two ways to ask for that, which cancel out."""
    loader = getattr(experts, "weight_load_method", None) or experts.quant_method
    names = {kind.__name__ for kind in type(methods.method_of(experts)).__mro__}
    for_trtllm = getattr(experts, "use_flashinfer_trtllm_moe", False) and names & set(SWAPPED_FOR_TRTLLM)
    return bool(getattr(loader, "load_up_proj_weight_first", False)) != bool(for_trtllm)


def layout(experts: Any) -> ExpertLayout:
    return ExpertLayout(_hidden(experts), local_ids(experts), up_first(experts))


def local_ids(experts: Any) -> range:
    routed = SGLANG.read(experts, "num_local_experts") - SGLANG.read(experts, "num_fused_shared_experts")
    first = SGLANG.read(experts, "moe_ep_rank") * routed
    return range(first, first + routed)


def _hidden(experts: Any) -> int:
    return int(getattr(experts, "hidden_size_unpadded", None) or SGLANG.read(experts, "hidden_size"))


def describe(
    runner: Any, params: SwigluParams, samples: dict[Any, guard.Sample] | None
) -> Iterator[guard.Layer]:
    """`samples` is `None` if the part is not installed. Then only the paths known to be wrong are listed."""
    experts_format = advice.format_of(runner.model_config.hf_config)
    blackwell = runner.device == "cuda" and torch.cuda.get_device_capability()[0] == 10
    for layer in moe.layers_of(runner.model):
        number, block = layer.number, layer.block
        experts, under_lora = methods.experts_of(block)
        if experts is None:
            continue
        backend = f"{methods.runner_name(experts)} ({methods.method_name(experts)})"
        other = advice.advise("sglang", experts_format, backend, blackwell)
        fault = workarounds.fault(experts, params, under_lora, repaired=samples is not None)
        if fault is None:
            if samples is not None:
                described = guard.Layer(
                    number, backend, params, other, _kernel(runner, block, experts, samples)
                )
                yield from guard.each_backend(described, layer.taken_over())
            continue
        known = Finding("wrong", fault.what)
        found: guard.Kernel | Finding = known
        if SGLANG.notice:  # An untested release may have fixed the path, which the probe can show.
            doubt = f"the probe cannot show that {SGLANG.version} has fixed that"
            found = known = Finding("wrong", f"in SGLang {SGLANG.tested[-1]} {fault.what}, and {doubt}")
            if fault.probe_can_clear and samples is not None:
                found = _kernel(runner, block, experts, samples)
        yield guard.Layer(number, backend, params, fault.advise(other), found, presumed=known)


def _kernel(
    runner: Any, block: Any, experts: Any, samples: dict[Any, guard.Sample]
) -> guard.Kernel | Finding:
    all_to_all = methods.all_to_all()
    if all_to_all != "none" and not all_to_all.startswith(PURE_DISPATCHERS):
        return guard.unprobed("the kernel exchanges tokens with other ranks")
    if type(experts.quant_method).__name__ in MOVE_WEIGHTS or getattr(experts, "_dwdp_bound", False):
        return guard.unprobed("the weights are offloaded")
    if loads_weights_later(runner):
        return guard.unprobed("the weights load while the server starts")
    dispatches = all_to_all != "none" or GATHERS.get()()
    routes_itself = SGLANG.read(block, "topk.topk_config.output_format") == targets.BYPASSED_FORMAT.get()

    def run(tokens: torch.Tensor, choice: guard.ProbeRouting) -> torch.Tensor:
        logits = choice.logits[:, : experts.num_experts - experts.num_fused_shared_experts].contiguous()
        with on_one_rank(experts, large=len(tokens) > probe.SMALL_BATCH):
            standard = targets.STANDARD_ROUTING.get()
            chosen = (
                block.topk(tokens, logits) if routes_itself else standard(choice.weights, choice.ids, logits)
            )
            dispatcher = (
                LOCAL_DISPATCHER.get()(experts.moe_runner_config) if dispatches else experts.dispatcher
            )
            dispatched = dispatcher.dispatch(hidden_states=tokens, topk_output=chosen)
            output: torch.Tensor = experts.run_moe_core(dispatch_output=dispatched).hidden_states
        return output

    shape = guard.Shape(
        _hidden(experts),
        SGLANG.read(experts, "moe_runner_config.params_dtype"),
        SGLANG.read(experts, "num_experts"),
        SGLANG.read(experts, "top_k"),
        local_ids(experts),
        max_tokens(),
    )
    exact_route = not (routes_itself or dispatches or has_dummy_weights(runner))
    sample = samples.get(experts, guard.Sample())
    return guard.kernel(experts, run, shape, torch.device(runner.device), sample, exact_route=exact_route)


def has_dummy_weights(runner: Any) -> bool:
    """Their scales may be anything."""
    load_format = getattr(getattr(runner, "load_config", None), "load_format", None)
    return bool(getattr(load_format, "value", load_format) == "dummy")


def loads_weights_later(runner: Any) -> bool:
    return getattr(runner, "startup_weight_load", None) is not None


@contextlib.contextmanager
def on_one_rank(experts: Any, large: bool) -> Iterator[None]:
    """Within this, nothing waits for another rank. Allocating symmetric memory would."""
    on_deep_gemm = methods.runner_name(experts) == sglang_paths.DEEP_GEMM
    with (
        GATHERS.wrapped(lambda _: False),
        targets.SYMMETRIC.wrapped(lambda _: False),
        deep_gemm.probing(large) if on_deep_gemm else contextlib.nullcontext(),
    ):
        yield


def max_tokens() -> int:
    """The largest batch that this server sizes its buffers for. A chunk size below 1 means no chunks."""
    limits = (SGLANG.read(SCHEDULE.get()(), name) for name in ("max_prefill_tokens", "chunked_prefill_size"))
    return int(min(limit for limit in limits if limit and limit > 0))
