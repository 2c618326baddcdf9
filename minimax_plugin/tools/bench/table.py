"""Benchmark results as Markdown tables, which also read well in a terminal."""

import itertools
from typing import Any

from .contenders import OURS

HEADINGS = {
    "router": "Router (model, tokens)",
    "decode": "Decode (heads, requests, context)",
    "prefill": "Prefill (heads, new tokens, context)",
    "topk": "Top-k (rows, columns, k)",
    "serve": "Servers, plugin off and on",
}


def render(results: dict[str, Any]) -> str:
    ceilings = results["ceilings"]
    rates = f"{ceilings['terabytes_per_second']:.2f} TB/s, {ceilings['bf16_teraflops']:.0f} TFLOP/s in bf16"
    if ceilings["fp8_teraflops"]:
        rates += f" and {ceilings['fp8_teraflops']:.0f} in fp8"
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{results['card']}; {versions}.\nFloors assume {rates}, as measured.\n"
        "Microseconds a call. In brackets, a peer's time over ours: above 1, we are faster."
    ]
    parts += [
        _table(suite, list(rows))
        for suite, rows in itertools.groupby(results["rows"], lambda row: row["suite"])
    ]
    if results["servers"]:
        parts.append(_servers(results["servers"]))
    notes = [f"{name} was not timed: {why}" for name, why in results["missing"].items()]
    for row in results["rows"]:
        notes += [
            f"{name} failed on {row['suite']} {row['shape']}: {why}" for name, why in row["failures"].items()
        ]
    return "\n\n".join([*parts, "\n".join(notes)] if notes else parts)


def _table(suite: str, rows: list[dict[str, Any]]) -> str:
    names = list(
        dict.fromkeys(name for row in rows for name in (OURS, *row["microseconds"], *row["failures"]))
    )
    cells = [[HEADINGS[suite], "floor", *names]]
    cells += [[row["shape"], _figure(row["floor"]), *(_cell(row, name) for name in names)] for row in rows]
    return _markdown(cells)


def _servers(rows: list[dict[str, Any]]) -> str:
    cells = [[HEADINGS["serve"], "unit", "off", "on", "change"]]
    for row in rows:
        figures = [_figure(row[side]) for side in ("off", "on")]
        change = f"{row['on'] / row['off'] - 1:+.1%}"
        cells.append([f"{row['server']}, {row['what']}", row["unit"], *figures, change])
    return _markdown(cells)


def _markdown(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _cell(row: dict[str, Any], name: str) -> str:
    times = row["microseconds"]
    if name not in times:
        return "failed" if name in row["failures"] else ""
    ratio = f" ({times[name] / times[OURS]:.2f})" if name != OURS and OURS in times else ""
    return _figure(times[name]) + ratio


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
