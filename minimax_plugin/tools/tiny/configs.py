"""The tiny models' configs: real expert counts and indexer geometry, and everything else narrow."""

from collections.abc import Sequence
from typing import Any

from . import tokenizer

TOKEN_IDS = {f"{name}_token_id": tokenizer.SPECIAL.index(f"<{name}>") for name in ("pad", "bos", "eos")}

_COMMON = {
    **TOKEN_IDS,
    "vocab_size": tokenizer.SIZE,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "partial_rotary_factor": 0.5,
    "rope_theta": 5_000_000,
    "rms_norm_eps": 1e-6,
    "use_qk_norm": True,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "tie_word_embeddings": False,
}


def m2() -> dict[str, Any]:
    return {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "dtype": "bfloat16",
        **_COMMON,
        "num_hidden_layers": 2,
        "attn_type_list": [1, 1],
        "num_key_value_heads": 4,
        "max_position_embeddings": 196_608,
        "qk_norm_type": "per_layer",
        "hidden_act": "silu",
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "shared_intermediate_size": 0,
    }


def m3(index_heads: int, sparse_layers: Sequence[int] = (0, 1, 1)) -> dict[str, Any]:
    """A layer that is marked has experts and an indexer."""
    marks = list(sparse_layers)
    return {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "torch_dtype": "bfloat16",
        "text_config": {
            "architectures": ["MiniMaxM3SparseForCausalLM"],
            **_COMMON,
            "num_hidden_layers": len(marks),
            "num_key_value_heads": index_heads,
            "max_position_embeddings": 1_048_576,
            "qk_norm_type": "per_head",
            "use_gemma_norm": True,
            "attention_output_gate": False,
            "hidden_act": "swigluoai",
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
            "dense_intermediate_size": 256,
            "shared_intermediate_size": _COMMON["intermediate_size"],
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "n_shared_experts": 1,
            "routed_scaling_factor": 2.0,
            "moe_layer_freq": marks,
            "sparse_attention_config": {
                "use_sparse_attention": True,
                "sparse_index_dim": 128,
                "sparse_num_index_heads": index_heads,
                "sparse_topk_blocks": 16,
                "sparse_block_size": 128,
                "sparse_score_type": "max",
                "sparse_init_block": 0,
                "sparse_local_block": 1,
                "sparse_attention_freq": marks,
                "sparse_disable_index_value": marks,
            },
        },
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 80,
            "intermediate_size": 80,
            "num_attention_heads": 8,  # vLLM splits them over its ranks, even if it serves no images.
            "num_hidden_layers": 1,
            "num_channels": 3,
            "patch_size": 14,
            "image_size": 336,
            "projection_dim": _COMMON["hidden_size"],
            "position_embedding_type": "rope",
            "rope_mode": "3d",
            "rope_theta": 10_000.0,
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-5,
            "vision_segment_max_frames": 4,
            "img_token_compression_config": _IMAGE_COMPRESSION,
        },
        "img_token_compression_config": _IMAGE_COMPRESSION,
        "image_token_index": tokenizer.SPECIAL.index("<image>"),
        "video_token_index": tokenizer.SPECIAL.index("<video>"),
        "multimodal_projector_bias": True,
        "projector_hidden_act": "gelu",
        "projector_hidden_size": _COMMON["hidden_size"],
    }


_IMAGE_COMPRESSION = {
    "image_token_compression_method": "patch_merge",
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
