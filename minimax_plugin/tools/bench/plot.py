"""Benchmark results as a picture: each baseline's time over ours, shape by shape."""

import itertools
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ..plots import save_plot
from .baselines import OURS
from .experts.layer import DEFAULT
from .table import HEADINGS, label

STYLES = {
    "torch": ("#999999", "v"),
    "vLLM": ("#0072b2", "o"),
    "vLLM at 1M": ("#56b4e9", "P"),
    "vLLM per token": ("#56b4e9", "X"),
    "vLLM prefill": ("#56b4e9", "^"),
    "SGLang": ("#d55e00", "s"),
    "FlashInfer": ("#009e73", "D"),
}
TICKS = (0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50, 100)


def plot(results: dict[str, Any], file: Path) -> None:
    timed = (row for row in results["rows"] if OURS in row["microseconds"])
    panels = {
        HEADINGS[suite]: {row["shape"]: _ratios(row) for row in rows}
        for suite, rows in itertools.groupby(timed, lambda row: row["suite"])
    }
    for row in results["servers"]:
        engine = row["server"].split()[0]
        panels.setdefault(HEADINGS["serve"], {})[label(row)] = {engine: 1 / (1 + row["change"])}
    heights = [len(shapes) + 2 for shapes in panels.values()] or [1]
    figure = Figure(figsize=(9, 1.2 + 0.19 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    handles, every = {}, [1.0]
    for axes, (title, shapes) in zip(grid, panels.items(), strict=False):
        axes.axvspan(0.01, 1, color="#fbe9e7", linewidth=0)
        for height, ratios in enumerate(shapes.values()):
            every += ratios.values()
            for name, ratio in ratios.items():
                colour, marker = STYLES[name]
                handles[name] = axes.scatter(ratio, height, s=22, color=colour, marker=marker, zorder=3)
        axes.set_yticks(range(len(shapes)), list(shapes), fontsize=8)
        axes.set_ylim(len(shapes) - 0.5, -0.5)
        axes.set_title(title, loc="left", fontsize=10)
        axes.grid(color="#dddddd", linewidth=0.5)
    last = grid[-1]
    last.set_xscale("log")
    last.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    last.xaxis.set_minor_locator(NullLocator())
    last.set_xlim(min(every) / 1.2, max(every) * 1.2)
    last.set_xlabel(f"Their time over ours on one {results['card']}. In the shade, we are slower.")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(STYLES), frameon=False)
    save_plot(figure, file)


def _ratios(row: dict[str, Any]) -> dict[str, float]:
    """The experts' default backend is drawn under its engine's name."""
    engine = row["shape"].split()[0]
    times = {engine if name == DEFAULT else name: time for name, time in row["microseconds"].items()}
    return {name: time / times[OURS] for name, time in times.items() if name in STYLES}
