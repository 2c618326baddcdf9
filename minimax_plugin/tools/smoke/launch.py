"""Turn a recipe into the command that starts its server."""

import importlib.util
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...checkpoint.config import load_config
from ...engines.core import options
from .. import secrets
from ..errors import CannotRun, require
from ..seeded import MARK
from ..terminal import printable
from .recipe import TINY_MODELS, Recipe, load_recipe
from .server import HOST, free_port

PROGRAMS = {
    "vllm": ["-c", "from vllm.entrypoints.cli.main import main; main()"],
    "sglang": ["-c", "from sglang.cli.main import main; main()"],
    "transformers": ["-m", "minimax_plugin.engines.transformers.serve"],
}
"""Each runs in our own interpreter, because an engine on the PATH may not have the plugin installed."""
TRANSFORMERS_SERVER_NEEDS = ("transformers", "accelerate", "fastapi", "uvicorn", "rich", "PIL", "requests")
"""vLLM and SGLang install transformers, but not all that its own server imports."""
RENDEZVOUS_PORT = 29_500
"""The port on node 0 that the other nodes of a server connect to."""
PUBLISHED = {"m2": "m2.7-fp8", "m3": "m3-mxfp8"}
"""A real checkpoint without a recipe gets these recipes' flags, except the ones that depend on its GPUs."""
PARALLELISM_FLAGS = ("tensor-parallel-size", "tp-size")


@dataclass(frozen=True)
class Launch:
    engine: str
    arguments: list[str]
    port: int
    variables: dict[str, str]

    @property
    def command(self) -> list[str]:
        return [sys.executable, *PROGRAMS[self.engine], *self.arguments]

    @property
    def environment(self) -> dict[str, str]:
        """Overrides the user's variables, which could switch the plugin on or make the server want a key."""
        return {options.VARIABLE: "0", **self.variables, "VLLM_API_KEY": ""}

    def __str__(self) -> str:
        """The command as one would type it, with secrets masked."""
        program = ["python", *PROGRAMS[self.engine]] if self.engine == "transformers" else [self.engine]
        variables = (
            f"{name}={'...' if secrets.NAME.search(name) else _quoted(value)}"
            for name, value in self.variables.items()
        )
        return " ".join([*variables, *map(_quoted, [*program, *secrets.without_values(self.arguments)])])


def _quoted(word: str) -> str:
    """Quoted for a shell, safe to print, and with secrets masked."""
    word = secrets.masked(word)
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


@dataclass(frozen=True)
class Placement:
    """What the command line adds to a recipe: extra engine flags, and this node's place in a cluster."""

    engine_flags: Sequence[str] = ()
    head: str | None = None
    node_rank: int = 0


def named_model(text: str) -> str:
    """Resolve `--model`: to an existing folder, else to a tiny model's name, else leave it as it is."""
    if Path(text).is_dir():
        return str(Path(text).resolve())
    tiny = f"tiny-{text.lower().removeprefix('tiny-')}"
    return tiny if tiny in TINY_MODELS else text


def default_recipe(engine: str | None, model: str | None) -> tuple[Recipe, str]:
    """The recipe for a tiny model or a checkpoint folder, and why it has that engine."""
    engine, why = (engine, "asked for") if engine else _default_engine()
    model = model or "tiny-m3"
    if model in TINY_MODELS:
        return load_recipe(f"{model}-{engine}"), why
    if not Path(model).is_dir():
        raise CannotRun(f"{model} is not a folder; the model is m2, m3 or a checkpoint folder")
    family = load_config(model).family
    if engine == "transformers" or is_seeded(model):
        return load_recipe(f"tiny-{family}-{engine}").but(model=model), why
    recipe = load_recipe(f"{PUBLISHED[family]}-{engine}")
    flags = {name: value for name, value in recipe.flags.items() if name not in PARALLELISM_FLAGS}
    return recipe.but(model=model, flags=flags), why


def is_seeded(model: str) -> bool:
    """Whether this is one of our untrained checkpoints."""
    try:
        return model in TINY_MODELS or (Path(model) / MARK).is_file()
    except (OSError, ValueError):  # The path may be any text that a server gave.
        return False


def _default_engine() -> tuple[str, str]:
    if not _has_gpu():
        return "transformers", "there is no GPU"
    if not importlib.util.find_spec("vllm"):
        return "transformers", "vLLM is not installed"
    return "vllm", "vLLM and a GPU are present"


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def require_engine(recipe: Recipe) -> None:
    for package in TRANSFORMERS_SERVER_NEEDS if recipe.engine == "transformers" else [recipe.engine]:
        require(package, recipe.engine)
    if recipe.engine != "transformers" and recipe.flags.get("device") != "cpu" and not _has_gpu():
        raise CannotRun(f"{recipe.engine} needs a CUDA GPU and none is visible; try --engine transformers")


def with_checkpoint(recipe: Recipe, work: Path) -> Recipe:
    """Write the tiny checkpoint that the recipe names, if it names one."""
    if recipe.model not in TINY_MODELS:
        return recipe
    from ..tiny import write_tiny

    write_tiny("m2" if recipe.model == "tiny-m2" else "m3", work / recipe.model)
    return recipe.but(model=str(work / recipe.model))


def launch(recipe: Recipe, plugin: bool = True, placement: Placement | None = None) -> Launch:
    placement, port = placement or Placement(), free_port()
    flags: dict[str, Any] = {"host": HOST, "port": port, **recipe.flags, **_node_flags(recipe, placement)}
    variables = dict(recipe.environment)
    if recipe.engine == "transformers":
        start = [recipe.model]
        variables[options.VARIABLE] = recipe.plugin if plugin else "0"
    else:
        start = (
            ["serve", recipe.model] if recipe.engine == "vllm" else ["serve", "--model-path", recipe.model]
        )
        flags = {"plugin": plugin and recipe.plugin, **flags}
    if recipe.engine == "sglang" and recipe.nodes == 1:
        flags.setdefault("nccl-port", free_port())  # Two servers that start together may pick the same one.
    words = [*start, *arguments(flags), *placement.engine_flags]
    secrets.remember(variables, words)
    return Launch(recipe.engine, words, port, variables)


def arguments(flags: Mapping[str, Any]) -> list[str]:
    """Flags as command-line words. True is a bare flag, False none, a list several values, a dict JSON."""
    words = []
    for name, value in flags.items():
        if value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name}", *(each if isinstance(each, str) else json.dumps(each) for each in values)]
    return words


def _node_flags(recipe: Recipe, placement: Placement) -> dict[str, Any]:
    head, rank = placement.head, placement.node_rank
    if recipe.nodes == 1:
        if head or rank:
            raise CannotRun("--head and --node-rank are for a recipe with several nodes")
        return {}
    if recipe.engine == "transformers":
        raise CannotRun("transformers' server runs on one node")
    if not head or rank >= recipe.nodes:
        raise CannotRun(
            f"this recipe takes {recipe.nodes} nodes: on each, give --head with the first one's address, "
            f"and its own --node-rank from 0 to {recipe.nodes - 1}"
        )
    place = {"nnodes": recipe.nodes, "node-rank": rank}
    if recipe.engine == "vllm":
        return {**place, "master-addr": head, "master-port": RENDEZVOUS_PORT, "headless": rank > 0}
    return {**place, "dist-init-addr": f"{f'[{head}]' if ':' in head else head}:{RENDEZVOUS_PORT}"}
