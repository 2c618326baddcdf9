"""Whether the plugin ran, by its workers' status files."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...engines.core.status import STATUS_VARIABLE, living_workers
from .answers import Skipped, Wrong

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Expected:
    parts: frozenset[str] | None = None
    workers: int | None = None


def plugin_ran(folder: Path | None, expected: Expected) -> str:
    if folder is None:
        raise Skipped(
            f"not visible from here: start the server with {STATUS_VARIABLE}, and give --status-dir"
        )
    workers = _workers(folder)
    rows = [row for _, its_rows in workers for row in its_rows]
    if not workers and expected.parts != frozenset():
        raise Wrong(f"no worker reported the plugin in {folder}")
    for row in rows:
        if row["runs"] == "wrong":
            raise Wrong(f"the experts compute another activation, on {row['detail']}")
    if expected.workers not in (None, len(workers)):
        names = ", ".join(name for name, _ in workers)
        raise Wrong(f"--workers is {expected.workers}, but {len(workers)} reported: {names}")
    running = dict.fromkeys(row["part"] for row in rows if row["runs"] == "plugin")
    left = "; ".join(
        dict.fromkeys(f"{row['part']}: {row['detail']}" for row in rows if row["runs"] == "engine")
    )
    if expected.parts is not None:
        for name, its_rows in workers:
            _require_just(expected.parts, name, its_rows)
        if nowhere := expected.parts - set(running):
            raise Wrong(f"no worker runs {', '.join(sorted(nowhere))}")
    elif not running:
        raise Wrong(f"every part was left to the engine ({left})")
    count = f" in {len(workers)} workers" if len(workers) > 1 else ""
    return (", ".join(running) or "no part") + count + (f" (left to the engine: {left})" if left else "")


def _workers(folder: Path) -> list[tuple[str, Rows]]:
    """Each one's name and rows. A process that loads several models writes a file for each."""
    rows: dict[str, Rows] = defaultdict(list)
    names = {}
    for status in living_workers(folder):
        process, rank = status["process"], status.get("rank")
        key = json.dumps(process, sort_keys=True)
        names[key] = f"process {process.get('pid')}" if rank is None else f"rank {rank}"
        rows[key] += status["parts"]
    return [(names[key], rows[key]) for key in rows]


def _require_just(parts: frozenset[str], worker: str, rows: Rows) -> None:
    """A pipeline stage may hold no layer for a part. Its row then says that nothing runs."""
    for row in rows:
        if row["runs"] == "plugin" and row["part"] not in parts:
            raise Wrong(f"{worker} runs {row['part']}, which --require does not list")
        if row["runs"] == "engine" and row["part"] in parts:
            raise Wrong(f"{worker} left {row['part']} to the engine: {row['detail']}")
    if unreported := parts - {row["part"] for row in rows}:
        raise Wrong(f"{worker} does not report {', '.join(sorted(unreported))}")
