"""Configs that an engine would take for another model. A worker and `check` ask the same functions.

A config is the file's mapping or the engine's own object. The rules come from the engines' source. Each holds
for all later releases too, unless one is known to fix the fault. This module does not import torch.
"""

import json
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...checkpoint.config import family_of
from ...checkpoint.values import lookup
from ...swiglu import DEFAULT_BETA, SwigluParams
from ..core.patching import Engine, PluginError
from ..core.releases import older_than

PUBLISHED = "Use the published config.json"

_M2 = {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 64}
_M3 = {
    "qk_norm_type": "per_head",
    "use_gemma_norm": True,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.0,
}
NEEDED: dict[tuple[str, str | None], dict[str, Any]] = {
    ("vllm", "m2"): _M2,
    ("sglang", "m2"): {**_M2, "use_qk_norm": True},
    ("sglang", "m3"): {**_M2, "use_qk_norm": True, **_M3},
}
"""Keys for which the engine has no default, or another than the model's, with their published values."""


class Problem(NamedTuple):
    what: str
    cure: str

    def __str__(self) -> str:
        return f"{self.what}. {self.cure}"


def enforce(engine: Engine, config: object) -> None:
    """Stop a worker before it loads the weights. For the target's config only: a draft has other keys."""
    if found := list(misreadings(engine.distribution, engine.version, config)):
        raise PluginError(f"minimax_plugin will not serve this config: {' Also, '.join(map(str, found))}")


def misreadings(engine: str, version: str, config: object) -> Iterator[Problem]:
    if missing := missing_keys(engine, config):
        lines = ", ".join(f'"{key}": {json.dumps(value)}' for key, value in missing.items())
        what = f"the config lacks {', '.join(missing)}, so the engine would fail, or build another model"
        yield Problem(what, f"{PUBLISHED}, or add what it has: {lines}.")
    if family_of(config) == "m3":
        yield from saved_by_transformers(config) if engine == "sglang" else _sparse_layers(version, config)


def missing_keys(engine: str, config: object) -> dict[str, Any]:
    needed = NEEDED.get((engine, family_of(config)), {})
    return {key: value for key, value in needed.items() if _text(config, key) is None}


def saved_by_transformers(config: object) -> Iterator[Problem]:
    """For M3 on SGLang, which reads only the published dialect."""
    if (activation := _text(config, "hidden_act")) != "swigluoai":
        what = (
            f"this M3 config was saved by transformers, or edited: hidden_act is {reprlib.repr(activation)}, "
            "not 'swigluoai'. SGLang would serve it with plain SiLU and dense attention"
        )
        yield Problem(what, f"{PUBLISHED}.")


def other_beta(params: SwigluParams) -> Iterator[Problem]:
    """For M3 on SGLang."""
    if params.beta != DEFAULT_BETA:
        yield Problem(
            f"the checkpoint asks for SwiGLU {params}, but SGLang's kernels fix beta at 1", "Use vLLM."
        )


def _sparse_layers(version: str, config: object) -> Iterator[Problem]:
    """Whether vLLM builds the sparse layers that `layer_types` marks."""
    kinds = _text(config, "layer_types")
    if not isinstance(kinds, list):
        return
    if older_than(version, "0.34"):
        marks = lookup(_text(config, "sparse_attention_config"), "sparse_attention_freq")
        built = marks if isinstance(marks, list) else [0] * 3 + [1] * 57  # vLLM's default.
        if [kind != "full_attention" for kind in kinds] != list(map(bool, built[: len(kinds)])):
            what = "before 0.34, vLLM ignores layer_types, and would make other layers sparse"
            yield Problem(what, f"{PUBLISHED}, or a later vLLM.")
    elif older_than(version, "0.36") and "indexed_attention" in kinds:
        what = (
            "layer_types holds 'indexed_attention', as transformers writes it from 5.27. Before 0.36, "
            "vLLM builds no sparse layer for that word, and would serve M3 with dense attention"
        )
        yield Problem(what, "Use vLLM 0.36 or later, or write 'minimax_m3_sparse' there.")


def _text(config: object, key: str) -> Any:
    value = lookup(lookup(config, "text_config"), key)
    return lookup(config, key) if value is None else value
