"""A recipe: one TOML file that says how to serve a model on an engine."""

import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    create_model,
)

from ...checkpoint import values
from ...engines.core import options
from ..arguments import ENGINES
from ..errors import CannotRun

FOLDER = Path(__file__).parents[2] / "recipes"
TINY_MODELS = ("tiny-m2", "tiny-m3")
TABLES = ("flags", "environment", "accuracy")
MAX_BYTES, MAX_EXTENDS_DEPTH = 2**20, 32
SET_BY_SMOKE = ("model", "model-path", "plugin", "host", "port", "nnodes", "node-rank", "api-key")


def _as(kind: Any) -> BeforeValidator:
    """Convert a value as leniently as a model's config does, so that 600, 600.0 and "600" are the same."""
    return BeforeValidator(lambda value, info: values.parse(kind, value, info.field_name))


def _model(text: str, info: ValidationInfo) -> str:
    """Resolve `text` relative to the recipe's folder if that path exists. Otherwise leave it as it is."""
    path = Path(str(info.context)) / Path(text).expanduser()
    return str(path.resolve()) if path.exists() and text not in TINY_MODELS else text


def _task_folder(text: str, info: ValidationInfo) -> str:
    if not Path(folder := _model(text, info)).is_dir():
        raise ValueError(f"task_folder {folder!r} is not a folder")
    return folder


def _share(share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError(f"published must be between 0 and 1, got {share:g}")
    return share


def flag_name(text: str) -> str:
    """A flag's canonical name: `--a_b.c_d` becomes `a-b.c_d`."""
    name, dot, rest = text.strip().lstrip("-").partition(".")
    return name.replace("_", "-") + dot + rest


def _flags(table: Mapping[str, Any]) -> dict[str, Any]:
    spelt: dict[str, str] = {}
    for key, value in table.items():
        name = flag_name(key)
        if spelt.setdefault(name, key) != key:
            raise ValueError(f"{spelt[name]} and {key} in [flags] are both --{name}; keep one")
        if name in SET_BY_SMOKE:
            raise ValueError(f"smoke sets --{name} itself; take it out of [flags]")
        if key in _keys(Recipe):
            raise ValueError(f"{key} is a key of the recipe, not a flag; move it above [flags]")
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} in [flags] is not the name of a flag")
        try:
            json.dumps(value)
        except TypeError:
            raise ValueError(f"{name} in [flags] holds a date or a time; put it in quotes") from None
    return {flag_name(key): value for key, value in table.items()}


def _environment(table: Mapping[str, Any]) -> dict[str, str]:
    for name, value in table.items():
        if not name.isidentifier() or not isinstance(value, str | int | float):
            raise ValueError(f"{name!r} in [environment] must be a variable's name, set to text or a number")
        if name == options.VARIABLE:
            raise ValueError(f"smoke sets {name} itself; choose the parts with the key plugin")
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in table.items()}


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Count = Annotated[int, _as(values.Count)]


@dataclass(frozen=True)
class Accuracy:
    task: Text
    metric: Text = "exact_match,flexible-extract"
    shots: Annotated[int, _as(values.CountOrZero)] = 5
    limit: Count | None = None
    published: Annotated[float, _as(Annotated[float, values.Lenient]), AfterValidator(_share)] | None = None
    task_folder: Annotated[Text, AfterValidator(_task_folder)] | None = None


@dataclass(frozen=True)
class Recipe:
    engine: Annotated[str, _as(Annotated[Literal[ENGINES], values.Lenient])]
    model: Annotated[Text, AfterValidator(_model)]
    """`tiny-m2`, `tiny-m3`, a folder, or a name on Hugging Face."""
    about: Text = ""
    has_run: Text = "The recipe does not say."
    plugin: Annotated[Text, AfterValidator(lambda text: str(options.parse(text)))] = options.NAME
    nodes: Count = 1
    ready_seconds: Count = 900
    context: Count | None = None
    """The context length, for a server that does not state it."""
    trained: Annotated[bool, _as(values.Flag)] | None = None
    flags: Annotated[Mapping[str, Any], AfterValidator(_flags)] = field(default_factory=dict)
    environment: Annotated[Mapping[str, Any], AfterValidator(_environment)] = field(default_factory=dict)
    accuracy: (
        Annotated[Accuracy, PlainValidator(lambda keys, info: _validate_keys(Accuracy, keys, info.context))]
        | None
    ) = None

    def but(self, **changes: Any) -> "Recipe":
        """A copy with these fields replaced. A value of `None` leaves its field as it is."""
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
    """The file's keys, merged over those that it inherits. `extending` are the files that led here."""
    try:
        if file in extending:
            raise ValueError("it extends itself")
        if len(extending) == MAX_EXTENDS_DEPTH:
            raise ValueError(
                f"over {MAX_EXTENDS_DEPTH} recipes are chained by extends, from {extending[0].name}"
            )
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"over {MAX_BYTES // 2**20} MiB, which is too large for a recipe")
        data = file.read_bytes()
        keys = _validate_keys(Recipe, tomllib.loads(data.decode(json.detect_encoding(data))), file.parent)
    except tomllib.TOMLDecodeError as error:
        raise CannotRun(f"{file}: not valid TOML: {error}") from None
    except ValidationError as error:
        raise CannotRun(f"{file}: {_describe(error.errors()[0])}") from None
    except RecursionError:
        raise CannotRun(f"{file}: its lists or tables are nested too deep") from None
    except UnicodeDecodeError as error:
        raise CannotRun(f"{file}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except (ValueError, RuntimeError) as error:
        raise CannotRun(f"{file}: {error}") from None
    if "extends" not in keys:
        return keys
    inherited = _read(_find(keys.pop("extends"), file.parent), (*extending, file))
    inherited.pop("has_run", None)
    tables = {key: {**inherited[key], **keys[key]} for key in TABLES if key in inherited and key in keys}
    return {**inherited, **keys, **tables}


def _keys(kind: type) -> dict[str, Any]:
    return ({"extends": Text} if kind is Recipe else {}) | kind.__annotations__


def _validate_keys(kind: type, keys: object, folder: object) -> dict[str, Any]:
    """Validate the keys that one file sets. The file that it extends may set the rest."""
    optional: dict[str, Any] = {key: (hint, None) for key, hint in _keys(kind).items()}
    model = create_model(kind.__name__, __config__=ConfigDict(extra="forbid"), **optional)
    return {key: value for key, value in model.model_validate(keys, context=folder) if value is not None}


def _describe(error: Mapping[str, Any]) -> str:
    *table, key = error["loc"]
    if error["type"] == "extra_forbidden":
        where, kind = (" in [accuracy]", Accuracy) if table else ("", Recipe)
        return f"unknown key {key!r}{where}{_hint(key, [*_keys(kind)])}"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if key in TABLES:
        return f"{key} must be a table, which opens with [{key}]"
    return f"{key} must be text, got {error['input']!r}"


def _hint(given: str, known: list[str]) -> str:
    close = difflib.get_close_matches(given.lower(), known, 1)
    return f"; did you mean {close[0]!r}?" if close else f"; the choices are {', '.join(known)}"
