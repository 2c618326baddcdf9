"""The "plugin ran" check, which reads the workers' status files."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ...engines.core.status import STATUS_VARIABLE, living_workers
from ..metrics import HOW_TO_SHOW, Gauges
from .answers import Skipped, Wrong


class Expected(NamedTuple):
    parts: frozenset[str] | None = None
    workers: int | None = None


class Worker(NamedTuple):
    title: str
    """What messages call it."""
    host: str
    name: str
    """HOST-PID, as in its gauges' `worker` label."""
    rows: list[dict[str, Any]]


def plugin_ran(folder: Path | None, expected: Expected, gauges: Gauges | None = None) -> str:
    """`gauges` are those of a server that someone else started. They must show that the folder is its own."""
    if folder is None:
        raise Skipped(
            f"not visible from here: start the server with {STATUS_VARIABLE}, and give --status-dir"
        )
    workers = _read_workers(folder)
    if gauges is None:
        return _judge(workers, folder, expected)
    if gauges.workers:
        workers = _of_this_server(workers, gauges, folder)
        elsewhere = sum(worker.name not in gauges.workers for worker in workers)
        remark = f"; {elsewhere} on other nodes, which its /metrics do not cover" if elsewhere else ""
        return _judge(workers, folder, expected) + remark
    found = _judge(workers, folder, expected)
    if not workers:  # A server without the plugin has neither status files nor gauges.
        return found if gauges.conclusive else f"{found}, but {folder} is not shown to be this server's"
    if gauges.conclusive:
        raise Wrong(f"{folder} is another server's: this one's /metrics show no worker with the plugin")
    unproven = f"{folder} is not shown to be this server's, whose /metrics have no gauge of the plugin"
    verdict = Skipped if expected == Expected() else Wrong
    raise verdict(f"{unproven}; {HOW_TO_SHOW}. The folder says: {found}")


def _of_this_server(workers: list[Worker], gauges: Gauges, folder: Path) -> list[Worker]:
    """The workers that its gauges name, and those on other nodes, since a node serves only its own gauges."""
    if missing := sorted(gauges.workers.keys() - {worker.name for worker in workers}):
        raise Wrong(f"{folder} is not this server's: it lacks {', '.join(missing)}, which /metrics names")
    hosts = {worker.host for worker in workers if worker.name in gauges.workers}
    return [worker for worker in workers if worker.name in gauges.workers or worker.host not in hosts]


def _judge(workers: list[Worker], folder: Path, expected: Expected) -> str:
    rows = [row for worker in workers for row in worker.rows]
    if not workers and expected.parts != frozenset():
        raise Wrong(f"no worker reported the plugin in {folder}")
    for row in rows:
        if row["runs"] == "wrong":
            raise Wrong(f"the experts compute another activation, on {row['detail']}")
    if expected.workers not in (None, len(workers)):
        titles = ", ".join(worker.title for worker in workers)
        raise Wrong(f"--workers is {expected.workers}, but {len(workers)} reported: {titles}")
    running = dict.fromkeys(row["part"] for row in rows if row["runs"] == "plugin")
    left = "; ".join(
        dict.fromkeys(f"{row['part']}: {row['detail']}" for row in rows if row["runs"] == "engine")
    )
    if expected.parts is not None:
        for worker in workers:
            _require_exactly(expected.parts, worker)
        if nowhere := expected.parts - set(running):
            raise Wrong(f"no worker runs {', '.join(sorted(nowhere))}")
    elif not running:
        raise Wrong(f"every part was left to the engine ({left})")
    count = f" in {len(workers)} workers" if len(workers) > 1 else ""
    return (", ".join(running) or "no part") + count + (f" (left to the engine: {left})" if left else "")


def _read_workers(folder: Path) -> list[Worker]:
    """A process that loads several models writes a file for each, and counts as one worker."""
    workers: dict[str, Worker] = {}
    for status in living_workers(folder):
        process, rank = status["process"], status.get("rank")
        host, pid = str(process["machine"]).partition(" ")[0], process.get("pid")
        new = Worker(f"process {pid}" if rank is None else f"rank {rank}", host, f"{host}-{pid}", [])
        workers.setdefault(json.dumps(process, sort_keys=True), new).rows.extend(status["parts"])
    return list(workers.values())


def _require_exactly(parts: frozenset[str], worker: Worker) -> None:
    """A pipeline stage may hold no layer for a part. Its row then says that nothing runs."""
    for row in worker.rows:
        if row["runs"] == "plugin" and row["part"] not in parts:
            raise Wrong(f"{worker.title} runs {row['part']}, which --require does not list")
        if row["runs"] == "engine" and row["part"] in parts:
            raise Wrong(f"{worker.title} left {row['part']} to the engine: {row['detail']}")
    if unreported := parts - {row["part"] for row in worker.rows}:
        raise Wrong(f"{worker.title} does not report {', '.join(sorted(unreported))}")
