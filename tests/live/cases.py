"""The servers that are tried, their checkpoints and their prompts."""

import json
import random
from dataclasses import dataclass

from safetensors.torch import load_file, save_file

from minimax_plugin.tools.tiny import tokenizer, write_tiny

NEW_TOKENS = 96
TIE_PROMPTS = 45


def _tokens(seed, count):
    spoken = [token for token, plain in enumerate(tokenizer.spoken()) if plain]
    return random.Random(seed).choices(spoken, k=count)


TEXT = _tokens(0, 17_000)
"""Its log-probabilities are compared. The other prompts begin as it does, so they hit the prefix cache."""
PROMPTS = [TEXT[:length] for length in (40, 2000, 2300, 4090, 6000, 9001, 16_350, 17_000)]
RAGGED = [(_tokens(100 + seed, int(1.27**seed) + seed), 1 + seed * 7 % 23) for seed in range(41)]
"""Prompts of 1 to 14,000 tokens and how much to add to each, so that batches come in many shapes."""
TIED = [_tokens(seed, 2200 + 61 * seed) for seed in range(1, TIE_PROMPTS + 1)]


@dataclass(frozen=True)
class Case:
    engine: str
    checkpoint: str
    plugin: bool
    variant: str = ""

    @property
    def name(self):
        return "-".join(
            filter(None, [self.engine, self.checkpoint, self.variant, "on" if self.plugin else "off"])
        )

    @property
    def flags(self):
        return FLAGS.get((self.engine, self.variant), [])

    @property
    def stock(self):
        """The server whose error is the yardstick."""
        return Case(self.engine, self.checkpoint, False, self.variant if self.variant == "fp8" else "")


_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
FLAGS = {
    ("vllm", "fp8"): ["--kv-cache-dtype", "fp8", "--attention-config", '{"indexer_kv_dtype": "fp8"}'],
    ("sglang", "fp8"): ["--kv-cache-dtype", "fp8_e4m3"],
    ("vllm", "ngram"): ["--speculative-config", json.dumps(_NGRAM)],
}
ENGINES = ("vllm", "sglang")
COMPARED = [
    *(
        Case(engine, checkpoint, True, variant)
        for engine in ENGINES
        for checkpoint, variant in (("m3", ""), ("m2", ""), ("m3_one_head", ""), ("m3", "fp8"))
    ),
    Case("vllm", "m3", True, "ngram"),  # SGLang's M3 cache cannot move accepted drafts: see its layer tests.
    Case("vllm", "m3_one_head", True, "fp8"),  # Here vLLM pairs the indexer with FlashInfer's attention.
]
FAULTY = Case("vllm", "m3", True, "faults")
NO_BETA = Case("vllm", "m3_no_beta", True)
TIES = [Case(engine, "m3_tied", True, start) for engine in ENGINES for start in "ab"]
CASES = {case.name: case for case in [*COMPARED, *(case.stock for case in COMPARED), FAULTY, NO_BETA, *TIES]}


def write_checkpoint(name, folder):
    write_tiny(name[:2], folder, index_heads=1 if name == "m3_one_head" else 4)
    if name == "m3_no_beta":
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["swiglu_beta"] = 0.0
        (folder / "config.json").write_text(json.dumps(config))
    if name == "m3_tied":  # With no index query, every block scores 0.
        weights = load_file(folder / "model.safetensors")
        weights = {
            key: value * 0 if "index_q_proj" in key else value.clone() for key, value in weights.items()
        }
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
