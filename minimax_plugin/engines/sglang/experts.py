"""A loaded MoE layer of SGLang, as the guard sees it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...swiglu import SwigluParams
from ..core.patching import layer_of
from ..swiglu_guard import advice, guard, probe
from ..swiglu_guard.sglang_paths import DEEP_GEMM
from ..swiglu_guard.versions import READ, within
from . import deep_gemm, moe, workarounds
from .compat import SGLANG


def describe(runner: Any, params: SwigluParams) -> Iterator[guard.Layer]:
    experts_format = advice.format_of(runner.model_config.hf_config)
    blackwell = runner.device == "cuda" and torch.cuda.get_device_capability()[0] == 10
    for name, block in runner.model.named_modules():
        experts, under_lora = moe.experts_of(block)
        if experts is None:
            continue
        backend = f"{moe.runner_name(experts)} ({moe.method_name(experts)})"
        other = advice.advise("sglang", experts_format, backend, blackwell)
        fault = workarounds.fault(experts, params, under_lora)
        if fault is None:
            yield guard.Layer(layer_of(name), backend, params, other, _local(runner, block, experts))
            continue
        known = probe.Finding("wrong", fault.what)
        found: guard.Local | probe.Finding = known
        if not within(SGLANG.version, *READ["sglang"]):  # It may have mended the path.
            read = " to ".join(READ["sglang"])
            doubt = f"in SGLang {read} {fault.what}, and the probe cannot clear {SGLANG.version} of that"
            known = probe.Finding("wrong", doubt)
            found = _local(runner, block, experts) if fault.visible else known
        yield guard.Layer(layer_of(name), backend, params, fault.advise(other), found, presumed=known)


def _local(runner: Any, block: Any, experts: Any) -> guard.Local | probe.Finding:
    if moe.involves_other_ranks():
        return guard.unprobed("the kernel exchanges tokens with other ranks")
    if moe.moves_weights(experts):
        return guard.unprobed("the weights are offloaded")
    if moe.loads_later(runner):
        return guard.unprobed("the weights load while the server starts")

    def run(tokens: torch.Tensor, routing: guard.Routing) -> torch.Tensor:
        on_deep_gemm = moe.runner_name(experts) == DEEP_GEMM
        with deep_gemm.probing(len(tokens) > probe.TOKENS) if on_deep_gemm else contextlib.nullcontext():
            output: torch.Tensor = moe.run_experts(
                block, tokens, routing.weights, routing.ids, routing.logits
            )
        return output

    shape = guard.Shape(**moe.expert_shape(experts), max_tokens=moe.max_tokens())
    return guard.local(experts, run, shape, torch.device(runner.device))
