"""Known ways for a checkpoint to be served wrongly, or without the plugin, and the cure for each.

What they say of the engines' MoE kernels comes from the source of vLLM 0.35.0 and SGLang 1.0.1.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...config import Config, ModelSettings, quant_config_of, text_keys
from ...config_file import read_json
from ...engines.core import options
from ...engines.swiglu_guard import advice
from ...swiglu import DEFAULT_BETA
from ...values import as_int, lookup
from .weights import bias_dtype

ENGINES = ("vllm", "sglang")
PLUGIN_LISTS = {"vllm": "VLLM_PLUGINS", "sglang": "SGLANG_PLUGINS"}
FP8_BLOCK = 128
FUSED_ON_BLACKWELL = ("fp8", "mxfp8", "nvfp4", "mxfp4")


@dataclass(frozen=True)
class Trap:
    engine: str | None
    """`None` for both."""
    problem: str
    cure: str
    fatal: bool = False
    """With its default flags the engine would serve the model wrongly, or not at all."""


def find(file: Path, settings: ModelSettings, tp: int) -> Iterator[Trap]:
    text = text_keys(read_json(file))
    if settings.swiglu:
        yield from _activation_on_sglang(text, settings)
    yield from _split(text, settings, tp)
    if (dtype := bias_dtype(file)) not in (None, "F32", "F64"):
        problem = f"the router's bias is stored in {dtype}, which rounds away what tells close experts apart"
        yield Trap(None, problem, "Copy e_score_correction_bias in fp32 from the original checkpoint.")
    for engine in ENGINES:
        if _formats(settings) & set(FUSED_ON_BLACKWELL):
            problem = (
                "on Blackwell the default kernel for these experts may route for itself, without our router"
            )
            yield Trap(
                engine, problem, f"That is right and fast. For ours, pick another {advice.FLAGS[engine]}."
            )
        if _leaves_us_out(engine):
            problem = f"{PLUGIN_LISTS[engine]} leaves the plugin out, so it would never load"
            yield Trap(engine, problem, f"Add {options.NAME} to that list, or unset it.")


def _formats(settings: ModelSettings) -> set[str]:
    return set(settings.quantization.experts.split("+")) if settings.quantization else set()


def _leaves_us_out(engine: str) -> bool:
    """vLLM takes an empty list for none, and its names as they stand. SGLang takes it for all."""
    listed = os.environ.get(PLUGIN_LISTS[engine])
    if engine == "vllm":
        return listed is not None and options.NAME not in listed.split(",")
    return bool(listed) and options.NAME not in map(str.strip, str(listed).split(","))


def _count(text: Config, key: str) -> int | None:
    try:
        return as_int(key, text.get(key), 1)
    except ValueError:
        return None


def _split(text: Config, settings: ModelSettings, tp: int) -> Iterator[Trap]:
    """Ranks may hold copies of one key head, but not of a query head."""
    heads = {
        "attention": _count(text, "num_attention_heads"),
        "key-value": _count(text, "num_key_value_heads"),
        "index": settings.indexer.heads if settings.indexer else None,
    }
    for kind, count in heads.items():
        if count and count % tp and (kind == "attention" or tp % count):
            problem = f"{count} {kind} heads cannot be shared out among {tp} ranks"
            yield Trap(None, problem, f"Use a divisor of {count}.", fatal=True)
    width, block = _count(text, "intermediate_size"), lookup(quant_config_of(text), "weight_block_size")
    if width and block == [FP8_BLOCK, FP8_BLOCK] and width % (tp * FP8_BLOCK):
        problem = f"an expert {width} wide does not split into whole blocks of {FP8_BLOCK} on {tp} ranks"
        yield Trap(None, problem, "Use fewer ranks, or expert parallelism.")


def _activation_on_sglang(text: Config, settings: ModelSettings) -> Iterator[Trap]:
    if (activation := text.get("hidden_act")) != "swigluoai":
        problem = (
            f"hidden_act is {activation!r}, not 'swigluoai'. When transformers saves an M3 config, it "
            "changes this and the indexer's keys, and SGLang then runs plain SiLU and dense attention"
        )
        yield Trap("sglang", problem, "Use the published config.json, or vLLM.", fatal=True)
    if settings.swiglu and settings.swiglu.beta != DEFAULT_BETA:
        problem = f"SwiGLU beta is {settings.swiglu.beta:g}, but SGLang's kernels fix it at 1"
        yield Trap("sglang", problem, "Use vLLM.", fatal=True)
    formats = _formats(settings)
    if any(name.startswith(("w4a8", "w4afp8")) for name in formats):
        problem = "SGLang's kernel for these experts computes plain SiLU, so the plugin stops the start"
        yield Trap("sglang", problem, "Use vLLM, or another format.", fatal=True)
    elif "mxfp8" in formats:
        problem = (
            "it loads an MXFP8 checkpoint only on Blackwell. There its default is DeepGEMM, which computes "
            "plain SiLU for large batches, so the plugin stops the start"
        )
        yield Trap("sglang", problem, advice.advise("sglang", "mxfp8", "deep_gemm", blackwell=True))
    elif formats:
        problem = "some of SGLang's DeepGEMM, CUTLASS, Humming and TRT-LLM kernels drop SwiGLU's values"
        yield Trap("sglang", problem, "On those the plugin stops the start, and names a flag that works.")
