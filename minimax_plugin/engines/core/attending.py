"""Which attention layers `sparse_attention` can replace, and how the status table describes them."""

from ...common.limits import BLOCK_SIZE, HEAD_DIM, MAX_GROUP, MAX_TOP_K
from ...ops.sparse_attention import FP8, QUERY_DTYPES

NOT_INVARIANT = "the engine is set to be batch-invariant, but our summation order depends on the batch"


def unsupported_reason(
    block_size: int, top_k: int, dim: int, group: int, dtype: object, cache: object
) -> str | None:
    """`None` if the layer is supported. `dtype` is the queries' dtype, and `cache` the KV cache's."""
    if (block_size, dim) != (BLOCK_SIZE, HEAD_DIM):
        return (
            f"its block size and head dimension are {block_size} and {dim}, not {BLOCK_SIZE} and {HEAD_DIM}"
        )
    if top_k > MAX_TOP_K or group > MAX_GROUP:
        return f"it reads more than {MAX_TOP_K} blocks, or has more than {MAX_GROUP} heads for a KV head"
    if dtype not in QUERY_DTYPES:
        return f"its queries are {dtype}, not bf16 or fp16"
    if cache not in (dtype, FP8):
        return f"its cache is {cache}, not {dtype} or fp8 e4m3"
    return None


def describe(group: int, cache: object) -> str:
    return f"{group} heads a KV head, {str(cache).removeprefix('torch.')} cache"
