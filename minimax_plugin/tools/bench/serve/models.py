"""The served models: one rank of TP8 with all its layers, but without its collectives."""

import secrets
from pathlib import Path
from typing import Any

from ....checkpoint.config import Family
from ...smoke.recipe import Recipe, load_recipe
from ...tiny import configs, write_settings
from .trace import ADMIN_KEY_FLAG

ENGINE_VARIABLE, MODEL_VARIABLE = "MINIMAX_BENCH_ENGINE", "MINIMAX_BENCH_MODEL"
LAYERS = {"m2": 62, "m3": 57}
"""M3's three dense layers are left out."""
CACHED_VECTORS = {"m2": 2, "m3": 3}
"""For each token and layer: a key, a value, and M3's index key."""
CONTEXT = 2**17 + 2**11
CACHED_TOKENS = CONTEXT + 2**13
CHUNK = 8192
CONCURRENCY = 16
DECODE_GRAPHS = [1, 2, 4, 8, 16]
PREFILL_GRAPHS = {
    "vllm": [32, 128, 320, 384, 512],
    "sglang": [128, 320, 384, 512, 1024, 1536, 2048, 4096, CHUNK],
}
"""They span each engine's default range with fewer sizes, so that it starts sooner."""


def config_for(family: Family) -> dict[str, Any]:
    layers = LAYERS[family]
    if family == "m2":
        widths = {"hidden_size": 3072, "intermediate_size": 192, "num_attention_heads": 6}
        depth = {"num_hidden_layers": layers, "attn_type_list": [1] * layers}
        return {**configs.m2(), **widths, **depth, "num_key_value_heads": 1}
    config = configs.m3(index_heads=1, sparse_layers=[1] * layers)
    config["text_config"].update(
        hidden_size=6144, intermediate_size=384, shared_intermediate_size=384, num_attention_heads=8
    )
    return config


def recipe_for(engine: str, family: Family, work: Path) -> Recipe:
    """The tiny model's recipe, with limits raised for this model. Writes the model's config into `work`."""
    (work / family).mkdir()
    write_settings(config_for(family), work / family)
    flags: dict[str, Any]
    if engine == "vllm":
        profiler = {
            "profiler": "torch",
            "torch_profiler_dir": str(work / "traces"),
            "torch_profiler_activities": ["CUDA"],
            "torch_profiler_with_stack": False,
            "torch_profiler_dump_cuda_time_total": False,
            "ignore_frontend": True,
        }
        flags = {
            "max-model-len": CONTEXT,
            "max-num-seqs": CONCURRENCY,
            "max-num-batched-tokens": CHUNK,
            "kv-cache-memory-bytes": CACHED_TOKENS * LAYERS[family] * CACHED_VECTORS[family] * 128 * 2,
            "cudagraph-capture-sizes": DECODE_GRAPHS + PREFILL_GRAPHS[engine],
            "profiler-config": profiler,
        }
    else:
        flags = {
            "context-length": CONTEXT,
            "max-running-requests": CONCURRENCY,
            "chunked-prefill-size": CHUNK,
            "max-total-tokens": CACHED_TOKENS,
            "mem-fraction-static": 0.97,
            "cuda-graph-bs-prefill": PREFILL_GRAPHS[engine],
            ADMIN_KEY_FLAG: secrets.token_hex(16),
        }
    tiny, model = load_recipe(f"tiny-{family}-{engine}"), str(work / family)
    environment = {ENGINE_VARIABLE: engine, MODEL_VARIABLE: model}
    return tiny.but(
        model=model, flags={**tiny.flags, **flags, "load-format": "dummy"}, environment=environment
    )
