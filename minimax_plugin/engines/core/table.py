"""The rows and the text of the table that a worker logs at start-up."""

import itertools
from collections.abc import Iterable
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Row:
    part: str
    runs: str
    """`plugin`, `engine`, or `nothing` where there is no such layer. In the probe's rows, its verdict."""
    layers: str
    detail: str


def render(title: str, rows: Iterable[Row]) -> str:
    cells = [("part", "runs", "layers", "detail"), *map(astuple, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n  ".join([f"{title}:", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)])


def ranges(layers: Iterable[int]) -> str:
    """Such as `0-2,7`."""
    runs = itertools.groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0])
    spans = ([layer for _, layer in run] for _, run in runs)
    return ",".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
