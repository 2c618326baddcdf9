"""Run `smoke`: pick a recipe or a URL from the arguments, print the results, and choose the exit code."""

import argparse
import json
import os
from pathlib import Path

from ...checkpoint.config_file import ConfigError
from ...engines.core import options
from ...engines.core.status import STATUS_VARIABLE
from ..errors import CannotRun, reason
from ..keys import KEY_FLAG, read_key
from .launch import Placement, default_recipe, named_model
from .recipe import SET_BY_SMOKE, Recipe, flag_name, load_recipe, shipped
from .results import Results
from .runs import commands, smoke_recipe, smoke_url
from .workers import Expected

STARTING = {
    "recipe": "a recipe",
    "engine_flags": "what follows --",
    **{
        name.replace("-", "_"): f"--{name}"
        for name in ("engine", "plugin", "timeout", "head", "node-rank", "dry-run")
    },
}
"""The arguments that apply only when `smoke` starts the server, each with its name in messages."""


def main(args: argparse.Namespace) -> int:
    if args.list:
        _list(args.json)
        return 0
    results, expected = Results(as_json=args.json), Expected(args.require, args.workers)
    try:
        if args.url is not None:
            _check_url(args, results, expected)
        elif args.dry_run:
            lines = commands(_recipe(args)[0], _placement(args))
            print(json.dumps({"commands": lines}, indent=2) if args.json else "\n".join(lines))
            return 0
        else:
            recipe, heading = _recipe(args)
            results.say(*heading)
            smoke_recipe(recipe, _placement(args), results, args.answer_timeout, expected)
    except (CannotRun, ConfigError, OSError) as error:
        if args.json:
            print(json.dumps(results.summary(reason(error)), indent=2))
        raise
    print(json.dumps(results.summary(None), indent=2) if args.json else results)
    return 1 if results.count("failed") else 0


def _list(as_json: bool) -> None:
    recipes = {name: load_recipe(name) for name in shipped()}
    if as_json:
        print(
            json.dumps(
                {name: {"about": r.about, "has_run": r.has_run} for name, r in recipes.items()}, indent=2
            )
        )
    else:
        for name, recipe in recipes.items():
            print(f"{name}\n    {recipe.about}\n    Has it been run? {recipe.has_run}")


def _check_url(args: argparse.Namespace, results: Results, expected: Expected) -> None:
    if given := [typed for name, typed in STARTING.items() if getattr(args, name, None)]:
        raise CannotRun(f"--url checks a server that is already up, so {given[0]} does not apply")
    folder = args.status_dir or os.environ.get(STATUS_VARIABLE)
    if not folder and expected != Expected():
        raise CannotRun(f"--require and --workers need --status-dir: the server's {STATUS_VARIABLE}")
    smoke_url(
        args.url,
        results,
        key=read_key(args.api_key_env),
        model=args.model,
        context=args.context,
        trained=False if args.untrained else None,
        status_folder=Path(folder) if folder else None,
        seconds=args.answer_timeout,
        expected=expected,
    )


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
