"""Our indexer in transformers' M3. The projections and the cache stay the model's own."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ...common.layout import Layout
from ...common.limits import BLOCK_SIZE
from ...ops.select_blocks import select_blocks
from ..core import indexing
from ..core.install import Replacement
from . import targets

LAYOUT = Layout.HEAD_MAJOR
Rotation = tuple[torch.Tensor, torch.Tensor]


class Installer(targets.ModuleInstaller):
    MODULES = (targets.INDEXER,)

    def replacement(self, layer: int, module: Any) -> Replacement | str:
        dtype, top_k = _index_dtype(module.k_norm.weight.dtype), module.topk_blocks
        if reason := indexing.unsupported_reason(module.block_size, top_k, module.head_dim, "max", dtype):
            return reason
        by_positions = targets.INDEX_BY_POSITIONS.problem() is None
        self.report.engine.check([targets.ROTATE, *([] if by_positions else [targets.INDEX_BY_MASK])])
        patch = targets.patch(module, "forward", partial(_by_positions if by_positions else _by_mask, module))
        return Replacement(indexing.describe(LAYOUT.value, top_k, dtype), patch)


def _by_positions(
    module: Any,
    hidden_states: torch.Tensor,
    position_embeddings: Rotation,
    past_key_values: Any,
    position_ids: torch.Tensor,
) -> torch.Tensor:
    """The indexer's `forward` in versions of transformers that pass it `position_ids`."""
    query, keys = _project(module, hidden_states, position_embeddings)
    if past_key_values is not None:
        keys = past_key_values.layers[module.layer_idx].update_index(keys[:, None])[:, 0]
    # Padding on either side has low position ids, so derive each length from the highest one and its index.
    highest, at = position_ids.max(dim=1)
    return _select(module, query, keys, highest - at + position_ids.shape[1])


def _by_mask(
    module: Any,
    hidden_states: torch.Tensor,
    position_embeddings: Rotation,
    attention_mask: torch.Tensor,
    cache: Any = None,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The indexer's `forward` in versions that pass it a mask.

    That mask is a cumulative count of the real keys. Its first entry is their offset in a static cache.
    """
    query, keys = _project(module, hidden_states, position_embeddings)
    tokens, device = query.shape[1], query.device
    offset, steps = attention_mask[:, :1], attention_mask.diff(dim=1)
    slots_so_far = offset + torch.arange(attention_mask.shape[1], device=device)
    if cache is not None:
        keys = cache.update_compressed_states(keys, module.layer_idx, slots_so_far, tokens)
    slot = torch.arange(keys.shape[1], device=device)
    real = steps.gather(1, (slot - offset).clamp(max=steps.shape[1] - 1)) > 0
    # `select_blocks` ignores NaN products, so NaN keys mask the padding.
    blocks = _select(module, query, keys.masked_fill(~real[..., None], torch.nan), slots_so_far[:, -1])
    if module.config._attn_implementation not in targets.DENSE_ATTENTION:
        return blocks, None

    chosen = (blocks[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten(3)
    seen = (chosen >= 0) & (chosen < slots_so_far[:, None, -tokens:, None])
    seen &= real.gather(1, (chosen * seen).flatten(1)).view_as(chosen)
    return blocks, torch.where(seen, chosen, -1)


def _index_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """`select_blocks` takes no fp32. The keys are normalised, so an fp32 model loses least in fp16."""
    return torch.bfloat16 if model_dtype == torch.bfloat16 else torch.float16


def _project(
    module: Any, hidden_states: torch.Tensor, rotation: Rotation
) -> tuple[torch.Tensor, torch.Tensor]:
    """`[batch, tokens, heads, dim]` queries and `[batch, tokens, dim]` keys."""
    query, keys = (
        norm(projection(hidden_states).unflatten(2, (-1, module.head_dim))).transpose(1, 2)
        for projection, norm in ((module.q_proj, module.q_norm), (module.k_proj, module.k_norm))
    )
    query, keys = targets.ROTATE.get()(query, keys, *(part[..., : module.head_dim] for part in rotation))
    return query.transpose(1, 2), keys[:, 0]


def _select(module: Any, query: torch.Tensor, keys: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Returns `[batch, heads, tokens, top_k]`. Each sequence's keys are padded and viewed as pages."""
    batch, tokens = query.shape[:2]
    dtype = _index_dtype(query.dtype)
    # With right padding, a length can exceed the number of keys by up to `tokens`.
    spare = -(keys.shape[1] + tokens) % BLOCK_SIZE + tokens
    pages = functional.pad(keys.to(dtype), (0, 0, 0, spare)).reshape(-1, BLOCK_SIZE, module.head_dim)
    ids = select_blocks(
        query.flatten(0, 1).to(dtype),
        pages,
        torch.arange(len(pages), device=pages.device).view(batch, -1),
        lengths,
        torch.arange(batch + 1, device=pages.device) * tokens,
        layout=LAYOUT,
        top_k=module.topk_blocks,
        local_blocks=module.local_blocks,
        max_query_len=tokens,
    )
    blocks = ids.tensor.unflatten(1, (batch, tokens)).transpose(0, 1).long()
    return blocks.masked_fill(blocks * BLOCK_SIZE >= keys.shape[1], -1)
