"""Start a recipe's server, run the checks or the accuracy task on it, and stop it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...engines.core.status import STATUS_VARIABLE
from ..client import Client, NoReply
from ..endpoint import listed_models
from ..errors import CannotRun, require
from . import accuracy
from .checks import CHECKS, plugin_ran, run_checks
from .launch import Placement, is_seeded, launch, require_engine, with_checkpoint
from .processes import finished
from .recipe import Recipe
from .results import Results
from .server import Server, running
from .under_test import ServerUnderTest
from .workers import Expected


def smoke_recipe(
    recipe: Recipe, placement: Placement, results: Results, seconds: float, expected: Expected
) -> None:
    require_engine(recipe)
    if recipe.accuracy:
        require("lm_eval", "accuracy")
        if recipe.nodes > 1:
            raise CannotRun("an accuracy recipe starts its server twice, so it runs on one node")
    with tempfile.TemporaryDirectory(prefix="minimax-smoke-") as scratch:
        work = Path(scratch)
        recipe = with_checkpoint(recipe, work)
        if placement.node_rank > 0:
            plan = launch(recipe, True, placement)
            results.say(f"  {plan}", "Serving until the first node stops. The checks run there.")
            finished("this node's server", plan.command, work / "server.log", plan.environment)
        elif recipe.accuracy:
            scores = []
            for on, name in ((False, "off"), (True, "on")):
                with _serving(recipe, on, placement, results, seconds, work / name) as (server, tested):
                    if on:
                        tested.expected = expected
                        results.add(run_checks(tested, {"plugin ran": plugin_ran}), 1)
                    results.say(f"Running {recipe.accuracy.task} with the plugin {name}.")
                    scores.append(accuracy.evaluate(recipe.accuracy, server, tested, work / name))
            results.add(accuracy.verdicts(scores[0], scores[1], recipe.accuracy.published), 2)
        else:
            with _serving(recipe, True, placement, results, seconds, work / "on") as (_, tested):
                tested.expected = expected
                results.add(run_checks(tested), len(CHECKS))
    results.say("The server has stopped: none of its processes lives, and its port is free.")


@contextlib.contextmanager
def _serving(
    recipe: Recipe, plugin: bool, placement: Placement, results: Results, seconds: float, work: Path
) -> Iterator[tuple[Server, ServerUnderTest]]:
    work.mkdir()
    plan = launch(recipe, plugin, placement)
    results.say(f"  {plan}", f"Waiting up to {recipe.ready_seconds} s for it to be ready.")
    environment = {**plan.environment, STATUS_VARIABLE: str(work / "status")}
    with running(plan.command, plan.port, work / "server.log", environment, recipe.ready_seconds) as server:
        try:
            yield server, under_test(recipe, server, work / "status", seconds)
        except NoReply as error:
            server.require_alive(within=2)
            raise server.failure(str(error)) from None
        server.require_alive()


def under_test(recipe: Recipe, server: Server, status_folder: Path, seconds: float) -> ServerUnderTest:
    client = Client(server.url, seconds)
    # transformers' server lists the models on the disk, not the one that it has loaded.
    models = {} if recipe.engine == "transformers" else listed_models(client)[0]
    tested = ServerUnderTest.listed(client, *next(iter(models.items()), (recipe.model, {})))
    tested.context, tested.status_folder = recipe.context or tested.context, status_folder
    tested.trained = not is_seeded(recipe.model) if recipe.trained is None else recipe.trained
    return tested
