"""The tile sizes of the expert kernels."""

from typing import NamedTuple

from ...common.device import INTERPRETED, Gpu, cdiv
from .gemv_tile import count_chunks
from .matrix import Matrix
from .workspace import MIN_BLOCK_M, QUANT_GROUP


class GemvConfig(NamedTuple):
    rows: int
    warps: int
    depth: int
    """The most tiles that a thread loads at once."""


class GroupedConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


# For the up kernel and the down kernel, by format and whether the layout is Humming's. Measured on an H200.
GEMV_CONFIGS = {
    ("plain", False): (GemvConfig(1, 8, 3), GemvConfig(8, 2, 3)),
    ("fp8_block", False): (GemvConfig(4, 2, 3), GemvConfig(4, 2, 3)),
    ("mxfp8", False): (GemvConfig(2, 4, 3), GemvConfig(4, 1, 3)),
    ("nvfp4", False): (GemvConfig(2, 2, 3), GemvConfig(4, 1, 3)),
    ("mxfp8", True): (GemvConfig(8, 8, 1), GemvConfig(8, 2, 3)),
    ("nvfp4", True): (GemvConfig(16, 8, 3), GemvConfig(8, 2, 6)),
}
WIDE_NVFP4_UP = GemvConfig(8, 4, 3)
"""For Humming's NVFP4 above `TP_WIDTH`."""
INTERPRETER_ROWS = 32
"""The interpreter's time goes by the number of programs."""
TP_WIDTH = 768
"""The widest experts under tensor parallelism. Wider ones are whole, and most slots are other ranks'."""


def gemv_configs(w13: Matrix, w2: Matrix, slots: int) -> tuple[GemvConfig, GemvConfig]:
    up, down = GEMV_CONFIGS[w13.format, w13.layout == "humming"]
    if (w13.format, w13.layout) == ("nvfp4", "humming") and w2.columns > TP_WIDTH:
        up = WIDE_NVFP4_UP
    return _fitted(up, w13, 1), _fitted(down, w2, slots)


def _fitted(config: GemvConfig, matrix: Matrix, experts: int) -> GemvConfig:
    """With no more depth than the work of a program that reads this many experts can fill."""
    rows = INTERPRETER_ROWS if INTERPRETED and matrix.layout != "humming" else config.rows
    tiles = cdiv(experts * count_chunks(matrix, rows), 32 * config.warps)
    return config._replace(rows=rows, depth=min(config.depth, tiles))


def slot_programs(w2: Matrix, slots: int) -> int:
    return slots if w2.columns <= TP_WIDTH else cdiv(slots, 4)


def grouped_config(gpu: Gpu, rows: int, columns: int, quantized: bool) -> GroupedConfig:
    """`rows` and `columns` are those of one product's weights, and multiples of 32."""
    stages = 3 if gpu.shared_bytes >= 2**17 else 2
    if quantized:
        return GroupedConfig(MIN_BLOCK_M, QUANT_GROUP.value, QUANT_GROUP.value, 8, stages)
    return GroupedConfig(MIN_BLOCK_M, 32 if rows % 64 else 64, 32 if columns % 64 else 64, 4, stages + 1)
