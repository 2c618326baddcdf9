"""Benchmark results as Markdown tables, which also read well in a terminal."""

import itertools
from collections.abc import Iterable
from typing import Any

from tabulate import tabulate

from .baselines import OURS, PACKAGES
from .experts.layer import DEFAULT
from .labels import SEPARATOR

HEADINGS = {
    "router": "Router (model, tokens)",
    "decode": "Decode (heads, requests, context)",
    "prefill": "Prefill (heads, new tokens, context)",
    "topk": "Top-k (rows, columns, k)",
    "attention": "Attention (heads, new tokens, context)",
    "gate": "Gate and router (model, tokens)",
    "experts": "Experts (engine and model, format and rank, tokens, choices)",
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
    notes += failures(results["rows"])
    return "\n\n".join([*parts, "\n".join(notes)] if notes else parts)


def failures(rows: list[Row]) -> list[str]:
    """A backend of the experts that fails alike at many sizes gets one line."""
    lines = (
        f"{name} failed on {row['suite']} {_setup(row)}: {why}"
        for row in rows
        for name, why in row["failures"].items()
    )
    return list(dict.fromkeys(lines))


def _setup(row: Row) -> str:
    """The shape, without the experts' tokens and choices."""
    return SEPARATOR.join(row["shape"].split(SEPARATOR)[:2])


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
        "Microseconds a call. In brackets, a baseline's time over ours: above 1, we are faster."
    )


def kernels(rows: list[Row]) -> list[str]:
    """One table for each suite, and for each set-up of the experts."""
    groups = itertools.groupby(rows, lambda row: _setup(row) if row["suite"] == "experts" else row["suite"])
    return [
        markdown(map(_kernel, some)) if name in HEADINGS else _experts(list(some)) for name, some in groups
    ]


def _experts(rows: list[Row]) -> str:
    """Of the other backends, each row shows the fastest. The line below the table names the kernels."""
    table, errors = [], _largest_errors(rows)
    kernel_of = {name: kernel for row in rows for name, kernel in row["kernels"].items()}
    for row in rows:
        times, size = row["microseconds"], row["shape"].removeprefix(_setup(row) + SEPARATOR)
        cells = {OURS: "", DEFAULT: "", **_times(row)}
        others = sorted(times.keys() - {OURS, DEFAULT}, key=times.get)
        table.append(
            {_setup(row): size, "floor": figure(row["floor"]), OURS: cells[OURS], DEFAULT: cells[DEFAULT]}
            | {"best other": f"{cells[others[0]]}, {others[0]}" if others else ""}
        )
    legend = (
        f"{name} is `{kernel}`"
        + (f", with a relative error up to {errors[name]:.4f}" if name in errors else "")
        for name, kernel in kernel_of.items()
    )
    return f"{markdown(table)}\n\nHere {'; '.join(legend)}." if kernel_of else markdown(table)


def _kernel(row: Row) -> dict[str, str]:
    return {HEADINGS[row["suite"]]: row["shape"], "floor": figure(row["floor"]), OURS: "", **_times(row)}


def _times(row: Row) -> dict[str, str]:
    times, cells = row["microseconds"], {}
    for name, time in times.items():
        cells[name] = figure(time) + (f" ({time / times[OURS]:.2f})" if OURS in times.keys() - {name} else "")
    return cells | {name: "failed" for name in row["failures"] if name not in times}


def _largest_errors(rows: Iterable[Row]) -> dict[str, float]:
    errors: dict[str, float] = {}
    for row in rows:
        errors |= {name: max(error, errors.get(name, 0)) for name, error in row.get("errors", {}).items()}
    return errors


def accuracy(rows: list[Row]) -> list[str]:
    """The attention's largest error, and how many tokens are routed differently alone and in a batch."""
    errors = _largest_errors(row for row in rows if row["suite"] == "attention")
    worst = [
        {"Attention against float64": name, "largest relative error": f"{error:.4f}"}
        for name, error in errors.items()
    ]
    changes = [
        {
            "Tokens that differ alone and in the batch": f"{row['shape']}, {name}",
            "in an expert": f"{counts['experts']:,}",
            "in a weight": f"{counts['weights']:,}",
        }
        for row in rows
        for name, counts in row.get("changes", {}).items()
        if name in PACKAGES
    ]
    return [markdown(table) for table in (worst, changes) if table]


def servers(rows: list[Row]) -> str:
    """Below the table, it names whatever replaced an engine's defaults."""
    table = markdown({HEADINGS["serve"]: label(row), "unit": row["unit"], **_change(row)} for row in rows)
    notes = (f"- {row['server']} ran with `{row['overrides']}`." for row in rows if row.get("overrides"))
    return f"{table}\n\n{chr(10).join(dict.fromkeys(notes))}".strip()


def host(rows: list[Row]) -> str:
    heading = "CPU µs a layer, mixed step"
    return markdown({heading: label(row), **_change(row, "engine", "ours")} for row in rows)


def _change(row: Row, off: str = "off", on: str = "on") -> dict[str, str]:
    cells = {off: figure(row["off"]), on: figure(row["on"]), "change": f"{row['change']:+.1%}"}
    cells["95% interval"] = f"{row['low']:+.1%} to {row['high']:+.1%}"
    if "starts" in row:
        cells["starts"] = str(row["starts"])
    return cells


def traces(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        pairs = {kind: (before, row["on"][kind]) for kind, before in row["off"].items()}
        return {kind: " → ".join(map(figure, pair)) if any(pair) else "" for kind, pair in pairs.items()}

    return markdown({"GPU ms in one round, off → on": label(row), **cells(row)} for row in rows)


def _compared(rows: list[Row]) -> str:
    return markdown(
        {
            "Ours, against the stored result": what,
            "stored": figure(stored) if stored else "none",
            "now": figure(now),
            "change": f"{now / stored - 1:+.1%}" if stored else "",
        }
        for what, stored, now in map(dict.values, rows)
    )


def label(row: Row) -> str:
    """The name of a row of `bench serve` or `bench host`."""
    return f"{row['server']}, {row['what']}" if "server" in row else f"{row['engine']} {row['part']}"


def markdown(rows: Iterable[dict[str, str]]) -> str:
    """Each row maps headings to cells."""
    return tabulate(list(rows), headers="keys", tablefmt="pipe", disable_numparse=True)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
