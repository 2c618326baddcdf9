"""The servers that are tried, their checkpoints and their prompts."""

import dataclasses
import json
import random
import re

import torch
from safetensors.torch import load_file, save_file

from minimax_plugin.formats import nvfp4
from minimax_plugin.tools.tiny import quantized, tokenizer, write_tiny

from ..mtp import add_mtp

NEW_TOKENS = 96
TIE_PROMPTS = 45
DECODED_TOKENS = 400


def _tokens(seed, count):
    spoken = [token for token, plain in enumerate(tokenizer.spoken()) if plain]
    return random.Random(seed).choices(spoken, k=count)


TEXT = _tokens(0, 17_000)
"""Its log-probabilities are compared. The other prompts begin as it does, so they hit the prefix cache."""
PROMPTS = [TEXT[:length] for length in (40, 2000, 2300, 4090, 6000, 9001, 16_350, 17_000)]
RAGGED = [(_tokens(100 + seed, int(1.27**seed) + seed), 1 + seed * 7 % 23) for seed in range(41)]
"""Prompts of 1 to 14,000 tokens and how much to add to each, so that batches come in many shapes."""
SHORT_TEXTS = [_tokens(200 + seed, 2000) for seed in range(4)]
"""Every block is chosen in these, so no near tie between blocks drowns what the experts do."""
SHORT_PROMPT = SHORT_TEXTS[0][:40]
LONG_PREFILL = "a long prefill"
EXPERT_PROMPTS = {
    "one token": [_tokens(300, 40)],
    "four tokens": [_tokens(301 + seed, 40) for seed in range(4)],
    LONG_PREFILL: [_tokens(305, 4000)],
}
"""For each kind of batch that our experts serve, the prompts to send together. Only M2 gets the last."""
TIED = [_tokens(seed, 2200 + 61 * seed) for seed in range(1, TIE_PROMPTS + 1)]


@dataclasses.dataclass(frozen=True)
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
        flags = [*FLAGS.get((self.engine, self.variant), []), *FLAGS.get((self.engine, self.checkpoint), [])]
        flags += [BACKEND_FLAGS[self.engine], "marlin"] if "marlin" in self.variant else []
        return [*flags, *([TP_FLAGS[self.engine], str(self.ranks)] if self.ranks > 1 else [])]

    @property
    def fault(self):
        """The wrong activation that the engine is given, if any."""
        return next(iter({"silu", "alpha", "lost"} & set(self.variant.split("-"))), "")

    @property
    def ranks(self):
        found = re.match(r"[te]p(\d)", self.variant)
        return int(found[1]) if found else 1

    @property
    def parts(self):
        usual = M3_PARTS if self.checkpoint.startswith("m3") else ["router"]
        by_default = (self.engine, self.checkpoint[:2]) == ("sglang", "m2")
        gate = ["gate"] if by_default or self.names_the_gate else []
        other_weights = "marlin" in self.variant or self.checkpoint in ("m3_fp8", "m3_int4", "m3_static")
        return [*usual, *gate, *([] if other_weights else ["experts"])]

    @property
    def names_the_gate(self):
        return self.variant == "gate" or (self.engine, self.checkpoint, self.variant) == ("vllm", "m2", "tp2")

    @property
    def judged_as(self):
        """A draft changes no answer."""
        return self.checkpoint.removesuffix("_mtp")

    @property
    def stock(self):
        """The server without the plugin whose error is the noise floor."""
        same = self.variant in ("fp8", "default", "marlin", "readme", "cutlass")
        return Case(self.engine, self.judged_as, False, self.variant if same else "")


_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
FLAGS = {
    ("vllm", "fp8"): ["--kv-cache-dtype", "fp8", "--attention-config", '{"indexer_kv_dtype": "fp8"}'],
    ("sglang", "fp8"): ["--kv-cache-dtype", "fp8_e4m3"],
    ("vllm", "cutlass"): ["--moe-backend", "flashinfer_cutlass"],
    ("vllm", "ngram"): ["--speculative-config", json.dumps(_NGRAM)],
    ("sglang", "dummy"): ["--load-format", "dummy"],
    ("vllm", "m3_int4"): ["--moe-backend", "marlin"],
    ("vllm", "m3_mtp"): ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 1})],
    ("vllm", "ep2"): ["--enable-expert-parallel"],
    ("sglang", "ep2"): ["--ep-size", "2"],
}
TP_FLAGS = {"vllm": "--tensor-parallel-size", "sglang": "--tp-size"}
BACKEND_FLAGS = {"vllm": "--moe-backend", "sglang": "--moe-runner-backend"}
M3_PARTS = ["router", "swiglu", "indexer", "attention"]
EVERY_PART = [*M3_PARTS, "gate", "experts"]
ENGINES = ("vllm", "sglang")
FLASHINFER = Case("vllm", "m3_one_head", True, "fp8")
"""Here vLLM pairs the indexer with FlashInfer's attention."""
COMPARED = [
    *(
        Case(engine, checkpoint, True, variant)
        for engine in ENGINES
        for checkpoint, variant in (
            ("m3", ""),
            ("m2", ""),
            ("m3_one_head", ""),
            ("m3", "fp8"),
            ("m3", "gate"),
        )
    ),
    Case("vllm", "m2", True, "gate"),
    Case("vllm", "m3", True, "ngram"),  # SGLang's M3 cache cannot move accepted drafts: see its layer tests.
    FLASHINFER,
]
FAULTY = Case("vllm", "m3", True, "faults")
NO_BETA = Case("vllm", "m3_no_beta", True)
TIES = [Case(engine, "m3_tied", True, start) for engine in ENGINES for start in "ab"]
FORMATS = {"m3_bf16": "bf16", "m3_fp8": "fp8", "m3_int4": "int4"}
GUARDED = [Case(engine, checkpoint, True) for engine in ENGINES for checkpoint in FORMATS]
SABOTAGED = [dataclasses.replace(case, variant="silu") for case in GUARDED]
PUBLISHED_FORMATS = {"m2_fp8_block": "fp8_block", "m3_mxfp8": "mxfp8", "m3_nvfp4": "nvfp4"}
PUBLISHED = {
    Case("vllm", "m2_fp8_block", True, "default"): None,
    Case("sglang", "m2_fp8_block", True, "default"): None,
    Case("vllm", "m3_mxfp8", True, "default"): "humming",
    Case("vllm", "m3_nvfp4", True, "default"): "humming",
    Case("vllm", "m3_nvfp4", True, "marlin"): "marlin",
    Case("sglang", "m3_nvfp4", True, "marlin"): "marlin",
    Case("vllm", "m3", True, "readme"): "flashinfercutedsl",
    Case("vllm", "m3", True, "cutlass"): "flashinfercutlass",
}
"""With the kernel that the probe should name on Hopper. `default` and `readme` name no MoE backend."""
LOST = [Case("vllm", "m3_nvfp4", plugin, "marlin-lost") for plugin in (False, True)]
NVFP4_SABOTAGED = {
    Case("vllm", "m3_nvfp4", True, "default-silu"): "plain SiLU",
    Case("vllm", "m3_nvfp4", True, "default-alpha"): "a wrong alpha",
    Case("sglang", "m3_nvfp4", True, "marlin-silu"): "plain SiLU",
}
UNEQUAL_SCALES = [Case("vllm", "m2_nvfp4_unequal", plugin, "marlin") for plugin in (False, True)]
STATIC = [Case(engine, "m3_static", True) for engine in ENGINES]
STATIC_SABOTAGED = Case("vllm", "m3_static", True, "silu")
DUMMY = Case("sglang", "m3_int4", True, "dummy")
OVERRIDDEN = [Case(engine, "m3_fp8", True, "silu-allowed") for engine in ENGINES]
PLAIN = [Case(engine, "m3", True) for engine in ENGINES]
RANKS = [
    *(Case(engine, "m3", True, variant) for engine in ENGINES for variant in ("tp2", "ep2")),
    *(Case(engine, "m2", True, "tp2") for engine in ENGINES),
    Case("vllm", "m3", True, "tp8"),
]
ODD_RANK = [Case(engine, "m2", True, "tp2-odd") for engine in ENGINES]
MTP = Case("vllm", "m3_mtp", True)
SPOILED_PARTS = {"router": "wrong", "indexer": "uncompilable", "attention": "wrong"}
SPOILED = [Case(engine, "m3", True, "spoiled") for engine in ENGINES]
SPOILED_AND_NAMED = [
    Case(engine, "m3", True, f"spoiled-{part}") for engine in ENGINES for part in ("router", "indexer")
]
DISABLED = [Case(engine, "m3", True, "disabled") for engine in ENGINES]
UNTUNED = [Case(engine, "m3", True, "stand_in") for engine in ENGINES]
UNTUNED_AND_NAMED = [Case(engine, "m3", True, "stand_in-named") for engine in ENGINES]
TUNED = [Case(engine, "m3", True, "default-stand_in-tuned") for engine in ENGINES]
"""`tune` times the default MoE backend, so these serve on it."""
ON_THE_STAND_IN = [*UNTUNED, *UNTUNED_AND_NAMED, *TUNED]
WITH_OUR_EXPERTS = {
    **{
        Case(engine, "m2_fp8_block", True, variant): "fp8_block weights in the gate_up layout"
        for engine in ENGINES
        for variant in ("default", "ep2")
    },
    Case("vllm", "m3", True, "readme"): "bfloat16 weights in the interleaved_32 layout",
    Case("vllm", "m3_mxfp8", True, "default"): "mxfp8 weights in the humming layout",
    Case("vllm", "m3_nvfp4", True, "default"): "nvfp4 weights in the humming layout",
    Case("sglang", "m3", True): "bfloat16 weights in the gate_up layout",
    **{
        Case(engine, "m3", True, variant): "bfloat16 weights in the gate_up layout"
        for engine in ENGINES
        for variant in ("tp2", "ep2")
    },
}
"""With how their row in the table begins on Hopper."""
EXPERT_NOISE_FLOORS = {
    "m2": Case("vllm", "m2_fp8_block", False, "default"),
    "m3": Case("vllm", "m3", False, "readme"),
}
"""All of M3's formats keep their activations in 16 bits on Hopper, so they share one."""
FAULTY_EXPERTS = [Case(engine, "m2_fp8_block", True, "default-halved") for engine in ENGINES]
ASKED_FOR_EXPERTS = [*WITH_OUR_EXPERTS, *EXPERT_NOISE_FLOORS.values(), *FAULTY_EXPERTS]
_WITH_STOCK = [*COMPARED, *GUARDED, *PUBLISHED]
CASES = {
    case.name: case
    for case in [
        *_WITH_STOCK,
        *(case.stock for case in _WITH_STOCK),
        FAULTY,
        NO_BETA,
        *TIES,
        *SABOTAGED,
        *(*LOST, *NVFP4_SABOTAGED, *UNEQUAL_SCALES),
        *STATIC,
        STATIC_SABOTAGED,
        DUMMY,
        *OVERRIDDEN,
        *(*RANKS, *ODD_RANK, MTP, *SPOILED, *SPOILED_AND_NAMED, *DISABLED),
        *ASKED_FOR_EXPERTS,
        *ON_THE_STAND_IN,
    ]
}


def write_checkpoint(name, folder):
    heads = 1 if name == "m3_one_head" else 4
    formats = {**FORMATS, **PUBLISHED_FORMATS, "m2_nvfp4_unequal": "nvfp4"}
    write_tiny(name[:2], folder, index_heads=heads, experts=formats.get(name, "bf16"))
    if name == "m2_nvfp4_unequal":
        _give_up_its_own_scale(folder)
    if name == "m3_mtp":
        add_mtp(folder)
    if name == "m3_static":
        _fix_the_scales(folder)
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


def _give_up_its_own_scale(folder):
    """Each up matrix gets three times its global scale, and is quantised again for that."""
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    for module in quantized.modules(weights, r"\.w3$"):
        stored = {name: weights[f"{module}.{name}"] for name in ("weight", "weight_scale", "weight_scale_2")}
        again = nvfp4.quantize(nvfp4.dequantize(stored), 3 * nvfp4.RANGE * stored["weight_scale_2"])
        weights |= {f"{module}.{name}": tensor for name, tensor in again.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _fix_the_scales(folder):
    """FP8 experts with one scale for each weight, and a calibrated one for each input."""
    config, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    config, _ = quantized.quantize("fp8", config, {})
    scheme = config["quantization_config"]["config_groups"]["group_0"]
    scheme["weights"] = scheme["input_activations"] = {**scheme["weights"], "strategy": "tensor"}
    weights = {key: value.clone() for key, value in weights.items()}
    for module in quantized.modules(weights, quantized.EXPERT):
        key = f"{module}.weight"
        scale = weights[key].float().abs().max() / 448
        weights[key] = (weights[key].float() / scale).to(torch.float8_e4m3fn)
        weights[f"{module}.weight_scale"] = scale[None]
        weights[f"{module}.input_scale"] = (
            torch.tensor([56.0 if module.endswith(("w2", "down_proj")) else 8.0]) / 448
        )
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
