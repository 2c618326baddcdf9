"""`python -m docs.publish [FILE ...]` redraws the pages' figures from `performance.json`, the stored result.

Files from `bench --json` are first merged and put at its start. Their rows replace the stored ones that have
the same label.
"""

import json
import re
import statistics
import sys
from pathlib import Path

from minimax_plugin.tools.bench import labels, serve, stored, table
from minimax_plugin.tools.bench.baselines import OURS
from minimax_plugin.tools.bench.plot import plot
from minimax_plugin.tools.bench.table import Row

from . import headline

DOCS = Path(__file__).parent
PAGES = (DOCS.parent / "README.md", DOCS / "benchmarks.md")
FIGURES = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def gather(runs: list[stored.Run], key: str) -> list[Row]:
    """The rows of one table, each with the GPU that it was measured on."""
    rows = [{**row, "card": run["card"]} for run in runs for row in run.get(key, ())]
    return sorted(rows, key=_place_in_the_benchmark) if key in ("servers", "traces") else rows


def _place_in_the_benchmark(row: Row) -> int:
    """One set-up's rows can come from several runs. Those of workloads that no longer exist go last."""
    matches = [labels.is_chosen(table.label(row), [case.label]) for case in serve.cases()]
    return [*matches, True].index(True)


def conditions(runs: list[stored.Run], key: str) -> str:
    """One line for each stack that measured this kind of row."""
    labels: dict[str, dict[str, None]] = {}
    for run in runs:
        for row in run.get(key, ()):
            labels.setdefault(table.conditions(run), {})[row.get("server") or row.get("engine") or ""] = None
    if len(labels) == 1:
        return next(iter(labels))
    return "\n".join(f"- {'; '.join(names)}: {stack}" for stack, names in labels.items())


def prefill_summary(rows: list[Row]) -> str:
    """The attention's prefills, as the best baseline's time over ours."""
    ratios: dict[str, list[float]] = {}
    for row in (row for row in rows if row["suite"] == "attention" and "decode" not in row["shape"]):
        (dtype, _, choices), times = row["shape"].split(), row["microseconds"]
        best = min(time for name, time in times.items() if name != OURS)
        ratios.setdefault(f"{dtype}, {choices}", []).append(best / times[OURS])
    summaries = {"geometric mean": statistics.geometric_mean, "worst": min, "best": max}
    return table.markdown(
        {"Prefill, the best baseline's time over ours": kind, "shapes": str(len(each))}
        | {name: f"{summary(each):.2f}" for name, summary in summaries.items()}
        for kind, each in ratios.items()
    )


def kernels(runs: list[stored.Run], suites: tuple[str, ...]) -> list[str]:
    """Each run's rows of these suites, under its conditions."""
    parts = []
    for run in runs:
        if rows := [row for row in run["rows"] if row["suite"] in suites]:
            parts += [f"{table.conditions(run)}\n{table.kernel_method(run)}", *table.kernels(rows)]
    return parts


def figures(runs: list[stored.Run]) -> dict[str, list[str]]:
    rows, servers = gather(runs, "rows"), gather(runs, "servers")
    failed = table.failures([row for row in rows if row["suite"] == "experts"])
    return {
        "headline": [headline.table(servers)],
        "servers": [conditions(runs, "servers"), table.servers(servers)],
        "traces": [table.traces(gather(runs, "traces"))],
        "host": [conditions(runs, "host"), table.host(gather(runs, "host"))],
        "kernels": kernels(runs, ("router", "decode", "prefill", "topk")),
        "attention": [prefill_summary(rows), *kernels(runs, ("attention",))],
        "gate": kernels(runs, ("gate",)),
        "experts": [*kernels(runs, ("experts",)), *failed] or ["No run is stored."],
    }


def redrawn(page: Path, runs: list[stored.Run]) -> str:
    drawn = {name: "\n\n".join(parts) for name, parts in figures(runs).items()}
    return FIGURES.sub(lambda found: f"{found[1]}\n{drawn[found[2]]}\n\n{found[3]}", page.read_text("utf-8"))


def add(files: list[Path], result: Path) -> None:
    new = stored.merge([run for file in files for run in stored.read(file)])
    old = stored.read(result)
    for key in stored.TABLES:
        replaced = {stored.label_in(key, row) for row in gather(new, key)}
        for run in old:
            run[key] = [row for row in run.get(key, ()) if stored.label_in(key, row) not in replaced]
    runs = [run for run in new + old if any(run.get(key) for key in stored.TABLES)]
    rounded = json.loads(json.dumps(runs), parse_float=lambda text: float(f"{float(text):.5g}"))
    result.write_text('{"runs": [\n' + ",\n".join(map(_as_lines, rounded)) + "\n]}\n", "utf-8")


def _as_lines(run: stored.Run) -> str:
    """JSON with one line for each row."""

    def text(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"   {json.dumps(row)}" for row in value) + "\n  ]"
        return json.dumps(value)

    return " {\n" + ",\n".join(f"  {json.dumps(key)}: {text(value)}" for key, value in run.items()) + "\n }"


if __name__ == "__main__":
    if sys.argv[1:]:
        add([*map(Path, sys.argv[1:])], DOCS / "performance.json")
    saved = stored.read(DOCS / "performance.json")
    for each in PAGES:
        each.write_text(redrawn(each, saved), "utf-8")
    headline.plot(gather(saved, "servers"), DOCS / "headline.png")
    # The experts' rows would triple the height of the kernels' plot.
    drawn = [row for row in gather(saved, "rows") if row["suite"] != "experts"]
    cards = dict.fromkeys(row["card"] for row in drawn)
    (DOCS / "performance.png").unlink(missing_ok=True)  # `plot` never overwrites a file.
    plot({"card": " or ".join(cards), "rows": drawn, "servers": []}, DOCS / "performance.png")
