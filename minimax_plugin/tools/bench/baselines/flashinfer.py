"""FlashInfer's indexer and attention. On Hopper, all but the indexer's decode are for fp8 only."""

from functools import partial

import flashinfer.msa_ops as msa_ops
import torch

from ....common.limits import BLOCK_SIZE
from ..attention import AttentionProblem
from ..problems import DIM, FP8, TOP_BLOCKS, Calls, IndexerProblem
from ..shapes import Problem


def calls(p: Problem) -> dict[str, Calls]:
    if isinstance(p, AttentionProblem) and p.dtype == FP8:
        return {"": _attention(p)}
    if not isinstance(p, IndexerProblem) or not (p.decode or p.dtype == FP8):
        return {}
    visible = p.positions // BLOCK_SIZE + 1
    return {"": [partial(_select, p, table, visible) for table in p.tables]}


def _select(p: IndexerProblem, table: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    sizes = {"max_seqlen_q": p.max_query_len, "max_k_tiles": table.shape[1]}
    scores = msa_ops.msa_proxy_score(
        p.query, p.cache[:, None], p.query_start, page_table=table, seqused_k=p.seq_lens, **sizes
    )
    ids: torch.Tensor = msa_ops.msa_topk_select(
        scores, TOP_BLOCKS, num_valid_pages=visible, force_end_blocks=1
    )
    return ids


def _attention(p: AttentionProblem) -> Calls:
    tensors = (p.query, *p.cache.split(DIM, 3), p.ids.transpose(0, 1).contiguous())
    settings = {"causal": True, "softmax_scale": DIM**-0.5, "out": torch.empty_like(p.query)}
    if p.decode:
        kernel = partial(msa_ops.msa_sparse_decode_attention, *tensors, seqlen_q=p.max_query_len)
    else:
        kernel = partial(msa_ops.msa_sparse_attention, *tensors, p.query_start)
    return [partial(kernel, page_table=table, seqused_k=p.seq_lens, **settings) for table in p.tables]
