"""Export a worker's table as Prometheus gauges.

They are written to two places: `PROMETHEUS_MULTIPROC_DIR`, from which the engine serves `/metrics`, and a
`.prom` file beside the status file, for a textfile collector. Neither reader can tell that a worker has
ended, so both are `transient` files, which are removed when it does.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import transient
from .parts import PARTS, PROBE
from .status import files_of_absent_workers, status_file, worker_name

MULTIPROC_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
MULTIPROC_PREFIX = "gauge_livemax_minimax-plugin-"
"""The engine's collector reads the metric type and mode from the name. It lets `live` files disappear."""
MULTIPROC_BYTES = 65_536
PART_GAUGE, PROBE_GAUGE = "minimax_plugin_part", "minimax_plugin_probe"
HELP = {
    PART_GAUGE: "1 if minimax_plugin runs this part in all of a worker's layers that have it, "
    "0 if the engine runs any",
    PROBE_GAUGE: "1 if the probe of the experts' activation gave this verdict in any of a worker's layers",
}
VERDICTS = ("confirmed", "inconclusive", "wrong")


def samples(status: dict[str, Any]) -> Iterator[tuple[str, dict[str, str], bool]]:
    """Each sample's gauge, labels and value."""
    for role, table in (("target", status), *(("draft", draft) for draft in status["drafts"])):
        labels = {"rank": str(status["rank"]), "role": role, "worker": worker_name()}
        for part in (*PARTS, PROBE):
            runs = {row["runs"] for row in table["parts"] if row["part"] == part} - {"nothing"}
            if runs and part == PROBE:
                for verdict in VERDICTS:
                    yield PROBE_GAUGE, {**labels, "verdict": verdict}, verdict in runs
            elif runs:
                yield PART_GAUGE, {**labels, "part": part}, runs == {"plugin"}


@dataclass(eq=False)
class _Collector:
    """Not `Gauge` objects: they would write to `PROMETHEUS_MULTIPROC_DIR` too, and fail if it is missing."""

    status: dict[str, Any]

    def collect(self) -> list[Any]:
        from prometheus_client import Metric

        metrics = {name: Metric(name, text, "gauge") for name, text in HELP.items()}
        for name, labels, value in samples(self.status):
            metrics[name].add_sample(name, labels, value)
        return [metric for metric in metrics.values() if metric.samples]


def write_textfile(name: str, status: dict[str, Any]) -> None:
    # Imported late: the first import reads `MULTIPROC_VARIABLE`, which the engine may not have set yet.
    from prometheus_client import generate_latest

    file = status_file(name)
    transient.remove_abandoned(each.with_suffix(".prom") for each in files_of_absent_workers(file.parent))
    with transient.replacing(file.with_suffix(".prom")) as temporary:
        temporary.write_bytes(generate_latest(_Collector(status)))


def write_multiproc(status: dict[str, Any]) -> None:
    """The plugin has a file to itself, so removing it cannot take any of the engine's metrics along."""
    from prometheus_client.mmap_dict import MmapedDict, mmap_key

    folder = Path(os.environ[MULTIPROC_VARIABLE])
    transient.remove_abandoned(folder.glob(f"{MULTIPROC_PREFIX}*.db"))
    with transient.replacing(folder / f"{MULTIPROC_PREFIX}{worker_name()}.db") as temporary:
        # Allocated first: on a full disk, a write through the memory map would kill the worker with SIGBUS.
        temporary.write_bytes(bytes(MULTIPROC_BYTES))
        values = MmapedDict(str(temporary))
        for name, labels, value in samples(status):
            key = mmap_key(name, name, list(labels), list(labels.values()), HELP[name])
            values.write_value(key, value, timestamp=0.0)
        values.close()
