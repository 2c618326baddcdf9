"""What was measured on each kind of GPU: our tile configs, and where our kernels beat the engines'.

The user's file, from `minimax-plugin tune`, is laid over a shipped one. Importing this imports no torch.
"""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from ..checkpoint.config_file import ConfigError
from ..common.card import card_of
from . import schema
from .schema import TIMED_PARTS, ExpertSizes, TunedFile, file_name

T = TypeVar("T")
FOLDER_VARIABLE = "MINIMAX_PLUGIN_TUNED_DIR"
CACHE_NAME = "minimax_plugin"
SHIPPED = Path(__file__).parent
SHIPPED_MARK = " (shipped)"
H100, OTHER = "NVIDIA H100 80GB HBM3", "other"
UNTIMED = "ours has not been timed on this GPU; run `minimax-plugin tune`, or name the part to run it"
UNUSABLE = {
    "failed": "ours raised an error or gave a wrong result during `minimax-plugin tune`",
    "unsupported": "`minimax-plugin tune` found that ours cannot replace the engine's default kernel here",
}


@dataclass(frozen=True)
class Tuning:
    gpu: str
    """The name of the GPU that it was chosen for."""
    values: TunedFile
    source: str
    """The path of the user's file, or the name of the shipped one."""
    problem: str | None = None
    """Why the user's file is not used, if there is one."""

    def held_back(self, part: str, engine: str, family: str | None, dtype: object = None) -> str | None:
        """Why a part runs only if it is named, or `None`. Without `dtype`, a win in any is enough."""
        if not family or part not in (*TIMED_PARTS, "experts"):
            return None
        wins: list[Any] | None
        if part == "experts":
            kinds = {schema.SCOPE.sub("", key) for key in self.values.experts}
            timed = [each for kind in kinds if (each := self.expert_sizes(kind, engine, family))]
            wins = [each for each in timed if each.any_win] if timed else None
        else:
            wins = _find(self.values.parts, part, engine, family)
        name = str(dtype).removeprefix("torch.")
        if wins and (dtype is None or name in wins):
            return None
        if reason := self.unusable(part, engine, family):
            return reason
        if wins is None:
            return UNTIMED
        if not wins:
            return f"for {family.upper()}, ours is slower in some batches; name the part to run it"
        return f"ours has not been measured to win in {name} on this GPU; name the part to run it"

    def unusable(self, part: str, engine: str, family: str | None) -> str | None:
        """Why `tune` left a part to the engine, if that was not for its speed."""
        why = _find(self.values.unusable, part, engine, family)
        return UNUSABLE[why] if why else None

    def expert_sizes(self, key: str, engine: str, family: str | None) -> ExpertSizes | None:
        return _find(self.values.experts, key, engine, family)

    def min_draft_rows(self, engine: str) -> int | None:
        return _find(self.values.min_draft_rows, "attention", engine, "m3")

    @property
    def checksum(self) -> str:
        """Of the choices alone, so that two runs of `tune` that chose alike give the same one."""
        choices = json.dumps(self.values.model_dump(exclude={"gpu", "measured"}), sort_keys=True)
        return f"{zlib.crc32(choices.encode()):08x}"

    def summary(self) -> dict[str, Any]:
        return {"file": self.source, "checksum": self.checksum, "problem": self.problem}


def _find(table: Mapping[str, T], key: str, engine: str, family: str | None) -> T | None:
    scoped = (f"{engine} {family} {key}", f"{family} {key}", key)
    return next((table[each] for each in scoped if each in table), None)


def folder() -> Path:
    """Where the user's files are."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    # Unlike `Path.expanduser`, this does not raise for a container's user who has no home.
    return Path(os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or caches / CACHE_NAME))  # noqa: PTH111


@cache
def shipped(gpu: str = H100, hopper: bool = True) -> Tuning:
    """A GPU without a file of its own takes the H100's tiles, and on Hopper its choices too."""
    path = SHIPPED / file_name(gpu)
    if not path.is_file():
        path = SHIPPED / file_name(H100 if hopper else OTHER)
    values = schema.read(path)
    tiles = values.tiles or dict(shipped().values.tiles)
    return Tuning(gpu, values.model_copy(update={"tiles": tiles}), path.name + SHIPPED_MARK)


def load(gpu: str, hopper: bool) -> Tuning:
    base, path = shipped(gpu, hopper), folder() / file_name(gpu)
    try:
        if path.exists():
            return Tuning(gpu, base.values.updated(schema.read(path)), str(path))
        if os.environ.get(FOLDER_VARIABLE):
            return replace(base, problem=f"{FOLDER_VARIABLE} is set, but there is no {path}")
    except ConfigError as error:
        return replace(base, problem=str(error))
    except OSError as error:
        return replace(base, problem=f"{path}: {error.strerror}")
    return base


@cache
def for_gpu(gpu: str, hopper: bool) -> Tuning:
    """Read once in a process, so that its kernels and its adapters agree."""
    return load(gpu, hopper)


def current() -> Tuning:
    """For this process's GPU. Without one, as in Triton's interpreter, the H100's."""
    import torch

    if not torch.cuda.is_available() or torch.version.hip:
        return shipped()
    card = card_of()
    return for_gpu(card.name, card.is_hopper)
