"""The tile configs that `tune` chooses from. A tuned file may name no others, since only these are tested.

None changes which experts or blocks are selected. The experts' and the attention's change only the order of a
sum. The indexer's keep each score in one dot product, with the same instruction as in decode.
"""

Tile = tuple[int, int, int]

TP_WIDTH = 768
"""The widest experts at TP4 or more. Wider ones get the tiles tuned for expert parallelism."""
GEMV: dict[tuple[str, bool], tuple[Tile, ...]] = {
    # Rows, warps and depth, by kernel and whether the layout is Humming's. Rows must divide 32.
    ("up", False): ((1, 8, 3), (1, 4, 3), (2, 4, 3), (2, 2, 3), (4, 2, 3)),
    ("down", False): ((8, 2, 3), (8, 1, 3), (4, 4, 3), (4, 2, 3), (4, 1, 3)),
    ("up", True): ((8, 8, 1), (8, 8, 3), (8, 4, 3), (16, 8, 3), (16, 4, 3)),
    ("down", True): ((8, 1, 6), (8, 2, 3), (8, 2, 6), (8, 4, 3), (16, 4, 3)),
}
GEMV_FORMATS = {False: ("plain", "fp8_block", "mxfp8", "nvfp4"), True: ("mxfp8", "nvfp4")}
INDEXER: tuple[Tile, ...] = ((128, 4, 2), (128, 4, 3), (256, 8, 3), (64, 4, 2))
"""`block_m`, warps and stages of the portable scorer in prefill."""
ATTENTION: tuple[Tile, ...] = ((128, 8, 2), (64, 4, 2), (64, 8, 3), (32, 8, 4), (32, 4, 3))
"""`block_n`, warps and stages of the portable q-major kernel in prefill."""


def gemv_name(kernel: str, weight_format: str, humming: bool, width: int) -> str:
    return f"gemv_{kernel} {weight_format}{' humming' * humming} {'wide' if width > TP_WIDTH else 'narrow'}"


CANDIDATES = {
    **{
        gemv_name(kernel, weight_format, humming, width): tiles
        for (kernel, humming), tiles in GEMV.items()
        for weight_format in GEMV_FORMATS[humming]
        for width in (TP_WIDTH, TP_WIDTH + 1)
    },
    "indexer 16_bit": INDEXER,
    "indexer fp8": INDEXER,
    "attention": ATTENTION,
}
