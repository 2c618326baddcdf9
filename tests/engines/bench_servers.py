"""The models of `bench serve`, small enough to load into an engine on the CPU."""

import torch

from minimax_plugin.formats.packing import from_e8m0
from minimax_plugin.tools.bench.serve import models


def narrow_server(model, work, monkeypatch):
    """Its config and its recipe, whose variables are set."""
    monkeypatch.setitem(models.LAYERS, model.family, 2)
    config = models.config_for(model.family, model.weight_format)
    config.get("text_config", config).update(hidden_size=256, num_local_experts=16)
    monkeypatch.setattr(models, "config_for", lambda *_: config)
    recipe = models.recipe_for(model, work)
    for name, value in recipe.environment.items():
        monkeypatch.setenv(name, value)
    return config, recipe


def assert_tiny(module, *names):
    """These FP8 weights use a wide range of codes, and yet are as small as the engines' dummies in bf16."""
    for name in names:
        values = getattr(module, name)
        (scales,) = (each for key, each in module.named_parameters() if key.startswith(f"{name}_scale"))
        scales = scales if scales.is_floating_point() else from_e8m0(scales)
        assert values.dtype == torch.float8_e4m3fn
        assert len(values.view(torch.uint8).unique()) > 150
        assert 1e-4 < values.float().std() * scales.min() <= values.float().std() * scales.max() < 1e-3
