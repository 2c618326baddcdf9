"""The versions of vLLM that were tested, and what differs between them."""

from collections.abc import Callable
from typing import Any

from ..core.patching import Engine, Target

VLLM = Engine("vLLM", "vllm", tested=("0.33.0", "0.34.0", "0.35.0", "0.36.0"))
BEFORE_0_34, BEFORE_0_35 = VLLM.before("0.34"), VLLM.before("0.35")

_ROUTERS = "vllm.model_executor.layers.fused_moe.router"
PADDING_MASK = Target(
    f"{_ROUTERS}.fused_topk_bias_router:_get_padding_mask"
    if BEFORE_0_34
    else f"{_ROUTERS}.base_router:get_moe_padding_mask",
    "num_tokens",
)

DECODE_STARTS_FIELD = "" if BEFORE_0_35 else "query_start_loc"
"""The field of a decode's metadata that is set when its requests differ in their number of tokens."""
FP8_QUERY_PARAMETER = "query_fp8" if BEFORE_0_34 else ""
"""An extra argument of the attention's `forward`. The Triton backend always gets `None`."""
RESERVE = Target(
    "vllm.models.minimax_m3.common.indexer:MiniMaxM3Indexer.reserve_workspace", absent=BEFORE_0_34
)

SELECTOR_DOES_PREFILL = not BEFORE_0_35
"""Before 0.35, each indexer calls the prefill's top-k itself. `SparseAttnIndexer` calls `PER_ROW_TOPK`."""
PER_ROW_TOPK = Target(
    "vllm._custom_ops:top_k_per_row_prefill",
    "logits cu_seqlen_ks cu_seqlen_ke raw_topk_indices num_rows stride0 stride1 topk_tokens",
    may_take="",
)
BYPASSES_SELECTOR = (
    Target("vllm.model_executor.layers.indexer_topk:SparseIndexerTopk.prefill_takes_bf16_logits", "logits")
    if SELECTOR_DOES_PREFILL
    else Target(
        "vllm.model_executor.layers.sparse_attn_indexer:is_deep_select_supported", "topk", absent=BEFORE_0_34
    )
)
"""If this returns true, prefill skips `SparseIndexerTopk` and calls another kernel directly."""


def reserve_while_profiling(layer: Any, reserve: Callable[[], object]) -> None:
    """Have a sparse layer call `reserve` while vLLM measures memory, which is its first forward pass."""
    if RESERVE.absent:

        def once(*_: object) -> None:
            handle.remove()
            reserve()

        handle = layer.register_forward_pre_hook(once)
    else:
        others = VLLM.read(layer, "indexer.reserve_workspace")
        layer.indexer.reserve_workspace = lambda: (others(), reserve())
