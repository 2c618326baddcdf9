"""The few weights that decide how much work a step is. The rest are tiny dummy values.

The embedding therefore makes up nearly the whole hidden state. A token's experts follow from its id, with no
ties, and the LM head always predicts the next token of a fixed cycle. So both servers see the same tokens and
activate the same experts, and requests with different prompts do not converge.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ....formats import mxfp8
from ....formats.packing import E8M0_BIAS
from ...tiny import tokenizer

WORDS = [token for token, plain in enumerate(tokenizer.spoken()) if plain]
SIGNS = [token for token in range(len(tokenizer.SPECIAL), tokenizer.SIZE) if token not in WORDS]
"""The other tokens. Their embeddings lack `COMMON`, so each chooses different blocks."""
COMMON = 16.0
"""The first coordinate of every word's embedding. Only the index queries read it."""
QUERY_NOISE = 0.085
"""The size of a token's own part of its index query, relative to the part that all tokens share."""
FAST_PAIRS = 8
"""The rotary pairs that rotate noticeably from one token to the next."""
FP8_RMS, FP8_EXPONENT = 32, -16
"""The size of a dummy FP8 weight and the exponent of its scale. Their product is that of a bf16 dummy."""


@torch.no_grad()
def shrink_quantized(model: torch.nn.Module) -> None:
    """Give FP8 weights real ones' range of codes, which sets the GPU's power draw, and a tiny scale.

    Of the engines' own dummies, vLLM's would drown the embedding, and SGLang's are nearly all zero.
    """
    filled = set()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if "weight_scale" in name:
            tensor.fill_(2.0**FP8_EXPONENT if tensor.is_floating_point() else E8M0_BIAS + FP8_EXPONENT)
        elif name.endswith("_scale"):  # Those of an fp8 cache.
            tensor.fill_(1)
        elif tensor.dtype == torch.float8_e4m3fn and tensor.data_ptr() not in filled:
            filled.add(tensor.data_ptr())
            generator = torch.Generator(tensor.device).manual_seed(len(filled))
            tensor.copy_(
                torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, FP8_RMS, generator=generator)
            )


def steering(config: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights, under their published names."""
    text, root = (config["text_config"], "language_model.") if "text_config" in config else (config, "")
    hidden, experts = text["hidden_size"], text["num_local_experts"]
    generator = torch.Generator().manual_seed(0)
    embedding = _normal(generator, text["vocab_size"], hidden)
    head = torch.zeros_like(embedding)
    head[WORDS[1:] + WORDS[:1]] = embedding[WORDS] / hidden**0.5
    embedding[WORDS, 0] = COMMON
    unit = torch.full((hidden,), 0.0 if text.get("use_gemma_norm") else 1.0, device="cpu")
    yield from {f"{root}model.embed_tokens.weight": embedding, f"{root}lm_head.weight": head}.items()
    yield f"{root}model.norm.weight", unit
    for layer in range(text["num_hidden_layers"]):
        weights = {
            "input_layernorm.weight": unit,
            "post_attention_layernorm.weight": unit,
            "block_sparse_moe.gate.weight": _normal(generator, experts, hidden) / hidden**0.5,
            "block_sparse_moe.e_score_correction_bias": unit.new_zeros(experts),
        }
        for module, weight in index_weights(generator, text).items() if "text_config" in config else ():
            stored = mxfp8.quantize(weight) if "quantization_config" in config else {"weight": weight}
            weights |= {f"{module}.{name}": each for name, each in stored.items()}
        yield from ((f"{root}model.layers.{layer}.{name}", weight) for name, weight in weights.items())


def index_weights(generator: torch.Generator, text: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Neighbouring tokens choose nearly the same blocks, as on real weights: about 22 for four at 128K."""
    hidden, dim, pairs = text["hidden_size"], text["head_dim"], text["rotary_dim"] // 2
    query, key = (_normal(generator, dim, hidden) / hidden**0.5 for _ in range(2))
    shared = torch.randn(dim, generator=generator, dtype=torch.float32, device="cpu")
    shared[:FAST_PAIRS] = shared[pairs : pairs + FAST_PAIRS] = shared[2 * pairs :] = 0
    query *= QUERY_NOISE * shared.square().mean().sqrt()
    query[:, 0] = shared / COMMON
    return {"self_attn.index_q_proj": query, "self_attn.index_k_proj": key}


def _normal(generator: torch.Generator, rows: int, hidden: int) -> torch.Tensor:
    values = torch.randn(rows, hidden, generator=generator, dtype=torch.float32, device="cpu")
    values[:, 0] = 0
    return values
