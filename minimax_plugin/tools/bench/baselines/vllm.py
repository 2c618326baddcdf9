"""vLLM's own kernels, called as its models call them."""

from collections.abc import Callable
from functools import partial

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias
from vllm.models.minimax_m3.common.ops import index_topk, sparse_attn
from vllm.models.minimax_m3.nvidia.ops import sparse_prefill

from ..attention import AttentionProblem
from ..gate import Choice, GateProblem
from ..problems import DIM, FP8, MAX_CONTEXT, TOP_BLOCKS, Calls, IndexerProblem, RouterProblem, TopkProblem
from ..shapes import Problem
from . import AT_MAX_CONTEXT, retune

TOPK_WORKSPACE_BYTES = 2**20
MAX_COOPERATIVE_ROWS = 64


def calls(p: Problem) -> dict[str, Calls]:
    if isinstance(p, GateProblem):
        return p.with_either_router(_gate, partial(_route, p)) if p.dtype == torch.float32 else {}
    if isinstance(p, RouterProblem):
        return {"": [partial(_route, p, p.logits)]}
    if isinstance(p, TopkProblem):
        return _topk(p)
    if isinstance(p, AttentionProblem):
        return _attention(p)
    retune(index_topk)
    if not p.decode:
        return {"": [partial(_prefill, p, p.seq_lens - p.query_start.diff())]}
    return {
        "": [partial(_decode, p, table, p.max_seq_len) for table in p.tables],
        AT_MAX_CONTEXT: [partial(_decode, p, table, MAX_CONTEXT) for table in p.padded_tables],
    }


def _gate(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """What `GateLinear` calls for these two shapes. It has kernels of its own only for sm_90 and sm_100."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import fp32_router_gemm_dispatch_impl

    if torch.cuda.get_device_capability()[0] not in (9, 10):
        return torch.nn.functional.linear(hidden.float(), weight)
    return fp32_router_gemm_dispatch_impl(hidden, weight, True)


def _route(p: RouterProblem, logits: torch.Tensor) -> Choice:
    """Through vLLM's own dispatch, which picks the kernel by the release and the shape."""
    return fused_topk_bias(logits, logits, "sigmoid", p.bias, p.top_k, True, routed_scaling_factor=p.scale)


def _topk(p: TopkProblem) -> dict[str, Calls]:
    """For large k, vLLM has one kernel for decode and another for prefill. Many rows may be either."""
    starts = p.scores.new_zeros(p.rows, dtype=torch.int32)
    ends, workspace = starts + p.columns, starts.new_zeros(TOPK_WORKSPACE_BYTES, dtype=torch.uint8)
    few = p.rows <= MAX_COOPERATIVE_ROWS

    def decode() -> torch.Tensor:
        kernel = torch.ops._C.cooperative_topk if few else torch.ops._C.persistent_topk
        kernel(p.scores, ends, ids := ends.new_empty(p.rows, p.k), workspace, p.k, p.columns)
        return ids

    def prefill() -> torch.Tensor:
        ids = ends.new_empty(p.rows, p.k)
        ops.top_k_per_row_prefill(p.scores, starts, ends, ids, p.rows, *p.scores.stride(), p.k)
        return ids

    if p.k == TOP_BLOCKS:
        return {"": [prefill]}
    return {"": [decode]} if few else {"": [decode], " prefill": [prefill]}


def _prefill(p: IndexerProblem, cached: torch.Tensor) -> torch.Tensor:
    lengths = (p.query_start, p.seq_lens, cached, p.max_query_len, p.max_seq_len)
    scores = index_topk.minimax_m3_index_score(p.query, p.cache, p.tables[0], *lengths, p.heads)
    ids = index_topk.minimax_m3_index_topk(scores, p.query_start, cached, p.max_query_len, TOP_BLOCKS, 0, 1)
    return ids.transpose(0, 1)


def _decode(p: IndexerProblem, table: torch.Tensor, sized_for: int) -> torch.Tensor:
    each = p.max_query_len
    ids = index_topk.minimax_m3_index_decode(
        p.query, p.cache, table, p.seq_lens, sized_for, TOP_BLOCKS, 0, 1, p.heads, each, each
    )
    return ids.transpose(0, 1)


def _attention(p: AttentionProblem) -> dict[str, Calls]:
    out, one = torch.empty_like(p.query), torch.ones((), device="cuda")
    scales = {"k_scale": one, "v_scale": one} if p.dtype == FP8 else {}

    def attend(kernel: Callable[..., None], *batch: object, after: tuple[int, ...] = ()) -> torch.Tensor:
        kernel(p.query, p.cache, p.ids.transpose(0, 1), *batch, 1, DIM**-0.5, out, *after, **scales)
        return out

    if p.decode:
        decode = partial(attend, sparse_attn.minimax_m3_sparse_attn_decode, after=(p.max_query_len,))
        return {"": [partial(decode, table, p.seq_lens) for table in p.tables]}
    batch = (p.tables[0], p.query_start, p.seq_lens, p.seq_lens - p.query_start.diff(), p.max_query_len)
    kinds = {"": sparse_prefill, " per token": sparse_attn}
    return {kind: [partial(attend, module.minimax_m3_sparse_attn, *batch)] for kind, module in kinds.items()}
