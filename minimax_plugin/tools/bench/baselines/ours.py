"""The public operations. Decode is always sized for the maximum context, as in a server's CUDA graph."""

from functools import partial

import torch

from ....common.layout import BlockIds, Layout
from ....ops.gate_route import GateRoutePlan
from ....ops.route import route
from ....ops.select_blocks import select_blocks
from ....ops.sparse_attention import sparse_attention
from ....ops.topk import topk
from ..attention import AttentionProblem
from ..gate import GateProblem
from ..problems import DIM, Calls, RouterProblem, TopkProblem
from ..shapes import Problem


def calls(p: Problem) -> dict[str, Calls]:
    if isinstance(p, GateProblem):
        run = partial(GateRoutePlan(p.top_k, scale=p.scale).run, bias=p.bias)
        return {"": p.calls(lambda *x: run(*x, early_weight=True)), " late": p.calls(lambda *x: run(*x))}
    if isinstance(p, RouterProblem):
        return {"": [lambda: route(p.logits, p.top_k, bias=p.bias, scale=p.scale)]}
    if isinstance(p, TopkProblem):
        return {"": [lambda: topk(p.scores, p.k)]}
    if isinstance(p, AttentionProblem):
        (keys, values), blocks = p.cache.split(DIM, 3), BlockIds(p.ids, Layout.TOKEN_MAJOR)
        attend = partial(sparse_attention, p.query, keys, values, blocks, max_query_len=p.max_query_len)
        return {"": [partial(attend, table, p.seq_lens, p.query_start) for table in p.tables]}

    def select(table: torch.Tensor) -> torch.Tensor:
        batch = (p.query, p.cache, table, p.seq_lens, p.query_start)
        return select_blocks(*batch, layout=Layout.TOKEN_MAJOR, max_query_len=p.max_query_len).tensor

    return {"": [partial(select, table) for table in (p.padded_tables if p.decode else p.tables)]}
