"""Which indexers `select_blocks` can stand in for, as far as a config can tell."""

from ..limits import BLOCK_SIZE, MAX_INDEX_DIM, MAX_TOP_K


def uncovered_geometry(block_size: int, top_k: int, dim: int, score_type: str) -> str | None:
    """Why it cannot, if it cannot."""
    if block_size != BLOCK_SIZE:
        return f"its blocks hold {block_size} keys, not {BLOCK_SIZE}"
    if top_k > MAX_TOP_K or dim > MAX_INDEX_DIM:
        return f"it chooses more than {MAX_TOP_K} blocks, or its keys are wider than {MAX_INDEX_DIM}"
    if score_type != "max":
        return f"it scores blocks by {score_type}, not by max"
    return None
