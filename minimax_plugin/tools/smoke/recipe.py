"""A recipe: one TOML file that says how to serve a model on an engine."""

import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...config_file import read_bytes
from ...engines import switch
from ...values import as_bool, as_choice, as_int, as_number
from ..errors import CannotRun

FOLDER = Path(__file__).parents[2] / "recipes"
ENGINES = ("vllm", "sglang", "transformers")
TINY_MODELS = ("tiny-m2", "tiny-m3")
TABLES = ("flags", "environment", "accuracy")
SET_BY_SMOKE = ("model", "model-path", "plugin", "host", "port", "nnodes", "node-rank", "api-key")


@dataclass(frozen=True)
class Accuracy:
    task: str
    metric: str = "exact_match,flexible-extract"
    shots: int = 5
    limit: int | None = None
    published: float | None = None
    task_folder: str | None = None


@dataclass(frozen=True)
class Recipe:
    engine: str
    model: str
    """`tiny-m2`, `tiny-m3`, a folder, or a name on Hugging Face."""
    about: str = ""
    has_run: str = "The recipe does not say."
    plugin: str = switch.NAME
    nodes: int = 1
    ready_seconds: int = 900
    context: int | None = None
    """For a server that does not state its own."""
    trained: bool | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    accuracy: Accuracy | None = None

    def but(self, **changes: Any) -> "Recipe":
        """With every change that is not `None`."""
        return dataclasses.replace(self, **{key: new for key, new in changes.items() if new is not None})


def shipped() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.toml"))


def load_recipe(name: str) -> Recipe:
    """`name` is a file, or one of the recipes that come with the package."""
    file = _find(name, Path())
    keys = _read(file, ())
    for key in ("engine", "model"):
        if key not in keys:
            raise CannotRun(f"{file}: {key} is missing")
    if "accuracy" in keys:
        if "task" not in keys["accuracy"]:
            raise CannotRun(f"{file}: task is missing from [accuracy]")
        keys["accuracy"] = Accuracy(**keys["accuracy"])
    return Recipe(**keys)


def _find(name: str, folder: Path) -> Path:
    for file in (folder / name, folder / f"{name}.toml"):
        if file.is_file():
            return file.resolve()
    if (stem := name.removesuffix(".toml")) in shipped():
        return (FOLDER / f"{stem}.toml").resolve()
    raise CannotRun(f"no file or recipe is named {name!r}{_hint(name, shipped())}")


def _read(file: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    try:
        if file in extending:
            raise ValueError("it extends itself")
        data = read_bytes(file)
        keys = tomllib.loads(data.decode(json.detect_encoding(data)))
        base = _text("extends", keys.pop("extends")) if "extends" in keys else None
        _known(keys, ["extends", *_fields(Recipe)], "")
        keys = {key: _value(key, value, file.parent) for key, value in keys.items()}
    except tomllib.TOMLDecodeError as error:
        raise CannotRun(f"{file}: not valid TOML: {error}") from None
    except (ValueError, RuntimeError) as error:
        raise CannotRun(f"{file}: {error}") from None
    if base is None:
        return keys
    inherited = _read(_find(base, file.parent), (*extending, file))
    inherited.pop("has_run", None)
    tables = {key: {**inherited[key], **keys[key]} for key in TABLES if key in inherited and key in keys}
    return {**inherited, **keys, **tables}


def _value(key: str, value: Any, folder: Path) -> Any:
    match key:
        case "engine":
            return as_choice(key, value, ENGINES)
        case "model":
            text = _text(key, value)
            return text if text in TINY_MODELS else _beside(folder, text)
        case "plugin":
            return str(switch.parse(_text(key, value)))
        case "nodes" | "ready_seconds" | "context" | "limit":
            return as_int(key, value, 1)
        case "shots":
            return as_int(key, value, 0)
        case "trained":
            return as_bool(key, value)
        case "published":
            if not 0 <= (share := as_number(key, value)) <= 1:
                raise ValueError(f"published must be between 0 and 1, got {share:g}")
            return share
        case "task_folder":
            if not Path(tasks := _beside(folder, _text(key, value))).is_dir():
                raise ValueError(f"task_folder {tasks!r} is not a folder")
            return tasks
        case "flags":
            return dict(_flag(name, given) for name, given in _table(key, value).items())
        case "environment":
            return {name: _variable(name, given) for name, given in _table(key, value).items()}
        case "accuracy":
            _known(_table(key, value), _fields(Accuracy), " in [accuracy]")
            return {name: _value(name, given, folder) for name, given in value.items()}
    return _text(key, value)


def flag_name(text: str) -> str:
    """Without its dashes in front, and with dashes for underscores up to any dotted field."""
    name, dot, rest = text.strip().lstrip("-").partition(".")
    return name.replace("_", "-") + dot + rest


def _flag(key: str, value: Any) -> tuple[str, Any]:
    if (name := flag_name(key)) in SET_BY_SMOKE:
        raise ValueError(f"smoke sets --{name} itself; take it out of [flags]")
    if key in ("extends", *_fields(Recipe)):
        raise ValueError(f"{key} is no flag; move it above [flags]")
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"{name!r} in [flags] is not the name of a flag")
    try:
        json.dumps(value)
    except TypeError:
        raise ValueError(f"{name} in [flags] holds a date or a time; put it in quotes") from None
    return name, value


def _variable(name: str, value: Any) -> str:
    if not name.isidentifier() or not isinstance(value, str | int | float):
        raise ValueError(f"{name!r} in [environment] must be a variable's name, set to text or a number")
    if name == switch.VARIABLE:
        raise ValueError(f"smoke sets {name} itself; choose the parts with the key plugin")
    return str(int(value) if isinstance(value, bool) else value)


def _beside(folder: Path, text: str) -> str:
    """A path, if it is one from the recipe's own folder; else the text as it stands."""
    path = folder / Path(text).expanduser()
    return str(path.resolve()) if path.exists() else text


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{key} must be text, got {value!r}")
    return value.strip()


def _table(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be a table, which opens with [{key}]")
    return value


def _fields(kind: type) -> list[str]:
    return [each.name for each in dataclasses.fields(kind)]


def _known(keys: Iterable[str], known: list[str], where: str) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"unknown key {key!r}{where}{_hint(key, known)}")


def _hint(given: str, known: list[str]) -> str:
    close = difflib.get_close_matches(given.lower(), known, 1)
    return f"; did you mean {close[0]!r}?" if close else f"; the choices are {', '.join(known)}"
