"""Which indexers `select_blocks` can replace, and their row in the start-up table. It imports no torch."""

from ...common.limits import BLOCK_SIZE, INDEX_DTYPES, MAX_INDEX_DIM, MAX_TOP_K


def unsupported_reason(
    block_size: int, top_k: int, dim: int, score_type: str, keys: object = "bfloat16"
) -> str | None:
    """Why `select_blocks` cannot replace this indexer, or `None` if it can. `keys` is the cache's dtype."""
    if block_size != BLOCK_SIZE:
        return f"its blocks hold {block_size} keys, not {BLOCK_SIZE}"
    if top_k > MAX_TOP_K or dim > MAX_INDEX_DIM:
        return f"it chooses more than {MAX_TOP_K} blocks, or its keys are wider than {MAX_INDEX_DIM}"
    if score_type != "max":
        return f"it scores blocks by {score_type}, not by max"
    if str(keys).removeprefix("torch.") not in INDEX_DTYPES:
        return f"its keys are {keys}, not bf16, fp16 or fp8 e4m3"
    return None


def describe(layout: str, top_k: int, keys: object) -> str:
    return f"top {top_k} blocks, {str(keys).removeprefix('torch.')} keys, {layout.replace('_', '-')}"
