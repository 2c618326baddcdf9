"""The fixed sizes and names that the operations, the kernels and the config reader agree on."""

BLOCK_SIZE = 128
"""Keys in one block, which is also one page of the index cache."""

MAX_TOP_K = 64
"""The most blocks that a token chooses."""

MAX_K = 8192
"""The most that `topk` chooses from a row."""

MAX_COLUMNS = 4 * 2**20
"""The longest row that `topk` takes."""

MAX_EXPERTS = 1024

MAX_INDEX_DIM = 256

INDEX_DTYPES = ("bfloat16", "float16", "float8_e4m3fn")

SCRATCH_BYTES = 256 * 2**20
"""The default limit on the block scores that `select_blocks` holds at one time, and `topk`'s limit."""

HEAD_DIM = 128

MAX_GROUP = 16
"""The most query heads for one KV head."""

ATTENTION_SCRATCH_BYTES = 640 * 2**20
"""The default limit on `sparse_attention`'s partial results. It holds 8,192 tokens of 16 heads."""

SCORING_FUNCS = ("sigmoid", "softmax", "sqrtsoftplus")

MAX_WEIGHT = 2.0**64
"""What an infinite routing score weighs: no less than any finite logit's, and still finite in a sum."""

MAX_HIDDEN = 2**16
"""The widest hidden state that `gate_route` takes."""

MAX_EXPERT_WIDTH = 2**15
"""The longest side of an expert's matrix. A GEMV may have a program for each row, along a grid's y axis."""

MAX_SLOTS = 16
"""The most experts that `fused_experts` takes for a token."""

MAX_GEMV_TOKENS = 8
"""Up to here `fused_experts` takes each token alone. It sorts larger batches by expert."""

EXPERTS_SCRATCH_BYTES = 640 * 2**20
"""The default limit on `fused_experts`' intermediate results. It holds 8,192 tokens of M2 or M3."""
