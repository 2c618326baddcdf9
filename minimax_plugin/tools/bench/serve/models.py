"""The served models: one rank of tensor parallelism with all its layers, but without its collectives."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ....checkpoint.config import Family
from ....common.card import card_of
from ....common.limits import BLOCK_SIZE
from ...smoke.recipe import Recipe, load_recipe
from ...tiny import configs, quantized, write_settings
from .trace import ADMIN_KEY_FLAG

ENGINE_VARIABLE, MODEL_VARIABLE = "MINIMAX_BENCH_ENGINE", "MINIMAX_BENCH_MODEL"
MAY_LOAD_VARIABLE = "MINIMAX_BENCH_MAY_LOAD"
"""If set, the server loads its model only once this file exists."""
LAYERS = {"m2": 62, "m3": 57}
"""M3's three dense layers are left out."""
RANKS = {"m2": 4, "m3": 8}
CACHED_VECTORS = {"m2": 4, "m3": 3}
"""For each token and layer: the keys and values of M2's two heads, or M3's key, value and index key."""
SPARE_CONTEXT = 2**11
"""Beyond a workload's prompts, for the tokens that it appends and generates."""
BYTES_BESIDE_CACHE = 8 * 2**30
"""An allowance for a server's weights, activations and graphs."""
CHUNK = 8192
CONCURRENCY = 16
DECODE_GRAPHS = [1, 2, 4, 8, 16]
SHORT_GRAPHS, LONG_GRAPHS = [128, 320, 384, 512], [1024, 1536, 2048, 4096, CHUNK]
BACKEND_FLAGS = ("-backend", "-autotune")
"""The endings of the tiny recipes' flags that would keep an engine from its default kernels."""
DRAFTS, LOOKUP = 3, 4
"""vLLM drafts this many tokens, from what followed the last `LOOKUP` tokens earlier in the request."""


@dataclass(frozen=True)
class Model:
    engine: str
    family: Family
    weight_format: str
    context: int = 2**17
    """The prompt tokens that the cache holds at once."""
    drafts: bool = False
    """Whether it has speculative drafts and an fp8 cache. Only on vLLM."""

    @property
    def loads_alone(self) -> bool:
        """SGLang autotunes M3's kernels while it captures graphs, and on a busy GPU it keeps slow ones."""
        return (self.engine, self.family) == ("sglang", "m3")

    @property
    def cached_tokens(self) -> int:
        return self.context + SPARE_CONTEXT + CHUNK

    @property
    def cache_bytes(self) -> int:
        return self.cached_tokens * LAYERS[self.family] * CACHED_VECTORS[self.family] * 128 * 2

    @property
    def pair_bytes(self) -> int:
        """The GPU memory of two servers, one with the plugin.

        The engine's indexer allocates more fp32 scores for each chunk of a prompt, and torch keeps them all.
        """
        scores = 4 * self.context * (self.context // BLOCK_SIZE) // 2 if self.family == "m3" else 0
        return 2 * (self.cache_bytes + BYTES_BESIDE_CACHE) + scores


def config_for(family: Family, weight_format: str = "bf16") -> dict[str, Any]:
    layers = LAYERS[family]
    config: dict[str, Any]
    if family == "m2":
        config = configs.m2() | {"num_hidden_layers": layers, "attn_type_list": [1] * layers}
        config.update(hidden_size=3072, intermediate_size=384, num_attention_heads=12, num_key_value_heads=2)
    else:
        config = configs.m3(index_heads=1, sparse_layers=[1] * layers)
        config["text_config"].update(
            hidden_size=6144, intermediate_size=384, shared_intermediate_size=384, num_attention_heads=8
        )
    if weight_format != "bf16":
        gates = (f"language_model.model.layers.{n}.block_sparse_moe.gate.weight" for n in range(layers))
        names: dict[str, Any] = dict.fromkeys(gates)  # M3's config lists them as not quantised.
        config["quantization_config"], _ = quantized.FORMATS[weight_format](config, names)
    return config


def prefill_graphs(engine: str) -> list[int]:
    """The prefill sizes to capture. They span the engine's default range, but are fewer, for a faster start.

    That range ends at a whole chunk on SGLang. On vLLM it does so only on SM100, and elsewhere at 512 tokens.
    """
    if engine == "sglang":
        return SHORT_GRAPHS + LONG_GRAPHS
    is_sm100 = torch.cuda.is_available() and card_of().capability[0] == 10
    return [32, *SHORT_GRAPHS, *(LONG_GRAPHS if is_sm100 else ())]


def recipe_for(model: Model, work: Path) -> Recipe:
    """The tiny model's recipe, with the default backends and larger limits. Writes the config into `work`."""
    engine, folder = model.engine, work / model.family
    folder.mkdir()
    write_settings(config_for(model.family, model.weight_format), folder)
    tiny = load_recipe(f"tiny-{model.family}-{engine}")
    flags = {name: value for name, value in tiny.flags.items() if not name.endswith(BACKEND_FLAGS)}
    if engine == "vllm":
        profiler = {
            "profiler": "torch",
            "torch_profiler_dir": str(work / "traces"),
            "torch_profiler_activities": ["CUDA"],
            "torch_profiler_with_stack": False,
            "torch_profiler_dump_cuda_time_total": False,
            "ignore_frontend": True,
        }
        flags |= {
            "max-model-len": model.context + SPARE_CONTEXT,
            "max-num-seqs": CONCURRENCY,
            "max-num-batched-tokens": CHUNK,
            "kv-cache-memory-bytes": model.cache_bytes,
            "cudagraph-capture-sizes": DECODE_GRAPHS + prefill_graphs(engine),
            "profiler-config": profiler,
        }
    else:
        flags |= {
            "context-length": model.context + SPARE_CONTEXT,
            "max-running-requests": CONCURRENCY,
            "chunked-prefill-size": CHUNK,
            "max-total-tokens": model.cached_tokens,
            "mem-fraction-static": 0.97,
            "cuda-graph-bs-prefill": prefill_graphs(engine),
            ADMIN_KEY_FLAG: secrets.token_hex(16),
        }
    if model.drafts:
        lookup = {"prompt_lookup_min": LOOKUP, "prompt_lookup_max": LOOKUP}
        flags["speculative-config"] = {"method": "ngram", "num_speculative_tokens": DRAFTS, **lookup}
        flags["kv-cache-dtype"] = "fp8"
    environment = {ENGINE_VARIABLE: engine, MODEL_VARIABLE: str(folder)}
    return tiny.but(model=str(folder), flags={**flags, "load-format": "dummy"}, environment=environment)
