"""Benchmark results as Markdown tables, which also read well in a terminal."""

import itertools
from typing import Any

from .baselines import OURS, PACKAGES

HEADINGS = {
    "router": "Router (model, tokens)",
    "decode": "Decode (heads, requests, context)",
    "prefill": "Prefill (heads, new tokens, context)",
    "topk": "Top-k (rows, columns, k)",
    "attention": "Attention (heads, new tokens, context)",
    "gate": "Gate and router (model, tokens)",
    "serve": "Servers, plugin off and on",
}
Row = dict[str, Any]


def render(results: dict[str, Any]) -> str:
    parts = [conditions(results)]
    if results["rows"]:
        parts += [kernel_method(results), *kernels(results["rows"]), *accuracy(results["rows"])]
    for key, draw in (("host", host), ("servers", servers), ("traces", traces), ("compared", _compared)):
        if results.get(key):
            parts.append(draw(results[key]))
    notes = [f"{name} was not timed: {why}" for name, why in results["missing"].items()]
    for row in results["rows"]:
        notes += [
            f"{name} failed on {row['suite']} {row['shape']}: {why}" for name, why in row["failures"].items()
        ]
    return "\n\n".join([*parts, "\n".join(notes)] if notes else parts)


def conditions(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results['card']}; {versions}."


def kernel_method(results: dict[str, Any]) -> str:
    ceilings = results["ceilings"]
    rates = f"{ceilings['terabytes_per_second']:.2f} TB/s, {ceilings['bf16_teraflops']:.0f} TFLOP/s in bf16"
    if ceilings["fp8_teraflops"]:
        rates += f" and {ceilings['fp8_teraflops']:.0f} in fp8"
    return (
        f"Floors assume {rates}, as measured.\n"
        "Microseconds a call. In brackets, a peer's time over ours: above 1, we are faster."
    )


def kernels(rows: list[Row]) -> list[str]:
    return [_table(suite, list(some)) for suite, some in itertools.groupby(rows, lambda row: row["suite"])]


def accuracy(rows: list[Row]) -> list[str]:
    """The attention's largest error, and the tokens whose routing the batch changes."""
    errors: dict[str, float] = {}
    changes = []
    for row in rows:
        errors |= {name: max(error, errors.get(name, 0)) for name, error in row.get("errors", {}).items()}
        changes += [
            [f"{row['shape']}, {name}", f"{counts['experts']:,}", f"{counts['weights']:,}"]
            for name, counts in row.get("changes", {}).items()
            if name in PACKAGES
        ]
    tables = (
        (
            ["Attention against float64", "largest relative error"],
            [[name, f"{error:.4f}"] for name, error in errors.items()],
        ),
        (["Tokens that differ alone and in the batch", "in an expert", "in a weight"], changes),
    )
    return [markdown([heading, *cells]) for heading, cells in tables if cells]


def _table(suite: str, rows: list[Row]) -> str:
    names = list(
        dict.fromkeys(name for row in rows for name in (OURS, *row["microseconds"], *row["failures"]))
    )
    cells = [[HEADINGS[suite], "floor", *names]]
    cells += [[row["shape"], figure(row["floor"]), *(_cell(row, name) for name in names)] for row in rows]
    return markdown(cells)


def servers(rows: list[Row]) -> str:
    labels = [[f"{row['server']}, {row['what']}", row["unit"]] for row in rows]
    return _changes([HEADINGS["serve"], "unit", "off", "on"], labels, rows)


def host(rows: list[Row]) -> str:
    labels = [[f"{row['engine']} {row['part']}"] for row in rows]
    return _changes(["CPU µs a layer, mixed step", "engine", "ours"], labels, rows)


def _changes(heading: list[str], labels: list[list[str]], rows: list[Row]) -> str:
    """Rows that hold `others`, their changes in other runs, get a column for those."""
    cells = [[*heading, "change", "95% interval"]]
    cells += [[*label, *_sides(row)] for label, row in zip(labels, rows, strict=True)]
    if any("others" in row for row in rows):
        others = (", ".join(f"{change:+.1%}" for change in row["others"]) for row in rows)
        cells = [[*line, last] for line, last in zip(cells, ("other runs", *others), strict=True)]
    return markdown(cells)


def _sides(row: Row) -> list[str]:
    return [
        figure(row["off"]),
        figure(row["on"]),
        f"{row['change']:+.1%}",
        f"{row['low']:+.1%} to {row['high']:+.1%}",
    ]


def traces(rows: list[Row]) -> str:
    cells = [["GPU ms in one round, off → on", *rows[0]["off"]]]
    for row in rows:
        pairs = ((before, row["on"][kind]) for kind, before in row["off"].items())
        cells.append(
            [
                f"{row['server']}, {row['what']}",
                *(" → ".join(map(figure, pair)) if any(pair) else "" for pair in pairs),
            ]
        )
    return markdown(cells)


def _compared(rows: list[Row]) -> str:
    cells = [["Ours, against the stored result", "stored", "now", "change"]]
    for what, stored, now in map(dict.values, rows):
        cells.append(
            [
                what,
                figure(stored) if stored else "none",
                figure(now),
                f"{now / stored - 1:+.1%}" if stored else "",
            ]
        )
    return markdown(cells)


def markdown(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _cell(row: dict[str, Any], name: str) -> str:
    times = row["microseconds"]
    if name not in times:
        return "failed" if name in row["failures"] else ""
    ratio = f" ({times[name] / times[OURS]:.2f})" if name != OURS and OURS in times else ""
    return figure(times[name]) + ratio


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
