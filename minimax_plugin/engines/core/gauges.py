"""A worker's table as Prometheus gauges.

Where the engine gathers its workers' metrics through `PROMETHEUS_MULTIPROC_DIR`, they reach its `/metrics`.
They are also written beside the status file, for a collector of text files.
"""

import contextlib
from typing import Any

from .parts import PARTS
from .status import ended_workers, status_file, worker_name

SHARED_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
NAME = "minimax_plugin_part"
MEANING = (
    "1 if minimax_plugin runs this part in all of a worker's layers that have it, 0 if the engine runs any"
)


def write_gauges(name: str, status: dict[str, Any]) -> None:
    # Not before now: it reads `SHARED_VARIABLE` when it is first imported.
    from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

    registry = CollectorRegistry()
    labels = ("part", "rank", "role", "worker")
    gauge = Gauge(NAME, MEANING, labels, registry=registry, multiprocess_mode="livemax")
    for role, table in (("target", status), *(("draft", draft) for draft in status["drafts"])):
        for part in PARTS:
            if runs := {row["runs"] for row in table["parts"] if row["part"] == part} - {"nothing"}:
                gauge.labels(part, status["rank"], role, worker_name()).set(runs == {"plugin"})
    if file := status_file(name):
        write_to_textfile(str(file.with_suffix(".prom")), registry)
        for ended in ended_workers(file.parent):  # A collector cannot tell that they are stale.
            with contextlib.suppress(OSError):
                ended.with_suffix(".prom").unlink()
