"""Every name that the adapter takes from inside SGLang."""

import argparse
from typing import Any

from ..hooks import Engine, Target

SGLANG = Engine("SGLang", "sglang", tested=("0.5.23", "1.0.1"))

ADD_ARGUMENTS = Target("sglang.srt.server_args:ServerArgs.add_cli_args", "parser")
READ_ARGUMENTS = Target("sglang.srt.server_args:ServerArgs.from_cli_args", "args", may_take="")
SWITCH = (ADD_ARGUMENTS, READ_ARGUMENTS)

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
LOAD_MODEL = Target(f"{_RUNNER}.load_model", "self")
BUILD_ATTENTION = Target(f"{_RUNNER}.init_attention_backends", "self")
WORKER = (LOAD_MODEL, BUILD_ATTENTION)

_TOPK = "sglang.srt.layers.moe.topk"
ROUTER_MODULE = Target(f"{_TOPK}:TopK")
STANDARD_OUTPUT = Target(f"{_TOPK}:TopKOutputFormat.STANDARD")
GATE = Target(
    f"{_TOPK}:biased_topk_jit_kernel_impl",
    "gating_output correction_bias topk renormalize scoring_func num_fused_shared_experts "
    "routed_scaling_factor num_token_non_padded apply_routed_scaling_factor_on_output",
    may_take="hidden_states expert_location_dispatch_info dp_real_rows packed_out sqrtsoftplus_log1p "
    "router_logits_partials num_shared_append",
)
GATE_SCORING_FUNCS = ("sigmoid", "sqrtsoftplus")
"""Those that reach `GATE`."""
ROUTER = (
    ROUTER_MODULE,
    STANDARD_OUTPUT,
    GATE,
    Target(
        f"{_TOPK}:TopKConfig",
        "top_k renormalize scoring_func correction_bias custom_routing_function use_grouped_topk "
        "output_format routed_scaling_factor apply_routed_scaling_factor_on_output fused_gate_packed_ids",
    ),
    Target(f"{_TOPK}:TopKConfig.num_shared_topk_slots"),
)

_SPARSE = "sglang.srt.layers.attention.minimax_sparse_ops.minimax_sparse"
_BOTH = "q k_cache sink req_to_token slot_ids seq_lens topk init_blocks local_blocks disable_index_value"
_UNUSED = "v_cache sm_scale use_tma score_type page_size q_scale k_scale v_scale"
PREFILL = Target(
    f"{_SPARSE}:flash_prefill_with_topk_index",
    f"{_BOTH} cu_seqlens max_seqlen_q max_seqlen_k",
    may_take=f"{_UNUSED} prefix_lens block_size_q block_size_k cu_seqblocks_q max_seqblock_q all_seqblock_q",
)
DECODE = Target(
    f"{_SPARSE}:flash_decode_with_topk_idx",
    _BOTH,
    may_take=f"{_UNUSED} max_seqlen block_size use_dense_main_attn",
)
DECODE_STEP = Target(f"{_SPARSE}:minimax_sparse_decode", "packed_queries")
INDEXER = (PREFILL, DECODE, DECODE_STEP)
HOOKED_BACKENDS = ("MiniMaxBF16SparseAttnBackend", "MiniMaxSparseAttnBackend")
"""The sparse backends that call `PREFILL` and `DECODE`, in 1.0.1 and in 0.5.23."""

MLP = Target("sglang.srt.models.minimax_m3:MiniMaxM3MLP")
EXPERTS = Target("sglang.srt.layers.moe.fused_moe_triton.layer:FusedMoE")
SWIGLU = (MLP, Target(f"{EXPERTS.path}.__init__", "gemm1_alpha gemm1_clamp_limit"))

PARTS = {"router": ROUTER, "swiglu": SWIGLU, "indexer": INDEXER}


def uses_ray(args: argparse.Namespace) -> bool:
    return bool(getattr(args, "use_ray", False))


def uses_torch_compile(runner: Any) -> bool:
    return bool(getattr(runner.server_args, "enable_torch_compile", False))


def uses_monokernel() -> bool:
    """Whether one fused kernel, with its own router, indexer and activation, takes over decode steps."""
    selected = Target("sglang.srt.kernel_plugins.amd.binding:_backend")
    return selected.problem() is None and selected.get()() is not None


def stages_its_own_routing(moe_block: Any) -> bool:
    return getattr(moe_block, "mega_moe_fused_routing", False) is not False


def sparse_backend(runner: Any) -> Any:
    backend = SGLANG.read(runner, "attn_backend")
    backend = getattr(backend, "primary", backend)  # Two-batch overlap wraps it.
    return getattr(backend, "sparse", backend)


def sparse_layers_of(runner: Any) -> list[int]:
    """The sparse layers that this worker holds."""
    return list(getattr(SGLANG.read(runner, "token_to_kv_pool"), "sparse_layer_id_mapping", ()))


def index_heads_of(runner: Any) -> int:
    """This worker's share of the index heads."""
    return max((getattr(module, "num_idx_heads", 0) for module in runner.model.modules()), default=0)


def holds_every_layer(runner: Any) -> bool:
    return bool(SGLANG.read(runner, "server_args.pp_size") == 1)


def expert_values(experts: Any) -> tuple[float, float]:
    """The alpha and clamp that a layer's routed experts were given."""
    config = SGLANG.read(experts, "moe_runner_config")
    return SGLANG.read(config, "gemm1_alpha"), SGLANG.read(config, "gemm1_clamp_limit")


def mlp_values(mlp: Any) -> tuple[float, float]:
    return SGLANG.read(mlp, "swiglu_alpha"), SGLANG.read(mlp, "swiglu_limit")
