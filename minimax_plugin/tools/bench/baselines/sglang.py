"""SGLang's own kernels, called as its models call them."""

from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.attention.minimax_decode_topk import minimax_decode_topk
from sglang.kernels.ops.attention.minimax_sparse.common.utils import get_cu_seqblocks
from sglang.kernels.ops.attention.minimax_sparse.decode import (
    flash_with_topk_idx as decode,
    topk_sparse as attend_decode,
)
from sglang.kernels.ops.attention.minimax_sparse.prefill import (
    flash_with_topk_idx as prefill,
    topk_sparse as attend_prefill,
)
from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

from ....common.limits import BLOCK_SIZE
from ..attention import AttentionProblem
from ..gate import Choice, GateProblem
from ..problems import DIM, TOP_BLOCKS, Calls, IndexerProblem, PagedProblem, RouterProblem, TopkProblem
from ..shapes import Problem
from . import retune

INDEXER_SETTINGS = {"v_cache": None, "disable_index_value": True, "page_size": BLOCK_SIZE}
INDEXER_SETTINGS |= {"topk": TOP_BLOCKS, "init_blocks": 0, "local_blocks": 1}


def calls(p: Problem) -> dict[str, Calls]:
    if isinstance(p, GateProblem):
        gemm = {("M2", torch.float32): _m2_gate, ("M3", torch.bfloat16): _m3_gate}.get((p.model, p.dtype))
        return p.with_either_router(gemm, partial(_route, p)) if gemm else {}
    if isinstance(p, RouterProblem):
        return {"": [partial(_route, p, p.logits)]}
    if isinstance(p, TopkProblem):
        if p.k != TOP_BLOCKS:  # Its kernel for long rows takes many minutes to compile.
            return {}
        lengths = torch.full((p.rows,), p.columns * BLOCK_SIZE, dtype=torch.int32, device="cuda")
        return {"": [lambda: minimax_decode_topk(p.scores[None], lengths, BLOCK_SIZE, p.k)[0]]}
    if isinstance(p, AttentionProblem):
        return {"": _attention(p)}
    return {"": _indexer(p)}


def _m2_gate(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """SGLang switches TF32 on for M2."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        return torch.nn.functional.linear(hidden.float(), weight)
    finally:
        torch.set_float32_matmul_precision(before)


def _m3_gate(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    from sglang.kernels.ops.gemm.tiny_gemm import tiny_gemm_bf16, tiny_router_gemm_max_tokens

    sizes = {"num_experts": len(weight), "hidden_size": weight.shape[1], "weight_dtype": weight.dtype}
    if len(hidden) > tiny_router_gemm_max_tokens(**sizes):
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return tiny_gemm_bf16(hidden, weight, out_dtype=torch.float32)


def _route(p: RouterProblem, logits: torch.Tensor) -> Choice:
    scaled = {"routed_scaling_factor": p.scale, "apply_routed_scaling_factor_on_output": p.scale != 1}
    return moe_fused_gate(logits, p.bias, p.top_k, **scaled)


def _batch(p: PagedProblem, table: torch.Tensor) -> dict[str, Any]:
    """The keyword arguments that describe a batch, to the indexer and the attention alike."""
    if not p.decode:
        return prefill_batch(table, p.seq_lens, p.query_start, p.max_query_len)
    requests = torch.arange(len(table), device="cuda").repeat_interleave(p.query_start.diff())
    rows = {"req_to_token": _slots(table), "slot_ids": requests, "seq_lens": p.positions + 1}
    return {**rows, "sink": None, "block_size": BLOCK_SIZE}


def _slots(table: torch.Tensor) -> torch.Tensor:
    return (table[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE).to(table)).flatten(1)


def prefill_batch(
    table: torch.Tensor, seq_lens: torch.Tensor, query_start: torch.Tensor, max_query_len: int
) -> dict[str, Any]:
    cu_seqblocks, max_seqblock, *_ = get_cu_seqblocks(query_start, max_query_len, 1, BLOCK_SIZE)
    return {
        "req_to_token": _slots(table),
        "sink": None,
        "slot_ids": torch.arange(len(table), device=table.device),
        "cu_seqlens": query_start,
        "seq_lens": seq_lens,
        "prefix_lens": seq_lens - query_start.diff(),
        "max_seqlen_q": max_query_len,
        "cu_seqblocks_q": cu_seqblocks,
        "max_seqblock_q": max_seqblock,
        "block_size_q": 1,
        "block_size_k": BLOCK_SIZE,
    }


def _indexer(p: IndexerProblem) -> Calls:
    retune(decode if p.decode else prefill)
    if p.decode:
        kernel = partial(decode.flash_decode_with_topk_idx, max_seqlen=p.max_seq_len)
    else:
        sizes = {"max_seqlen_k": p.max_seq_len, "all_seqblock_q": len(p.query)}
        kernel = partial(prefill.flash_prefill_with_topk_index, **sizes)
    kernel = partial(kernel, q=p.query, k_cache=p.cache.flatten(0, 1)[:, None], **INDEXER_SETTINGS)

    def token_major(batch: dict[str, Any]) -> torch.Tensor:
        return kernel(**batch)[1].transpose(0, 1)

    return [partial(token_major, _batch(p, table)) for table in p.tables]


def _attention(p: AttentionProblem) -> Calls:
    retune(attend_decode if p.decode else attend_prefill)
    if p.decode:
        kernel = partial(attend_decode.flash_decode_with_gqa_share_sparse, page_size=BLOCK_SIZE)
    else:
        kernel = attend_prefill.flash_prefill_with_gqa_share_sparse
    keys, values = (half.reshape(-1, 1, DIM).contiguous() for half in p.cache.split(DIM, 3))
    kernel = partial(kernel, q=p.query, k_cache=keys, v_cache=values)
    ids = p.ids.transpose(0, 1).contiguous()
    return [partial(kernel, topk_idx=ids, **_batch(p, table)) for table in p.tables]
