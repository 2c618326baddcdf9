"""Our sparse attention in transformers' M3. The projections and the cache stay the model's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ...common.layout import BlockIds, Layout
from ...common.limits import BLOCK_SIZE
from ...ops.sparse_attention import sparse_attention
from ..core import attending
from ..core.install import Replacement
from . import targets
from .indexer import Rotation

PADDED = "; transformers' own attention is kept for padded batches"
"""Padding sits in its cache among the keys, and the operation has no mask for single keys."""


class Installer(targets.ModuleInstaller):
    MODULES = (targets.ATTENTION,)

    def replacement(self, layer: int, module: Any) -> Replacement | str | None:
        if (indexer := targets.TRANSFORMERS.read(module, "indexer")) is None:
            return None
        if targets.INDEX_BY_POSITIONS.problem() is None:
            return "this version of transformers has the older M3"
        dtype, group = module.k_norm.weight.dtype, module.num_key_value_groups
        geometry = (indexer.block_size, indexer.topk_blocks, module.head_dim, group)
        if reason := attending.unsupported_reason(*geometry, dtype, dtype):
            return reason
        self.report.engine.check([targets.ROTATE, targets.INDEX_BY_MASK, targets.ATTEND])
        patch = targets.patch(module, "forward", partial(_forward, module, type(module).forward))
        return Replacement(attending.describe(group, dtype) + PADDED, patch)


def _forward(
    module: Any,
    stock: Callable[..., Any],
    hidden_states: torch.Tensor,
    position_embeddings: Rotation,
    attention_mask: torch.Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    """The mask is a running count of real keys, so without padding it counts 0, 1, 2 and so on."""
    length = attention_mask.shape[1] - 1
    if (attention_mask != torch.arange(length + 1, device=attention_mask.device)).any():
        return stock(module, hidden_states, position_embeddings, attention_mask, cache, **kwargs)
    query, keys, values = (
        projection(hidden_states).unflatten(2, (-1, module.head_dim)).transpose(1, 2)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    query, keys = targets.ROTATE.get()(module.q_norm(query), module.k_norm(keys), *position_embeddings)
    if cache is not None:
        keys, values = cache.update(keys, values, module.layer_idx, kwargs=kwargs)
    blocks, _ = module.indexer(hidden_states, position_embeddings, attention_mask, cache, **kwargs)
    (batch, tokens), device = hidden_states.shape[:2], query.device
    key_pages, value_pages = (_pages(each[:, :, :length].to(query.dtype)) for each in (keys, values))
    ids = blocks.expand(-1, keys.shape[1], -1, -1).transpose(1, 2).flatten(0, 1).int()
    result = sparse_attention(
        query.transpose(1, 2).flatten(0, 1),
        key_pages,
        value_pages,
        BlockIds(ids, Layout.TOKEN_MAJOR),
        torch.arange(len(key_pages), device=device).view(batch, -1),
        torch.full((batch,), length, device=device),
        torch.arange(batch + 1, device=device) * tokens,
        scale=module.scaling,
        max_query_len=tokens,
    )
    return module.o_proj(result.view(batch, tokens, -1)), None


def _pages(cached: torch.Tensor) -> torch.Tensor:
    """From `[batch, heads, tokens, dim]` to each row's pages, in order."""
    whole = functional.pad(cached, (0, 0, 0, -cached.shape[2] % BLOCK_SIZE))
    return whole.unflatten(2, (-1, BLOCK_SIZE)).transpose(1, 2).flatten(0, 1)
