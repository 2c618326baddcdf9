"""The functions that SGLang's layers call, with and without our hooks on them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ....engines.sglang import attention, indexer, moe, router, sparse, targets
from ..baselines.sglang import INDEXER_SETTINGS, prefill_batch
from ..problems import TOP_BLOCKS
from .steps import EXPERTS, SCALE, TOP_K, WIDTH, MixedStep, Runner, key_caches


def runners(device: str) -> Iterator[tuple[str, Runner]]:
    yield "router", _router(device)
    yield "indexer", _indexer(device)
    yield "attention", _attention(device)
    yield "gate and router", _gate(device)


def _routing(device: str) -> dict[str, Any]:
    bias = torch.zeros(EXPERTS, device=device)
    setattr(bias, moe.ROUTING_STATE, moe.RoutingState())
    settings = {"correction_bias": bias, "topk": TOP_K + 1, "renormalize": True, "scoring_func": "sigmoid"}
    settings |= {"num_fused_shared_experts": 1, "num_token_non_padded": None}
    return settings | {"routed_scaling_factor": SCALE, "apply_routed_scaling_factor_on_output": True}


def _router(device: str) -> Runner:
    settings = _routing(device)

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        with targets.ROUTING_KERNEL.wrapped(router.routing_kernel) if plugin else contextlib.nullcontext():
            call = partial(
                targets.ROUTING_KERNEL.get(), hidden_states=step.logits, gating_output=step.logits, **settings
            )
            yield lambda _: call()

    return runner


def _gate(device: str) -> Runner:
    """SGLang rounds M3's gate to bf16, and at this size multiplies with torch."""
    settings = _routing(device)
    weight = torch.randn(EXPERTS, WIDTH, dtype=torch.bfloat16, device=device) / WIDTH**0.5

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        with targets.ROUTING_KERNEL.wrapped(router.routing_kernel) if plugin else contextlib.nullcontext():
            call = partial(targets.ROUTING_KERNEL.get(), **settings)
            block = SimpleNamespace(
                gate=SimpleNamespace(weight=weight),
                topk=SimpleNamespace(forward=lambda x, logits: call(hidden_states=x, gating_output=logits)),
                _compute_router_logits=lambda x: torch.mm(x, weight.t(), out_dtype=torch.float32),
            )
            if plugin:
                block.topk.topk_config = SimpleNamespace(**settings)
                moe.MoeLayer(0, block).defer_gate("m3")
            yield lambda _: block.topk.forward(step.hidden, block._compute_router_logits(step.hidden))

    return runner


def _indexer(device: str) -> Runner:
    """SGLang sends a whole mixed step through its prefill."""
    caches = [keys.flatten(0, 1)[:, None] for keys in key_caches(device)]

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        batch = prefill_batch(step.table, step.seq_lens, step.query_start, step.new)
        batch |= {"max_seqlen_k": step.max_seq_len, "all_seqblock_q": len(step.query)}
        with targets.PREFILL.wrapped(indexer.prefill) if plugin else contextlib.nullcontext():
            call = partial(targets.PREFILL.get(), q=step.query, **batch, **INDEXER_SETTINGS)
            yield lambda number: call(k_cache=caches[number])

    return runner


def _attention(device: str) -> Runner:
    caches = [keys.flatten(0, 1)[:, None] for keys in key_caches(device)]
    scales = {"sm_scale": None, "k_scale": None, "v_scale": None}
    ours = partial(attention.attend, sparse.prefills)

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        batch = prefill_batch(step.table, step.seq_lens, step.query_start, step.new)
        ids = torch.arange(TOP_BLOCKS, dtype=torch.int32, device=device).repeat(1, len(step.heads), 1)
        with targets.ATTEND_PREFILL.wrapped(ours) if plugin else contextlib.nullcontext():
            call = partial(targets.ATTEND_PREFILL.get(), q=step.heads, topk_idx=ids, **batch, **scales)
            yield lambda number: call(k_cache=caches[number], v_cache=caches[number])

    return runner
