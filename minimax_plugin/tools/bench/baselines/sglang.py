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
from ..attending import Attending
from ..gating import Choice, Gating
from ..problems import DIM, TOP_BLOCKS, Calls, Indexing, Routing, Selection
from ..shapes import Problem
from . import retune


def calls(p: Problem) -> dict[str, Calls]:
    if isinstance(p, Gating):
        product = {("M2", torch.float32): _m2_gate, ("M3", torch.bfloat16): _m3_gate}.get((p.model, p.dtype))
        return p.with_either_router(product, partial(_route, p)) if product else {}
    if isinstance(p, Routing):
        return {"": [partial(_route, p, p.logits)]}
    if isinstance(p, Selection):
        if p.k != TOP_BLOCKS:  # Its kernel for long rows takes many minutes to compile.
            return {}
        lengths = torch.full((p.rows,), p.columns * BLOCK_SIZE, dtype=torch.int32, device="cuda")
        return {"": [lambda: minimax_decode_topk(p.scores[None], lengths, BLOCK_SIZE, p.k)[0]]}
    if isinstance(p, Attending):
        return {"": _attention(p)}
    retune(decode if p.decode else prefill)
    return {"": [_indexer(p, table) for table in p.tables]}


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
    logits: torch.Tensor = tiny_gemm_bf16(hidden, weight, out_dtype=torch.float32)
    return logits


def _route(p: Routing, logits: torch.Tensor) -> Choice:
    scaled = {"routed_scaling_factor": p.scale, "apply_routed_scaling_factor_on_output": p.scale != 1}
    choice: Choice = moe_fused_gate(logits, p.bias, p.top_k, **scaled)
    return choice


def _indexer(p: Indexing, table: torch.Tensor) -> partial[torch.Tensor]:
    requests, new = torch.arange(len(table), device="cuda"), p.query_start.diff()
    settings = {
        "q": p.query,
        "k_cache": p.keys.flatten(0, 1)[:, None],
        "v_cache": None,
        "sink": None,
        "req_to_token": slots_of(table),
        "topk": TOP_BLOCKS,
        "init_blocks": 0,
        "local_blocks": 1,
        "disable_index_value": True,
        "page_size": BLOCK_SIZE,
    }
    if p.decode:
        rows = {"slot_ids": requests.repeat_interleave(new), "seq_lens": p.positions + 1}
        sizes = {"max_seqlen": p.max_seq_len, "block_size": BLOCK_SIZE}
        return partial(_token_major, decode.flash_decode_with_topk_idx, **settings, **rows, **sizes)
    tiles = get_cu_seqblocks(p.query_start, p.max_query_len, 1, BLOCK_SIZE)
    return partial(
        _token_major,
        prefill.flash_prefill_with_topk_index,
        **settings,
        **dict(zip(("cu_seqblocks_q", "max_seqblock_q", "all_seqblock_q"), tiles[:3], strict=True)),
        slot_ids=requests,
        cu_seqlens=p.query_start,
        seq_lens=p.seq_lens,
        prefix_lens=p.seq_lens - new,
        max_seqlen_q=p.max_query_len,
        max_seqlen_k=p.max_seq_len,
        block_size_q=1,
        block_size_k=BLOCK_SIZE,
    )


def _token_major(indexer: Any, **arguments: Any) -> torch.Tensor:
    ids: torch.Tensor = indexer(**arguments)[1]
    return ids.transpose(0, 1)


def slots_of(table: torch.Tensor) -> torch.Tensor:
    return (table[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE).to(table)).flatten(1)


def _attention(p: Attending) -> Calls:
    retune(attend_decode if p.decode else attend_prefill)
    keys, values = (half.reshape(-1, 1, DIM).contiguous() for half in p.cache.split(DIM, 3))
    requests, new = torch.arange(len(p.seq_lens), device="cuda"), p.query_start.diff()
    shared = {
        "q": p.query,
        "k_cache": keys,
        "v_cache": values,
        "sink": None,
        "topk_idx": p.ids.transpose(0, 1).contiguous(),
    }
    if p.decode:
        rows = {"slot_ids": requests.repeat_interleave(new), "seq_lens": p.positions + 1}
        kernel = partial(
            attend_decode.flash_decode_with_gqa_share_sparse,
            block_size=BLOCK_SIZE,
            page_size=BLOCK_SIZE,
            **rows,
        )
    else:
        tiles = get_cu_seqblocks(p.query_start, p.max_query_len, 1, BLOCK_SIZE)
        kernel = partial(
            attend_prefill.flash_prefill_with_gqa_share_sparse,
            slot_ids=requests,
            block_size_q=1,
            block_size_k=BLOCK_SIZE,
            cu_seqlens=p.query_start,
            seq_lens=p.seq_lens,
            prefix_lens=p.seq_lens - new,
            max_seqlen_q=p.max_query_len,
            cu_seqblocks_q=tiles[0],
            max_seqblock_q=tiles[1],
        )
    return [partial(kernel, req_to_token=slots_of(table), **shared) for table in p.tables]
