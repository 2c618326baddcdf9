"""Tell the operator what a worker runs: in the log, in a status file and in Prometheus gauges."""

import logging
import os
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from ...tuning import SHIPPED_MARK
from . import gauges
from .parts import PROBE
from .report import Report
from .status import STATUS_VARIABLE, stack, write_status


def publish(report: Report, logger: logging.Logger) -> None:
    """Log whatever is new about a model and its drafts, and rewrite the status file and the gauges."""
    for model in (report, *report.drafts):
        for level, text in _messages(model):
            if text not in model.logged:
                model.logged.add(text)
                logger.log(level, "%s", text)
    name = f"{id(report):x}"
    for what, variable, write in (
        ("status file", STATUS_VARIABLE, partial(write_status, name)),
        ("gauges", STATUS_VARIABLE, partial(gauges.write_textfile, name)),
        ("gauges", gauges.MULTIPROC_VARIABLE, gauges.write_multiproc),
    ):
        if folder := os.environ.get(variable):
            try:
                drafts = list(map(_status, report.drafts))
                worker = {**stack(), "tuning": report.tuned.summary(), "drafts": drafts}
                write({"engine": report.engine.distribution, **_status(report), **worker})
            except Exception as error:  # Monitoring must never stop a server.
                cause = f"it cannot write to {variable}={folder}: {error}"
                logger.warning("minimax_plugin: this worker serves without its %s: %s", what, cause)


def _status(report: Report) -> dict[str, Any]:
    tests = [
        {"part": part, "case": str(test), **outcome.summary()}
        for (part, test), outcome in report.self_tests.items()
    ]
    return {"model": report.family, "parts": list(map(asdict, report.rows())), "self_tests": tests}


def _messages(report: Report) -> Iterator[tuple[int, str]]:
    engine, rows = report.engine, report.rows()
    if report.wanted and engine.notice and not (report.dropped or report.target):
        yield logging.WARNING, f"minimax_plugin: {engine.notice}"
    if report.tuned.problem and not report.target:
        yield (
            logging.WARNING,
            f"minimax_plugin: {report.tuned.problem}. It uses {report.tuned.source} instead",
        )
    if not (report.target or report.tuned.source.endswith(SHIPPED_MARK)):
        yield logging.INFO, f"minimax_plugin: the tuned file is {report.tuned.source}"
    for part, reason in report.dropped.items():
        tested = f"{engine.name} {', '.join(engine.tested)}"
        yield logging.WARNING, f"minimax_plugin: {part} stays with the engine: {reason}. Tested: {tested}"
    for (part, test), outcome in report.self_tests.items():
        subject = f"minimax_plugin: the self-test of {part} ({test})"
        if outcome.failure:
            yield logging.WARNING, f"{subject} failed: {outcome.failure}\n{outcome.traceback}".strip()
        else:
            yield logging.INFO, f"{subject} passed in {outcome.seconds:.2f} s, compiling included"
    fell_back = any(row.runs == "engine" and row.part in report.asked for row in rows)
    unconfirmed = any(row.part == PROBE and row.runs != "confirmed" for row in rows)
    foreign_draft = report.target and not report.family  # No part applies to it, so that is no warning.
    yield logging.WARNING if (fell_back or unconfirmed) and not foreign_draft else logging.INFO, str(report)
