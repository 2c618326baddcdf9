"""Results saved from `bench --json`: one run, or several under the key `runs`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat, TypeAdapter, ValidationError

from ...checkpoint.config_file import read_json
from ..errors import CannotRun
from .baselines import OURS

Run = dict[str, Any]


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
        return [
            run.model_dump() for run in TypeAdapter(list[_Run]).validate_python(saved.get("runs", [saved]))
        ]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:])) or "runs"
        raise CannotRun(f"{file}: not what `bench --json` prints: {place!r}: {first['msg']}") from None


def compare(run: Run, earlier: list[Run]) -> list[dict[str, Any]]:
    """Our figure in each row of `run`, beside the first that was stored for that row, if any was."""
    before = dict(figure for stored in reversed(earlier) for figure in _ours(stored))
    return [{"what": what, "stored": before.get(what), "now": now} for what, now in _ours(run)]


def _ours(run: Run) -> Iterator[tuple[str, float]]:
    for row in run["rows"]:
        if OURS in row["microseconds"]:
            yield f"{row['suite']} {row['shape']}", row["microseconds"][OURS]
    yield from ((f"host {row['engine']} {row['part']}", row["on"]) for row in run["host"])
    yield from ((f"{row['server']}, {row['what']}", row["on"]) for row in run["servers"])
