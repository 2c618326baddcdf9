"""The results as two tables and a verdict."""

from collections.abc import Iterable, Sequence
from typing import Any

VERDICTS = {
    "passed": "Passed: the second server drifts from the first no further than rounding explains.",
    "failed": "Failed: the servers differ by more than rounding.",
    "unjudged": "No verdict.",
}


def _table(rows: Iterable[Sequence[str]]) -> str:
    """A row's last cell, which may be a remark, does not widen its column."""
    rows = list(rows)
    widths = [
        max((len(row[at]) for row in rows if at < len(row) - 1), default=0) for at in range(len(rows[0]))
    ]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _drift(row: dict[str, Any]) -> list[str]:
    figures = ("-" if row[key] is None else f"{row[key]:.4f}" for key in ("drift", "yardstick", "limit"))
    return [
        row["what"],
        f"{row['tokens']:,}",
        *figures,
        ": ".join(filter(None, [row["verdict"], row["detail"]])),
    ]


def _timing(row: dict[str, Any]) -> list[str]:
    if "change" not in row:
        return [row["what"], row["detail"]]
    times = (f"{row[side]:,.2f}" for side in ("stock", "plugin"))
    if "detail" in row:
        return [row["what"], *times, "-", row["detail"]]
    return [row["what"], *times, f"{row['change']:+.1%}", f"{row['low']:+.1%} to {row['high']:+.1%}"]


def render(results: dict[str, Any]) -> str:
    tables = (
        (("Mean drift of log-probabilities", "tokens", "plugin", "stock", "limit", ""), _drift, "drift"),
        (("Milliseconds", "stock", "plugin", "change", "95% interval"), _timing, "timings"),
    )
    parts = [_table([heads, *map(cells, results[key])]) for heads, cells, key in tables if results[key]]
    if parts and results.get("notes"):
        parts.append("\n".join(results["notes"]))
    if not results["error"] or results["verdict"] == "failed":
        parts.append(VERDICTS[results["verdict"]])
    return "\n\n".join(parts)
