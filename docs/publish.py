"""`python -m docs.publish` redraws the pages' figures from `performance.json`, the one stored result."""

import re
from pathlib import Path

from minimax_plugin.tools.bench import stored, table
from minimax_plugin.tools.bench.contenders import OURS
from minimax_plugin.tools.bench.plot import plot
from minimax_plugin.tools.bench.serve.workloads import SCATTERED
from minimax_plugin.tools.bench.table import Row

DOCS = Path(__file__).parent
PAGES = (DOCS.parent / "README.md", DOCS / "performance.md")
FIGURES = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PEERS = ("vLLM", "SGLang", "FlashInfer")
HEADLINE_KERNELS = {
    ("router", "M2 64"): "Router, M2, 64 tokens",
    ("prefill", "bf16 1,8K,128K"): "Indexer, 8K new tokens on 128K, bf16",
    ("prefill", "fp8 1,8K,128K"): "The same in fp8",
    ("decode", "bf16 1,1,128K"): "Indexer, one decode step at 128K, bf16",
    ("topk", "1,1M,2048"): "Top 2,048 of one row of 1M",
}


def gather(runs: list[stored.Run], key: str) -> list[Row]:
    return [row for run in runs for row in run.get(key, ())]


def conditions(runs: list[stored.Run], key: str) -> str:
    """One line for each stack that measured this kind of row."""
    labels: dict[str, dict[str, None]] = {}
    for run in runs:
        for row in run.get(key, ()):
            labels.setdefault(table.conditions(run), {})[row.get("server") or row.get("engine") or ""] = None
    if len(labels) == 1:
        return next(iter(labels))
    return "\n".join(f"- {', '.join(names)}: {stack}" for stack, names in labels.items())


def clock_headline(rows: list[Row]) -> str:
    """Scattered choices would flatter us, and are left out."""
    changes: dict[str, dict[str, str]] = {}
    for row in (row for row in rows if row["what"] != SCATTERED.name):
        unsure = "~" if row["low"] <= 0 <= row["high"] else ""
        changes.setdefault(row["what"], {})[row["server"]] = f"{unsure}{row['change']:+.0%}".replace(
            "-0%", "+0%"
        )
    servers = list(dict.fromkeys(row["server"] for row in rows))
    cells = [[what, *(each.get(server, "") for server in servers)] for what, each in changes.items()]
    return table.markdown([["Change in time", *servers], *cells])


def kernel_headline(rows: list[Row]) -> str:
    times = {(row["suite"], row["shape"]): row["microseconds"] for row in rows}
    cells = [
        [title, *(table.figure(times[key][name]) if name in times[key] else "" for name in (OURS, *PEERS))]
        for key, title in HEADLINE_KERNELS.items()
    ]
    return table.markdown([["Microseconds", OURS, *PEERS], *cells])


def kernels(runs: list[stored.Run], suites: tuple[str, ...]) -> list[str]:
    """Each run's rows of these suites, under its conditions."""
    parts = []
    for run in runs:
        if rows := [row for row in run["rows"] if row["suite"] in suites]:
            parts += [f"{table.conditions(run)}\n{table.kernel_method(run)}", *table.kernels(rows)]
    return parts


def figures(runs: list[stored.Run]) -> dict[str, list[str]]:
    servers = gather(runs, "servers")
    return {
        "clock": [clock_headline(servers)],
        "peers": [kernel_headline(gather(runs, "rows"))],
        "servers": [conditions(runs, "servers"), table.servers(servers)],
        "traces": [table.traces(gather(runs, "traces"))],
        "host": [conditions(runs, "host"), table.host(gather(runs, "host"))],
        "kernels": kernels(runs, ("router", "decode", "prefill", "topk")),
        "attention": kernels(runs, ("attention",)),
    }


def redrawn(page: Path, runs: list[stored.Run]) -> str:
    drawn = {name: "\n\n".join(parts) for name, parts in figures(runs).items()}
    return FIGURES.sub(lambda found: f"{found[1]}\n{drawn[found[2]]}\n\n{found[3]}", page.read_text("utf-8"))


if __name__ == "__main__":
    saved = stored.read(DOCS / "performance.json")
    for each in PAGES:
        each.write_text(redrawn(each, saved), "utf-8")
    together = {key: gather(saved, key) for key in ("rows", "servers")}
    plot({"card": saved[0]["card"], **together}, DOCS / "performance.png")
