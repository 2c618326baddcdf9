"""Results saved from `bench --json`: one run, or several under the key `runs`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat

from ...checkpoint.config_file import read_json
from ...checkpoint.values import parse
from ..errors import CannotRun
from .baselines import OURS
from .table import conditions, label

Run = dict[str, Any]
TABLES = ("rows", "host", "servers", "traces")


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Kernel(_Open):
    suite: str
    shape: str
    microseconds: dict[str, PositiveFloat]


class _Host(_Open):
    engine: str
    part: str
    on: PositiveFloat


class _Server(_Open):
    server: str
    what: str
    on: PositiveFloat


class _Run(_Open):
    rows: list[_Kernel]
    host: list[_Host] = []
    servers: list[_Server] = []


def read(file: Path) -> list[Run]:
    saved = read_json(file)
    try:
        runs = parse(list[_Run], saved["runs"], "runs") if "runs" in saved else [parse(_Run, saved)]
    except ValueError as error:
        raise CannotRun(f"{file}: not what `bench --json` prints: {error}") from None
    return [run.model_dump() for run in runs]


def merge(runs: list[Run]) -> list[Run]:
    """Join the runs that had the same card and versions, as processes that took turns on one GPU do.

    A shape that several of them timed gets all their columns, each from the first run that timed it.
    Any other row comes from the first run that has it.
    """
    joined: dict[str, Run] = {}
    for run in runs:
        first = joined.setdefault(conditions(run), {**run, "missing": {}, **{key: [] for key in TABLES}})
        first["missing"] |= run.get("missing", {})
        for key in TABLES:
            known = {label_in(key, row): row for row in first[key]}
            for row in run.get(key, ()):
                if (same := known.get(label_in(key, row))) is None:
                    first[key].append(dict(row))
                elif key == "rows":
                    _join(same, row)
    return list(joined.values())


def _join(first: dict[str, Any], later: dict[str, Any]) -> None:
    """A column's error, kernel and failure go with its time."""
    mine, theirs = first["microseconds"].keys(), later["microseconds"].keys()
    for key, columns in later.items():
        if isinstance(columns, dict):
            kept = {name: each for name, each in first[key].items() if name in mine or name not in theirs}
            first[key] = kept | {name: each for name, each in columns.items() if name not in {*mine, *kept}}


def shape_of(row: dict[str, Any]) -> str:
    return f"{row['suite']} {row['shape']}"


def label_in(key: str, row: dict[str, Any]) -> str:
    """What identifies a row within its table, which is one of `TABLES`."""
    return shape_of(row) if key == "rows" else label(row)


def compare(run: Run, earlier: list[Run]) -> list[dict[str, Any]]:
    """Our figure in each row of `run`, with the first stored figure for that row, if there is one."""
    before = dict(figure for stored in reversed(earlier) for figure in _ours(stored))
    return [{"what": what, "stored": before.get(what), "now": now} for what, now in _ours(run)]


def _ours(run: Run) -> Iterator[tuple[str, float]]:
    for row in run["rows"]:
        if OURS in row["microseconds"]:
            yield shape_of(row), row["microseconds"][OURS]
    yield from ((f"host {label(row)}", row["on"]) for row in run["host"])
    yield from ((label(row), row["on"]) for row in run["servers"])
