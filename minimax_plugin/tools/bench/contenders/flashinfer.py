"""FlashInfer's indexer. On Hopper it prefills in fp8 only."""

from functools import partial

import torch
from flashinfer.msa_ops import msa_proxy_score, msa_topk_select

from ....limits import BLOCK_SIZE
from ..problems import FP8, TOP_BLOCKS, Calls, Indexing, Problem


def calls(p: Problem) -> dict[str, Calls]:
    if not isinstance(p, Indexing) or not (p.decode or p.dtype == FP8):
        return {}
    visible = p.positions // BLOCK_SIZE + 1
    return {"": [partial(_select, p, table, visible) for table in p.tables]}


def _select(p: Indexing, table: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    sizes = {"max_seqlen_q": p.max_query_len, "max_k_tiles": table.shape[1]}
    scores = msa_proxy_score(
        p.query, p.keys[:, None], p.query_start, page_table=table, seqused_k=p.seq_lens, **sizes
    )
    ids: torch.Tensor = msa_topk_select(scores, TOP_BLOCKS, num_valid_pages=visible, force_end_blocks=1)
    return ids
