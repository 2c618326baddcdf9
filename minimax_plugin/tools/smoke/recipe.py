"""A recipe: one TOML file that says how to serve a model on an engine."""

import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, Field

from ...checkpoint.values import Count, CountOrZero, Flag, Lenient
from ...engines.core import options
from ..arguments import ENGINES
from ..errors import CannotRun

FOLDER = Path(__file__).parents[2] / "recipes"
TINY_MODELS = ("tiny-m2", "tiny-m3")
MAX_BYTES, MAX_DEPTH = 2**20, 32
SET_BY_SMOKE = ("model", "model-path", "plugin", "host", "port", "nnodes", "node-rank", "api-key")


def _model(text: str, info: pydantic.ValidationInfo) -> str:
    """Resolve `text` relative to the recipe's folder if that path exists. Otherwise leave it as it is."""
    path = Path(str(info.context)) / Path(text).expanduser()
    return str(path.resolve()) if path.exists() and text not in TINY_MODELS else text


def _task_folder(text: str, info: pydantic.ValidationInfo) -> str:
    if not Path(folder := _model(text, info)).is_dir():
        raise ValueError(f"{folder!r} is not a folder")
    return folder


def flag_name(text: str) -> str:
    """A flag's canonical name: `--a_b.c_d` becomes `a-b.c_d`."""
    name, dot, rest = text.strip().lstrip("-").partition(".")
    return name.replace("_", "-") + dot + rest


def _flags(table: Mapping[str, Any]) -> dict[str, Any]:
    spelt: dict[str, str] = {}
    for key, value in table.items():
        name = flag_name(key)
        if spelt.setdefault(name, key) != key:
            raise ValueError(f"{spelt[name]} and {key} are both --{name}; keep one")
        if name in SET_BY_SMOKE:
            raise ValueError(f"smoke sets --{name} itself; take it out")
        if key in Recipe.model_fields:
            raise ValueError(f"{key} is a key of the recipe, not a flag; move it above [flags]")
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} is not the name of a flag")
        try:
            json.dumps(value)
        except TypeError:
            raise ValueError(f"{name} holds a date or a time; put it in quotes") from None
    return {flag_name(key): value for key, value in table.items()}


def _environment(table: Mapping[str, Any]) -> dict[str, str]:
    for name, value in table.items():
        if not name.isidentifier() or not isinstance(value, str | int | float):
            raise ValueError(f"{name!r} must be a variable's name, set to text or a number")
        if name == options.VARIABLE:
            raise ValueError(f"smoke sets {name} itself; choose the parts with the key plugin")
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in table.items()}


Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class _Table(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Even required keys have a default, since a file may leave them to the one that it extends."""

    def but(self, **changes: Any) -> Self:
        """A copy with these fields replaced. A value of `None` leaves its field as it is."""
        return self.model_copy(update={key: new for key, new in changes.items() if new is not None})

    def over(self, inherited: Self) -> Self:
        """`inherited`, with the keys that this table sets. Inner tables are merged likewise."""
        changes = {key: getattr(self, key) for key in self.model_fields_set}
        for key, own in changes.items():
            if (old := getattr(inherited, key)) and isinstance(own, dict | _Table):
                changes[key] = old | own if isinstance(own, dict) else own.over(old)
        return inherited.but(**changes)


class Accuracy(_Table, frozen=True):
    task: Text = ""
    metric: Text = "exact_match,flexible-extract"
    shots: CountOrZero = 5
    limit: Count | None = None
    published: Annotated[float, Field(ge=0, le=1), Lenient] | None = None
    task_folder: Annotated[Text, AfterValidator(_task_folder)] | None = None


class Recipe(_Table, frozen=True):
    extends: Text = ""
    engine: Annotated[Literal[ENGINES], Lenient] = ""  # type: ignore[valid-type]
    model: Annotated[Text, AfterValidator(_model)] = ""
    """`tiny-m2`, `tiny-m3`, a folder, or a name on Hugging Face."""
    about: Text = ""
    has_run: Text = "The recipe does not say."
    plugin: Annotated[Text, AfterValidator(lambda text: str(options.parse(text)))] = options.NAME
    nodes: Count = 1
    ready_seconds: Count = 900
    context: Count | None = None
    """The context length, for a server that does not state it."""
    trained: Flag | None = None
    flags: Annotated[dict[str, Any], AfterValidator(_flags)] = {}
    environment: Annotated[dict[str, Any], AfterValidator(_environment)] = {}
    accuracy: Accuracy | None = None


def shipped() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.toml"))


def load_recipe(name: str) -> Recipe:
    """`name` is a file, or one of the recipes that come with the package."""
    file = _find(name, Path())
    recipe = _read(file, ())
    for key in ("engine", "model"):
        if not getattr(recipe, key):
            raise CannotRun(f"{file}: {key} is missing")
    if recipe.accuracy and not recipe.accuracy.task:
        raise CannotRun(f"{file}: task is missing from [accuracy]")
    return recipe


def _find(name: str, folder: Path) -> Path:
    for file in (folder / name, folder / f"{name}.toml"):
        if file.is_file():
            return file.resolve()
    if (stem := name.removesuffix(".toml")) in shipped():
        return (FOLDER / f"{stem}.toml").resolve()
    raise CannotRun(f"no file or recipe is named {name!r}{_hint(name, shipped())}")


def _read(file: Path, extending: tuple[Path, ...]) -> Recipe:
    """The file's keys, merged over those that it inherits. `extending` are the files that led here."""
    try:
        if file in extending:
            raise ValueError("it extends itself")
        if len(extending) == MAX_DEPTH:
            raise ValueError(f"over {MAX_DEPTH} recipes are chained by extends, from {extending[0].name}")
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"over {MAX_BYTES // 2**20} MiB, which is too large for a recipe")
        data = file.read_bytes()
        keys = tomllib.loads(data.decode(json.detect_encoding(data)))
        own = Recipe.model_validate(keys, context=file.parent)
    except tomllib.TOMLDecodeError as error:
        raise CannotRun(f"{file}: not valid TOML: {error}") from None
    except pydantic.ValidationError as error:
        raise CannotRun(f"{file}: {_describe(error.errors()[0])}") from None
    except RecursionError:
        raise CannotRun(f"{file}: its lists or tables are nested too deep") from None
    except UnicodeDecodeError as error:
        raise CannotRun(f"{file}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except (ValueError, RuntimeError) as error:
        raise CannotRun(f"{file}: {error}") from None
    if not own.extends:
        return own
    # That the inherited recipe has been run says nothing about this one.
    return own.over(_read(_find(own.extends, file.parent), (*extending, file))).but(has_run=own.has_run)


def _describe(error: Mapping[str, Any]) -> str:
    *table, key = error["loc"]
    if error["type"] == "extra_forbidden":
        where, kind = (" in [accuracy]", Accuracy) if table else ("", Recipe)
        return f"unknown key {key!r}{where}{_hint(key, [*kind.model_fields])}"
    if error["type"] == "value_error":
        return f"in {key}, {error['ctx']['error']}"
    if error["type"] in ("dict_type", "model_type"):
        return f"{key} must be a table, which opens with [{key}]"
    return f"{key} must {error['msg'].split('should ')[-1]}, got {error['input']!r}"


def _hint(given: str, known: list[str]) -> str:
    close = difflib.get_close_matches(given.lower(), known, 1)
    return f"; did you mean {close[0]!r}?" if close else f"; the choices are {', '.join(known)}"
