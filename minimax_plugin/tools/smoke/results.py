"""The checks' results: printed as they come, then summed up in a line or as JSON."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..terminal import one_line

VERDICTS = ("passed", "failed", "skipped")
NAME_WIDTH = 19
DETAIL_CHARACTERS = 400


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str
    detail: str
    seconds: float


@dataclass
class Results:
    """With `as_json`, progress goes to stderr, which leaves stdout to the JSON."""

    as_json: bool = False
    checks: list[Result] = field(default_factory=list)

    def say(self, *lines: str) -> None:
        print(*map(one_line, lines), sep="\n", file=sys.stderr if self.as_json else sys.stdout, flush=True)

    def add(self, results: Iterable[Result], total: int) -> None:
        for number, result in enumerate(results, 1):
            result = replace(result, detail=one_line(result.detail, DETAIL_CHARACTERS))
            self.checks.append(result)
            self.say(
                f"{number:4}/{total}  {result.verdict:8}{result.name:{NAME_WIDTH}} "
                f"{result.seconds:5.1f} s  {result.detail}"
            )

    def count(self, verdict: str) -> int:
        return sum(check.verdict == verdict for check in self.checks)

    def __str__(self) -> str:
        return ", ".join(f"{self.count(verdict)} {verdict}" for verdict in VERDICTS)

    def summary(self, error: str | None) -> dict[str, Any]:
        counts = {verdict: self.count(verdict) for verdict in VERDICTS}
        return {"checks": list(map(asdict, self.checks)), **counts, "error": error}
