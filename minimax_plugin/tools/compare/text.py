"""The results of `compare` as text: two tables, the notes and the verdict."""

from typing import Any

from tabulate import tabulate

VERDICTS = {
    "passed": "Passed: the second server drifts from the first no further than rounding explains.",
    "failed": "Failed: the servers differ by more than rounding.",
    "unjudged": "No verdict.",
}
DRIFT_HEADERS = ("Mean drift of log-probabilities", "tokens", "plugin", "stock", "limit", "")
TIMING_HEADERS = ("Milliseconds", "stock", "plugin", "change", "95% interval")


def _drift_cells(row: dict[str, Any]) -> list[str]:
    figures = ("-" if row[key] is None else f"{row[key]:.4f}" for key in ("drift", "yardstick", "limit"))
    verdict = ": ".join(filter(None, [row["verdict"], row["detail"]]))
    return [row["what"], f"{row['tokens']:,}", *figures, verdict]


def _timing_cells(row: dict[str, Any]) -> list[str]:
    times = (f"{row[side]:,.2f}" if side in row else "-" for side in ("stock", "plugin"))
    if "detail" in row:
        return [row["what"], *times, "-", row["detail"]]
    return [row["what"], *times, f"{row['change']:+.1%}", f"{row['low']:+.1%} to {row['high']:+.1%}"]


def render(results: dict[str, Any]) -> str:
    tables = {
        DRIFT_HEADERS: list(map(_drift_cells, results["drift"])),
        TIMING_HEADERS: list(map(_timing_cells, results["timings"])),
    }
    parts = [
        tabulate(rows, headers, "plain", disable_numparse=True) for headers, rows in tables.items() if rows
    ]
    if parts and results.get("notes"):
        parts.append("\n".join(results["notes"]))
    if not results["error"] or results["verdict"] == "failed":
        parts.append(VERDICTS[results["verdict"]])
    return "\n\n".join(parts)
