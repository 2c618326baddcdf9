"""Seeded weights under the published names, scaled so that every choice shows in the output.

Attention is sharp, so the chosen blocks matter. Gates and ups reach the clamp. Each branch adds about as
much to the residual as the embedding holds, and no more, so that rounding stays a small part of it.
"""

from typing import Any

import numpy as np
import torch

from . import tokenizer

QK_GAIN = 1.5
"""On both norms: attention logits then have a deviation of about its square."""
ATTENTION_GAIN = 1.5
GATE_UP_DEVIATION = 4.0
DENSE_GAIN = 0.03
EXPERT_GAIN = 0.006
"""Lower beside a shared expert, because rounding alone can swap a routed expert for its near equal."""
ROUTER_BIAS_DEVIATION = 0.02
LOGIT_DEVIATION = 3.0
REPEAT_PENALTY = 16.0
"""Built into the head, so that a right server never says one token for ever."""


class _Draw:
    """numpy's stream, unlike torch's, is the same on every processor."""

    def __init__(self, seed: int, norms_add_one: bool) -> None:
        self._random = np.random.default_rng(seed)
        self._norm_offset = float(norms_add_one)
        self.weights: dict[str, torch.Tensor] = {}

    def normal(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> None:
        values = self._random.standard_normal(shape, dtype=np.float32) * deviation + mean
        self.weights[name] = torch.from_numpy(values).bfloat16()

    def linear(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        self.normal(f"{name}.weight", (outputs, inputs), gain / inputs**0.5)

    def norm(self, name: str, size: int, gain: float = 1.0) -> None:
        self.normal(f"{name}.weight", (size,), 0.05, gain - self._norm_offset)

    def mlp(self, name: str, parts: tuple[str, str, str], hidden: int, width: int, gain: float) -> None:
        gate, up, down = (f"{name}.{part}" for part in parts)
        self.linear(gate, width, hidden, GATE_UP_DEVIATION)
        self.linear(up, width, hidden, GATE_UP_DEVIATION)
        self.linear(down, hidden, width, gain)


def draw(config: dict[str, Any], seed: int) -> dict[str, torch.Tensor]:
    text = config.get("text_config", config)
    root = "language_model." if "text_config" in config else ""
    hidden = text["hidden_size"]
    out = _Draw(seed, norms_add_one=text.get("use_gemma_norm", False))
    out.normal(f"{root}model.embed_tokens.weight", (text["vocab_size"], hidden), 1.0)
    for layer in range(text["num_hidden_layers"]):
        name = f"{root}model.layers.{layer}"
        out.norm(f"{name}.input_layernorm", hidden)
        out.norm(f"{name}.post_attention_layernorm", hidden)
        _attention(out, f"{name}.self_attn", text, layer)
        _feed_forward(out, name, text, layer)
    out.norm(f"{root}model.norm", hidden)
    out.linear(f"{root}lm_head", text["vocab_size"], hidden, LOGIT_DEVIATION)
    head = out.weights[f"{root}lm_head.weight"]
    head -= out.weights[f"{root}model.embed_tokens.weight"] * (REPEAT_PENALTY / hidden)
    head[~torch.tensor(tokenizer.spoken())] = 0  # Never the best token.
    if "vision_config" in config:
        _vision(out, config["vision_config"], hidden)
    return out.weights


def _attention(out: _Draw, name: str, text: dict[str, Any], layer: int) -> None:
    hidden, dim = text["hidden_size"], text["head_dim"]
    queries, keys = text["num_attention_heads"] * dim, text["num_key_value_heads"] * dim
    for part, size in (("q", queries), ("k", keys)):
        out.linear(f"{name}.{part}_proj", size, hidden)
        out.norm(f"{name}.{part}_norm", dim if text["qk_norm_type"] == "per_head" else size, QK_GAIN)
    out.linear(f"{name}.v_proj", keys, hidden)
    out.linear(f"{name}.o_proj", hidden, queries, ATTENTION_GAIN)
    sparse = text.get("sparse_attention_config")
    if sparse and sparse["sparse_attention_freq"][layer]:
        for part, heads in (("q", sparse["sparse_num_index_heads"]), ("k", 1)):
            out.linear(f"{name}.index_{part}_proj", heads * sparse["sparse_index_dim"], hidden)
            out.norm(f"{name}.index_{part}_norm", sparse["sparse_index_dim"])


def _feed_forward(out: _Draw, name: str, text: dict[str, Any], layer: int) -> None:
    hidden, experts = text["hidden_size"], text["num_local_experts"]
    dense = ("gate_proj", "up_proj", "down_proj")
    if "moe_layer_freq" in text and not text["moe_layer_freq"][layer]:
        out.mlp(f"{name}.mlp", dense, hidden, text["dense_intermediate_size"], DENSE_GAIN)
        return
    moe = f"{name}.block_sparse_moe"
    out.linear(f"{moe}.gate", experts, hidden)
    out.normal(f"{moe}.e_score_correction_bias", (experts,), ROUTER_BIAS_DEVIATION)
    for key in (f"{moe}.gate.weight", f"{moe}.e_score_correction_bias"):
        out.weights[key] = out.weights[key].float()
    expert_gain = EXPERT_GAIN if text["shared_intermediate_size"] else DENSE_GAIN
    for expert in range(experts):
        out.mlp(f"{moe}.experts.{expert}", ("w1", "w3", "w2"), hidden, text["intermediate_size"], expert_gain)
    if text["shared_intermediate_size"]:
        out.mlp(f"{moe}.shared_experts", dense, hidden, text["shared_intermediate_size"], DENSE_GAIN)


def _vision(out: _Draw, vision: dict[str, Any], hidden: int) -> None:
    """A one-layer tower, only so that the loaders find every weight."""
    width, patch = vision["hidden_size"], vision["patch_size"]
    merging = vision["img_token_compression_config"]
    tower = "vision_tower.vision_model"
    layer = f"{tower}.encoder.layers.0"
    patches = (width, vision["num_channels"], merging["temporal_patch_size"], patch, patch)
    out.normal(f"{tower}.embeddings.patch_embedding.weight", patches, 0.02)
    shapes: dict[str, tuple[int, ...]] = {
        f"{tower}.pre_layrnorm": (width,),
        f"{layer}.layer_norm1": (width,),
        f"{layer}.layer_norm2": (width,),
        **{f"{layer}.self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")},
        f"{layer}.mlp.fc1": (vision["intermediate_size"], width),
        f"{layer}.mlp.fc2": (width, vision["intermediate_size"]),
        "multi_modal_projector.linear_1": (hidden, width),
        "multi_modal_projector.linear_2": (hidden, hidden),
        "patch_merge_mlp.linear_1": (hidden, hidden * merging["spatial_merge_size"] ** 2),
        "patch_merge_mlp.linear_2": (hidden, hidden),
    }
    for name, shape in shapes.items():
        out.normal(f"{name}.weight", shape, 0.02, mean=float(len(shape) == 1))
        out.normal(f"{name}.bias", shape[:1], 0.02)
