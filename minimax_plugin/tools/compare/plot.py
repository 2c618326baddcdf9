"""Plot each drift beside its noise floor and limit, and each timing's change with its interval."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..plots import save_plot

MARKS = {
    "yardstick": ("stock against itself", "#999999", "s"),
    "limit": ("limit", "#d55e00", "|"),
    "drift": ("plugin against stock", "#0072b2", "o"),
}


def plot(results: dict[str, Any], file: Path) -> None:
    drifts = [row for row in results["drift"] if row["tokens"]]
    timings = [row for row in results["timings"] if "change" in row]
    figure = Figure(figsize=(9, 2.4 + 0.3 * (len(drifts) + len(timings))), layout="constrained")
    figure.suptitle(f"Verdict: {results['verdict']}")
    above, below = figure.subplots(2, height_ratios=[len(drifts) + 1, len(timings) + 1])
    for key, (label, colour, marker) in MARKS.items():
        values = [float("nan") if row[key] is None else row[key] for row in drifts]
        above.plot(values, range(len(drifts)), marker, color=colour, label=label, markersize=8)
    above.set_xlim(left=0)
    above.set_xlabel("Mean absolute drift of log-probabilities" + ("" if drifts else ": not measured"))
    above.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(MARKS), frameon=False)
    for height, row in enumerate(timings):
        if "detail" in row:
            below.annotate(row["detail"], (0.5, height), xycoords=("axes fraction", "data"), ha="center")
            continue
        below.plot([100 * row["low"], 100 * row["high"]], [height, height], color="#0072b2")
        below.plot(100 * row["change"], height, "o", color="#0072b2")
    below.axvline(0, color="#999999")
    below.set_xlabel("Change in time with the plugin, %, and its 95% interval. Left is faster.")
    for axes, rows in ((above, drifts), (below, timings)):
        axes.set_yticks(range(len(rows)), [row["what"] for row in rows])
        axes.set_ylim(max(len(rows), 1) - 0.5, -0.5)
        axes.grid(color="#dddddd", linewidth=0.5)
    save_plot(figure, file)
