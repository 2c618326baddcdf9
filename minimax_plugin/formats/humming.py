"""The order in which Humming keeps 8-bit and 4-bit weights on Hopper, for 16-bit activations.

A matrix `[rows, columns]` becomes int32 `[columns / 16, rows * bits / 2]`. Each tile of 64 rows by 16 columns
is contiguous, and holds 32 lanes' MMA fragments, one lane after the other. Lane `4 * g + c` has the rows
`g + 8 * j` for `j` from 0 to 7, and in each the columns `2 * c + i + 8 * h` for `i` and `h` of 0 and 1.
Within a lane, from the slowest index to the fastest, the order is `j, i, h` for 8 bits, and
`j // 2, i, j % 2, h` for 4 bits.

The scales are transposed to `[groups, rows]`, and among each 64 the row `g + 8 * j` is at `8 * g + j`.

The layout is private to Humming, so an engine's adapter compares our result with Humming's own at start-up.
"""

import torch

from .packing import pack_nibbles, unpack_nibbles

TILE_ROWS, TILE_COLUMNS = 64, 16
_AXES = ("stack", "row_tile", "j_high", "j_low", "g", "column_tile", "h", "c", "i")
"""Of a checkpoint's matrices, with their rows and columns split up."""
_STORED_AXES = {
    8: ("stack", "column_tile", "row_tile", "g", "c", "j_high", "j_low", "i", "h"),
    4: ("stack", "column_tile", "row_tile", "g", "c", "j_high", "i", "j_low", "h"),
}


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """From a checkpoint's bytes, with or without an axis of experts in front."""
    rows, columns = values.shape[-2], values.shape[-1] * 8 // bits
    codes = _reorder(_codes(values, bits), rows, columns, _AXES, _STORED_AXES[bits])
    return _bytes(codes, bits).view(torch.int32).view(*values.shape[:-2], columns // TILE_COLUMNS, -1)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A checkpoint's bytes."""
    rows, columns = shape_of(words, bits)
    codes = _reorder(_codes(words, bits), rows, columns, _STORED_AXES[bits], _AXES)
    return _bytes(codes, bits).view(*words.shape[:-2], rows, -1)


def shape_of(words: torch.Tensor, bits: int) -> tuple[int, int]:
    """The rows and columns of the matrix that is stored."""
    return words.shape[-1] * 2 // bits, words.shape[-2] * TILE_COLUMNS


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    return _swap_g_and_j(scales.mT)


def unpack_scales(scales: torch.Tensor) -> torch.Tensor:
    return _swap_g_and_j(scales).mT


def _swap_g_and_j(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(torch.uint8).unflatten(-1, (-1, 8, 8)).mT.flatten(-3).contiguous().view(scales.dtype)


def _reorder(
    codes: torch.Tensor, rows: int, columns: int, before: tuple[str, ...], after: tuple[str, ...]
) -> torch.Tensor:
    sizes = dict(zip(_AXES, (-1, rows // TILE_ROWS, 4, 2, 8, columns // TILE_COLUMNS, 2, 4, 2), strict=True))
    return codes.view([sizes[axis] for axis in before]).permute([*map(before.index, after)]).reshape(1, -1)


def _codes(stored: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each weight."""
    flat = stored.contiguous().view(torch.uint8).view(1, -1)
    return unpack_nibbles(flat) if bits == 4 else flat


def _bytes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return pack_nibbles(codes, torch.uint8) if bits == 4 else codes
