"""Run `smoke`: pick a recipe or a URL from the arguments, print the results, and choose the exit code."""

import argparse
import json
import os
from pathlib import Path

from ...checkpoint.config_file import ConfigError
from ...engines.core import options
from ...engines.core.status import STATUS_VARIABLE
from ..arguments import KEY_FLAG, read_key
from ..client import Client
from ..endpoint import find_model
from ..errors import CannotRun, reason
from ..metrics import read_gauges
from .checks import CHECKS, run_checks
from .launch import Placement, default_recipe, is_seeded, launch, named_model
from .recipe import SET_BY_SMOKE, Recipe, flag_name, load_recipe, shipped
from .results import Results
from .runs import smoke_recipe
from .under_test import ServerUnderTest
from .workers import Expected

STARTING_FLAGS = ("engine", "plugin", "timeout", "head", "node-rank", "dry-run")
"""These apply only when `smoke` starts the server."""


def main(args: argparse.Namespace) -> int:
    if args.list:
        _list(args.json)
        return 0
    results, expected = Results(as_json=args.json), Expected(args.require, args.workers)
    try:
        if args.url is not None:
            _check_url(args, results, expected)
        else:
            (recipe, heading), placement = _recipe(args), _placement(args)
            if args.dry_run:
                with_plugin = (False, True) if recipe.accuracy else (True,)
                lines = [str(launch(recipe, plugin, placement)) for plugin in with_plugin]
                print(json.dumps({"commands": lines}, indent=2) if args.json else "\n".join(lines))
                return 0
            results.say(*heading)
            smoke_recipe(recipe, placement, results, args.answer_timeout, expected)
    except (CannotRun, ConfigError, OSError) as error:
        if args.json:
            print(json.dumps(results.summary(reason(error)), indent=2))
        raise
    print(json.dumps(results.summary(None), indent=2) if args.json else results)
    return 1 if results.count("failed") else 0


def _list(as_json: bool) -> None:
    recipes = {name: load_recipe(name).model_dump(include={"about", "has_run"}) for name in shipped()}
    lines = (f"{name}\n    {r['about']}\n    Has it been run? {r['has_run']}" for name, r in recipes.items())
    print(json.dumps(recipes, indent=2) if as_json else "\n".join(lines))


def _check_url(args: argparse.Namespace, results: Results, expected: Expected) -> None:
    """Check a server that someone else started, and leave it running."""
    starting = {"a recipe": args.recipe, "what follows --": args.engine_flags}
    starting |= {f"--{flag}": getattr(args, flag.replace("-", "_"), None) for flag in STARTING_FLAGS}
    if given := next(filter(starting.get, starting), None):
        raise CannotRun(f"--url checks a server that is already up, so {given} does not apply")
    folder = args.status_dir or os.environ.get(STATUS_VARIABLE)
    if not folder and expected != Expected():
        raise CannotRun(f"--require and --workers need --status-dir: the server's {STATUS_VARIABLE}")
    if folder and not Path(folder).is_dir():
        raise CannotRun(f"{folder} is not a folder, so it holds no worker's status")
    client = Client(args.url, args.answer_timeout, read_key(args.api_key_env))
    tested = ServerUnderTest.listed(client, *find_model(client, args.model))
    tested.context = args.context or tested.context
    tested.trained = not args.untrained and not is_seeded(tested.checkpoint or tested.model)
    if folder:
        tested.status_folder, tested.expected, tested.gauges = Path(folder), expected, read_gauges(client)
    results.say(f"Checking {tested.model} at {client.url}")
    results.add(run_checks(tested), len(CHECKS))


def _recipe(args: argparse.Namespace) -> tuple[Recipe, list[str]]:
    if args.status_dir or args.api_key_env:
        flag = "--status-dir" if args.status_dir else KEY_FLAG
        raise CannotRun(f"{flag} goes with --url; a server that smoke starts needs none")
    if args.recipe is None:
        recipe, why = default_recipe(args.engine, args.model and named_model(args.model))
        model = f"the tiny {recipe.model[-2:].upper()}" if recipe.model.startswith("tiny-") else recipe.model
        where = "transformers' own server on the CPU" if recipe.engine == "transformers" else recipe.engine
        heading = [f"Serving {model} with {where} ({why})."]
    else:
        recipe = load_recipe(args.recipe).but(model=args.model and named_model(args.model))
        if args.engine not in (None, recipe.engine):
            raise CannotRun(f"the recipe is for {recipe.engine}, not for {args.engine}")
        heading = [recipe.about or args.recipe, f"Has it been run? {recipe.has_run}"]
    choice = options.from_arguments(args)
    changes = {"ready_seconds": args.timeout, "context": args.context, "plugin": choice and str(choice)}
    return recipe.but(**changes, trained=False if args.untrained else None), heading


def _placement(args: argparse.Namespace) -> Placement:
    for word in args.engine_flags:
        if word.startswith("--") and (name := flag_name(word.partition("=")[0])) in SET_BY_SMOKE:
            raise CannotRun(f"smoke sets --{name} itself, so it cannot follow --")
    return Placement(args.engine_flags, args.head, args.node_rank)
