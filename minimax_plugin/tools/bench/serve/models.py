"""The served models: four layers at the widths of one rank of four, with dummy weights."""

import secrets
from pathlib import Path
from typing import Any

from ....config import Family
from ...smoke.recipe import Recipe, load_recipe
from ...tiny import configs, write_settings
from ..problems import LONGEST_CONTEXT
from .trace import ADMIN_KEY_FLAG

LAYERS = 4
CONTEXTS = {"vllm": (2**13, 2**17, 2**19), "sglang": (2**17,)}
SPARE_TOKENS = 2**14
CACHE_BYTES_PER_TOKEN = LAYERS * 3 * 128 * 2
"""Keys, values and index keys of one head, in bf16."""
CONCURRENCY = (1, 16, 64)


def _config(family: Family) -> dict[str, Any]:
    if family == "m2":
        widths = {"hidden_size": 3072, "intermediate_size": 384, "num_attention_heads": 12}
        layers = {"num_hidden_layers": LAYERS, "attn_type_list": [1] * LAYERS}
        return {**configs.m2(), **widths, **layers, "num_key_value_heads": 2}
    config = configs.m3(index_heads=1, sparse_layers=[1] * LAYERS)
    config["text_config"].update(
        hidden_size=6144, intermediate_size=768, shared_intermediate_size=768, num_attention_heads=16
    )
    return config


def recipe_for(engine: str, family: Family, work: Path) -> Recipe:
    """The tiny model's recipe, with room for this one. Its config goes into `work`.

    An M3 is served at its published context length, as it is by default. That sizes the engine's graphs.
    """
    (work / family).mkdir()
    write_settings(_config(family), work / family)
    flags: dict[str, Any]
    if family == "m2":
        flags = {"max-model-len": 2048, "max-num-seqs": max(CONCURRENCY), "kv-cache-memory-bytes": 2**29}
    elif engine == "vllm":
        profiler = {
            "profiler": "torch",
            "torch_profiler_dir": str(work / "traces"),
            "torch_profiler_activities": ["CUDA"],
            "torch_profiler_with_stack": False,
            "torch_profiler_dump_cuda_time_total": False,
            "ignore_frontend": True,
        }
        flags = {
            "max-model-len": LONGEST_CONTEXT,
            "max-num-batched-tokens": 8192,
            "kv-cache-memory-bytes": (LONGEST_CONTEXT + SPARE_TOKENS) * CACHE_BYTES_PER_TOKEN,
            "profiler-config": profiler,
        }
    else:
        flags = {
            "context-length": LONGEST_CONTEXT,
            "chunked-prefill-size": 8192,
            "max-total-tokens": LONGEST_CONTEXT + SPARE_TOKENS,
            "mem-fraction-static": 0.97,
            ADMIN_KEY_FLAG: secrets.token_hex(16),
        }
    tiny = load_recipe(f"tiny-{family}-{engine}")
    return tiny.but(model=str(work / family), flags={**tiny.flags, **flags, "load-format": "dummy"})
