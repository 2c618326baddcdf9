"""The functions that SGLang's layers call, with and without our hooks on them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.kernels.ops.attention.minimax_sparse.common.utils import get_cu_seqblocks

from ....common.limits import BLOCK_SIZE
from ....engines.sglang import attention, indexer, moe, router, sparse, targets
from ..baselines.sglang import slots_of
from ..problems import TOP_BLOCKS
from .steps import CONTEXT, EXPERTS, SCALE, TOP_K, WIDTH, Contest, Step, key_caches


def contests(device: str) -> Iterator[tuple[str, Contest]]:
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


def _router(device: str) -> Contest:
    settings = _routing(device)

    @contextlib.contextmanager
    def contest(step: Step, plugin: bool) -> Iterator[Callable[[int], object]]:
        with targets.ROUTING_KERNEL.wrapped(router.routing_kernel) if plugin else contextlib.nullcontext():
            call = partial(
                targets.ROUTING_KERNEL.get(), hidden_states=step.logits, gating_output=step.logits, **settings
            )
            yield lambda _: call()

    return contest


def _gate(device: str) -> Contest:
    """SGLang rounds M3's gate to bf16, and at this size multiplies with torch."""
    settings = _routing(device)
    weight = torch.randn(EXPERTS, WIDTH, dtype=torch.bfloat16, device=device) / WIDTH**0.5

    @contextlib.contextmanager
    def contest(step: Step, plugin: bool) -> Iterator[Callable[[int], object]]:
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

    return contest


def _indexer(device: str) -> Contest:
    """SGLang sends a whole mixed step through its prefill."""
    caches = [keys.flatten(0, 1)[:, None] for keys in key_caches(device)]
    settings = {"v_cache": None, "sink": None, "topk": TOP_BLOCKS, "init_blocks": 0, "local_blocks": 1}
    sizes = {"block_size_q": 1, "block_size_k": BLOCK_SIZE, "page_size": BLOCK_SIZE}

    @contextlib.contextmanager
    def contest(step: Step, plugin: bool) -> Iterator[Callable[[int], object]]:
        tiles = get_cu_seqblocks(step.query_start, step.new, 1, BLOCK_SIZE)
        with targets.PREFILL.wrapped(indexer.prefill) if plugin else contextlib.nullcontext():
            call = partial(
                targets.PREFILL.get(),
                q=step.query,
                req_to_token=slots_of(step.table),
                slot_ids=torch.arange(len(step.table), device=device),
                cu_seqlens=step.query_start,
                seq_lens=step.seq_lens,
                prefix_lens=step.seq_lens - step.query_start.diff(),
                max_seqlen_q=step.new,
                max_seqlen_k=CONTEXT + step.new,
                disable_index_value=True,
                **dict(zip(("cu_seqblocks_q", "max_seqblock_q", "all_seqblock_q"), tiles[:3], strict=True)),
                **settings,
                **sizes,
            )
            yield lambda number: call(k_cache=caches[number])

    return contest


def _attention(device: str) -> Contest:
    caches = [keys.flatten(0, 1)[:, None] for keys in key_caches(device)]
    settings = {"sink": None, "sm_scale": None, "k_scale": None, "v_scale": None}
    ours = partial(attention.attend, sparse.prefills)

    @contextlib.contextmanager
    def contest(step: Step, plugin: bool) -> Iterator[Callable[[int], object]]:
        tiles = get_cu_seqblocks(step.query_start, step.new, 1, BLOCK_SIZE)
        with targets.ATTEND_PREFILL.wrapped(ours) if plugin else contextlib.nullcontext():
            call = partial(
                targets.ATTEND_PREFILL.get(),
                q=step.heads,
                topk_idx=torch.arange(TOP_BLOCKS, dtype=torch.int32, device=device).repeat(
                    1, len(step.heads), 1
                ),
                req_to_token=slots_of(step.table),
                slot_ids=torch.arange(len(step.table), device=device),
                cu_seqlens=step.query_start,
                seq_lens=step.seq_lens,
                prefix_lens=step.seq_lens - step.query_start.diff(),
                max_seqlen_q=step.new,
                block_size_q=1,
                block_size_k=BLOCK_SIZE,
                cu_seqblocks_q=tiles[0],
                max_seqblock_q=tiles[1],
                **settings,
            )
            yield lambda number: call(k_cache=caches[number], v_cache=caches[number])

    return contest
