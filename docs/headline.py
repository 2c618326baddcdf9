"""The README's table and plot: the change in time that each set-up's client sees with the plugin."""

import json
import re
import zlib
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from minimax_plugin.tools.bench import serve
from minimax_plugin.tools.bench.serve.workloads import SCATTERED
from minimax_plugin.tools.bench.table import Row, markdown

COLUMNS = ("TPOT, concurrency 1", "TPOT, concurrency 16", "TTFT, 8K cold", "TTFT, 128K cold", "TTFT, 1M cold")
LONG_CONTEXT = " with a long context"
"""Those servers differ from their set-up's others only in the size of the cache."""
MARKERS = "osD^vPX"


def by_setup(rows: list[Row]) -> dict[tuple[str, str], dict[str, Row]]:
    """For each set-up and GPU, its rows by workload."""
    setups: dict[tuple[str, str], dict[str, Row]] = {}
    for row in (row for row in rows if row["what"] != SCATTERED.name):  # That one would overstate the gain.
        setup = (row["server"].removesuffix(LONG_CONTEXT), row["card"].split()[1])
        setups.setdefault(setup, {})[row["what"]] = row
    return setups


def table(rows: list[Row]) -> str:
    return markdown(
        {"Set-up": setup, "GPU": gpu} | {what: _cell(found.get(what)) for what in COLUMNS}
        for (setup, gpu), found in by_setup(rows).items()
    )


def _cell(row: Row | None) -> str:
    if row is None:
        return "not timed"
    return f"{'~' if row['low'] <= 0 <= row['high'] else ''}{row['change']:+z.0%}"


def checksum(rows: list[Row]) -> str:
    """The picture carries it, so that a test can tell whether it was drawn from the stored rows."""
    return f"{zlib.crc32(json.dumps(rows).encode()):08x}"


def plot(rows: list[Row], file: Path) -> None:
    setups = by_setup(rows)
    workloads = sorted({what for found in setups.values() for what in found}, key=_in_reading_order)
    figure = Figure(figsize=(9, 1.5 + 0.38 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    for number, ((setup, gpu), found) in enumerate(setups.items()):
        offset, colour = 0.7 * ((number + 0.5) / len(setups) - 0.5), f"C{number}"
        heights = [workloads.index(what) + offset for what in found]
        change, low, high = ([row[key] for row in found.values()] for key in ("change", "low", "high"))
        axes.hlines(heights, low, high, color=colour, linewidth=1)
        axes.scatter(
            change,
            heights,
            s=22,
            color=colour,
            marker=MARKERS[number % len(MARKERS)],
            label=f"{setup} ({gpu})",
        )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), workloads, fontsize=9)
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.set_yticks([line + 0.5 for line in range(len(workloads) - 1)], minor=True)
    axes.tick_params(axis="y", which="both", length=0)
    axes.grid(axis="y", which="minor", color="#dddddd", linewidth=0.5)
    axes.grid(axis="x", color="#dddddd", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("Change in time with the plugin, and its 95% interval. Further left is faster.")
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(file, dpi=100, metadata={"Description": checksum(rows)})


def _in_reading_order(what: str) -> tuple[int, int, str]:
    """TPOT by concurrency, then the other TPOT and the TTFT rows as they are timed, and then the agents."""
    if concurrency := re.search(r"concurrency (\d+)", what):
        return -1, int(concurrency[1]), what
    names = [case.workload.name for case in serve.cases()]
    return (int(what.startswith("TTFT")), names.index(what), what) if what in names else (2, 0, what)
