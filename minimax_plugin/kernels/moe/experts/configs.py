"""The tile sizes of the expert kernels. Those of the GEMVs come from the GPU's tuned file."""

from typing import NamedTuple

from ....tuning.tiles import TP_WIDTH, gemv_name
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


INTERPRETER_ROWS = 32
"""The interpreter's time goes by the number of programs."""


def gemv_configs(gpu: Gpu, w13: Matrix, w2: Matrix, slots: int) -> tuple[GemvConfig, GemvConfig]:
    kind = (w13.format, w13.layout == "humming", w2.columns)
    up, down = (GemvConfig(*gpu.tiles[gemv_name(kernel, *kind)]) for kernel in ("up", "down"))
    return _fitted(up, w13, 1), _fitted(down, w2, slots)


def _fitted(config: GemvConfig, matrix: Matrix, experts: int) -> GemvConfig:
    """With no more depth than the work of a program that reads this many experts can fill."""
    rows = INTERPRETER_ROWS if INTERPRETED and matrix.layout != "humming" else config.rows
    tiles = cdiv(experts * count_chunks(matrix, rows), 32 * config.warps)
    return config._replace(rows=rows, depth=min(config.depth, tiles))


def slot_programs(w2: Matrix, slots: int) -> int:
    """Wide experts are assumed to be expert-parallel, where most of a token's slots are other ranks'."""
    return slots if w2.columns <= TP_WIDTH else cdiv(slots, 4)


def grouped_config(gpu: Gpu, rows: int, columns: int, quantized: bool) -> GroupedConfig:
    """`rows` and `columns` are those of one product's weights, and multiples of 32."""
    stages = 3 if gpu.shared_bytes >= 2**17 else 2
    if quantized:
        return GroupedConfig(MIN_BLOCK_M, QUANT_GROUP.value, QUANT_GROUP.value, 8, stages)
    return GroupedConfig(MIN_BLOCK_M, 32 if rows % 64 else 64, 32 if columns % 64 else 64, 4, stages + 1)
