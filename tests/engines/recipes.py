"""Every command that the package would give an engine, for its real parser to read."""

from minimax_plugin.tools.bench.serve import PAIRS, models
from minimax_plugin.tools.smoke.launch import Placement, launch
from minimax_plugin.tools.smoke.recipe import load_recipe, shipped


def names_for(engine):
    return [name for name in shipped() if name.endswith(engine)] + [
        pair.label for pair in PAIRS if pair.model.engine == engine
    ]


def launches(name, work):
    """One for each node."""
    pair = next((pair for pair in PAIRS if pair.label == name), None)
    recipe = models.recipe_for(pair.model, work) if pair else load_recipe(name)
    head = "127.0.0.1" if recipe.nodes > 1 else None
    return [launch(recipe, True, Placement(head=head, node_rank=rank)) for rank in range(recipe.nodes)]
