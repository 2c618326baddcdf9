"""What a server's own `/metrics` page shows of the plugin."""

import contextlib
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from ..engines.core.gauges import PART_GAUGE
from .client import Client, NoReply
from .replies import MALFORMED, BadReply

HOW_TO_SHOW = (
    "start vLLM with PROMETHEUS_MULTIPROC_DIR set to an empty folder, or SGLang with --enable-metrics"
)


class Gauges(NamedTuple):
    workers: dict[str, set[str]]
    """For each worker that has gauges, by its HOST-PID, the parts that the plugin runs in it."""
    conclusive: bool
    """Whether the page would show the plugin if it ran. By default, vLLM's leaves out its workers' gauges."""

    @property
    def parts(self) -> list[str]:
        return sorted(set().union(*self.workers.values()))


def read_gauges(client: Client) -> Gauges:
    try:
        lines = client.page("/metrics").splitlines()
    except (NoReply, BadReply, *MALFORMED):
        lines = []
    workers: dict[str, set[str]] = {}
    for line in lines:
        if line.startswith(PART_GAUGE + "{"):
            with contextlib.suppress(ValueError, LookupError):  # A line that we did not write shows nothing.
                (family,) = text_string_to_metric_families(line)
                labels, value = family.samples[0].labels, family.samples[0].value
                workers.setdefault(labels["worker"], set()).update([labels["part"]] if value == 1 else [])
    return Gauges(workers, bool(workers) or any(line.startswith("sglang:") for line in lines))
