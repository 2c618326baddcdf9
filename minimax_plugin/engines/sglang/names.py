"""Every name that the adapter takes from inside SGLang."""

import argparse
import contextlib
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
_MOE = "sglang.srt.layers.moe"
DEINTERLEAVE = Target(
    "sglang.srt.layers.quantization.marlin_utils_fp4:deinterleave_moe_mxfp4_w13_for_marlin",
    "layer",
    may_take="",
)
_STANDARD_ROUTING = Target(f"{_TOPK}:StandardTopKOutput", "topk_weights topk_ids router_logits")
_BYPASSED_FORMAT = Target(f"{_TOPK}:TopKOutputFormat.BYPASSED")
_ALL_TO_ALL = Target(f"{_MOE}.utils:get_moe_a2a_backend")
_DEEPEP_MODE = Target(f"{_MOE}.utils:get_deepep_mode")
_GATHERS = Target(f"{_MOE}.utils:should_use_flashinfer_cutlass_moe_fp4_allgather")
_SYMMETRIC = Target(
    "sglang.srt.distributed.device_communicators.pynccl_allocator:is_symmetric_memory_enabled"
)
_PLATFORM = Target("sglang.srt.runtime_context:get_platform")
LAYOUT_VARIABLE, COMPACT_VARIABLE = "SGLANG_DEEPGEMM_STANDARD_LAYOUT", "SGLANG_OPT_DG_COMPACT_EAGER"
_LAYOUT, _COMPACT = (
    Target(f"sglang.srt.environ:envs.{name}") for name in (LAYOUT_VARIABLE, COMPACT_VARIABLE)
)
SWIGLU = (
    MLP,
    Target(f"{EXPERTS.path}.__init__", "gemm1_alpha gemm1_clamp_limit gate_up_interleaved"),
    Target(f"{EXPERTS.path}.run_moe_core", "dispatch_output"),
    Target(f"{_MOE}.moe_runner.marlin:MarlinMoeQuantInfo", "expert_map global_num_experts"),
    Target(
        "sglang.srt.layers.quantization.unquant:UnquantizedFusedMoEMethod._torch_compile_forward",
        "num_tokens",
    ),
    DEINTERLEAVE,
    *(_STANDARD_ROUTING, _BYPASSED_FORMAT, _ALL_TO_ALL, _DEEPEP_MODE, _GATHERS, _SYMMETRIC),
    *(_PLATFORM, _LAYOUT, _COMPACT),
)

# Quant methods and schemes go by name, because importing some of them needs their kernels.
UNQUANTIZED, WNA16_MARLIN = "UnquantizedFusedMoEMethod", "CompressedTensorsWNA16MoE"
SILU_METHODS = (
    "W4AFp8MoEMethod",
    "CompressedTensorsW4AFP8MoE",
    "HummingMoEMethod",
    "Mxfp4FlashinferTrtllmMoEMethod",
)
SILU_ON_TRTLLM = (
    UNQUANTIZED,
    "CompressedTensorsW4A4Nvfp4MoE",
    "CompressedTensorsW8A8Fp8MoE",
    "ModelOptFp8MoEMethod",
)
SILU_ON_CUTEDSL = ("ModelOptNvFp4FusedMoEMethod", "ModelOptNvFp4OnlineFusedMoEMethod")
DROPS_VALUES = {"Mxfp4FlashinferCutlassMoEMethod": "alpha and beta", "CompressedTensorsMxInt4MoE": "beta"}
_MOVE_WEIGHTS = ("KTEPWrapperMethod", "PagedExpertsMoEMethod")
TRITON, DEEP_GEMM, MEGA_MOE, CUTEDSL = "triton", "deep_gemm", "megamoe", "flashinfer_cutedsl"
SILU_RUNNERS = ("cutlass", "humming", "flashinfer_megamoe")
TRTLLM_RUNNERS = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "experimental_sgl_trtllm")
NO_FUSED_PATH = "SGLANG_CI_DISABLE_MOE_FUSED_FUNC"

_DSA = "sglang.srt.layers.attention.dsa"
TOKEN_INDEXER = Target(f"{_DSA}.dsa_indexer:Indexer")
TOKEN_INDEXERS = ("Indexer", "Fp4Indexer")
"""It, and the subclass that chooses as it does."""
TOPK = Target(
    f"{_DSA}.dsa_topk_backend:DSATopKBackend.topk_func", "score lengths topk row_starts", may_take="self"
)
TOPK_TRANSFORM = Target(
    f"{_DSA}.dsa_topk_backend:DSATopKBackend.topk_transform",
    "logits lengths topk topk_transform_method attn_metadata cu_seqlens_q_topk topk_indices_offset "
    "row_starts batch_idx_list force_unfused_topk",
    may_take="self packed_extend_topk",
)
RAGGED = Target(f"{_DSA}.dsa_topk_backend:TopkTransformMethod.RAGGED")
FUSES_TOPK = Target("sglang.srt.environ:envs.SGLANG_DSA_FUSE_TOPK")
SAMPLED_TOPK_VARIABLE = "SGLANG_OPT_USE_PREFILL_LITE_TOPK"
_MEGAKERNEL = Target("sglang.srt.kernel_plugins.nvidia.binding:megakernel_enabled")
TOKEN_TOPK = (
    *(TOPK, TOPK_TRANSFORM, RAGGED, FUSES_TOPK, _MEGAKERNEL),
    Target(f"{TOKEN_INDEXER.path}.__init__", "index_topk layer_id"),
    Target("sglang.srt.layers.attention.dsa_backend:DSAMetadata", "page_size page_table_1 real_page_table"),
)

PARTS = {"router": ROUTER, "swiglu": SWIGLU, "indexer": INDEXER, "topk": TOKEN_TOPK}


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


def model_scope(runner: Any) -> contextlib.AbstractContextManager[object]:
    """From 1.0.1, a draft and its target each have their own MoE backends, which hold within this."""
    scope: contextlib.AbstractContextManager[object] = getattr(
        runner, "model_context", contextlib.nullcontext
    )()
    return scope


def experts_of(block: Any) -> tuple[Any, bool]:
    """A module's routed experts, if it has any, and whether LoRA has wrapped them."""
    held = getattr(block, "experts", None)
    experts = getattr(held, "base_layer", held)
    return (experts, experts is not held) if isinstance(experts, EXPERTS.get()) else (None, False)


def method_of(experts: Any) -> Any:
    """What runs a layer's experts: its scheme, or else its quant method, inside any wrapper that offloads."""
    method = SGLANG.read(experts, "quant_method")
    method = getattr(method, "gpu_method", None) or getattr(method, "base_method", None) or method
    return getattr(experts, "scheme", None) or method


def method_name(experts: Any) -> str:
    return type(method_of(experts)).__name__


def runner_name(experts: Any) -> str:
    return str(getattr(SGLANG.read(experts, "runner_backend"), "value", "its own kernel"))


def is_per_tensor_fp8(experts: Any) -> bool:
    return method_name(experts) == "Fp8MoEMethod" and not getattr(method_of(experts), "block_quant", True)


def has_fused_path(experts: Any) -> bool:
    runner = getattr(method_of(experts), "runner", None)
    return runner is None or SGLANG.read(runner, "fused_func") is not None


def is_interleaved(experts: Any) -> bool:
    return bool(SGLANG.read(experts, "moe_runner_config.gate_up_interleaved"))


def keep_kernel_under_compile(method: Any) -> None:
    """At one token, `torch.compile` would swap the kernel for torch code that knows only plain SiLU."""
    method._torch_compile_forward = lambda num_tokens: None


def expert_map_of(experts: Any) -> dict[str, Any]:
    """What Marlin needs to know under expert parallelism."""
    places = getattr(experts.dispatcher, "local_expert_mapping", None)
    return {} if places is None else {"expert_map": places, "global_num_experts": experts.num_experts}


def all_to_all() -> str:
    return str(_ALL_TO_ALL.get()().value)


def on_hopper() -> bool:
    return bool(SGLANG.read(_PLATFORM.get()(), "is_sm90"))


def layout_follows_variable() -> bool:
    """Whether `LAYOUT_VARIABLE` picks DeepGEMM's layout. The other all-to-alls bring their own."""
    return all_to_all() in ("none", "flashinfer")


def has_masked_layout() -> bool:
    return not SGLANG.read(_PLATFORM.get()(), "is_sm120")


def always_masked() -> bool:
    """Whether DeepGEMM keeps to its masked layout, where that follows the variable."""
    asked = _LAYOUT.get().get().lower() == "masked" and not _COMPACT.get().get()
    return bool(asked and has_masked_layout())


def only_low_latency() -> bool:
    return all_to_all() in ("deepep", "mooncake", "nixl", "pplx") and not _DEEPEP_MODE.get()().enable_normal()


def involves_other_ranks() -> bool:
    """Allocating symmetric memory is a collective too."""
    return bool(all_to_all() != "none" or _GATHERS.get()() or _SYMMETRIC.get()())


def moves_weights(experts: Any) -> bool:
    return type(experts.quant_method).__name__ in _MOVE_WEIGHTS or bool(
        getattr(experts, "_dwdp_bound", False)
    )


def loads_later(runner: Any) -> bool:
    return getattr(runner, "startup_weight_load", None) is not None


def expert_shape(experts: Any) -> dict[str, Any]:
    read = SGLANG.read
    count, shared = read(experts, "num_experts"), read(experts, "num_fused_shared_experts")
    routed = read(experts, "num_local_experts") - shared
    first = read(experts, "moe_ep_rank") * routed
    return {
        "hidden": getattr(experts, "hidden_size_unpadded", None) or read(experts, "hidden_size"),
        "dtype": read(experts, "moe_runner_config.params_dtype"),
        "experts": count,
        "top_k": read(experts, "top_k"),
        "held": [*range(first, first + routed), *range(count - shared, count)],
    }


def run_experts(block: Any, tokens: Any, weights: Any, ids: Any, logits: Any) -> Any:
    """The routed experts alone, with no sum over the ranks."""
    experts = block.experts
    logits = logits[:, : experts.num_experts - experts.num_fused_shared_experts].contiguous()
    if block.topk.topk_config.output_format == _BYPASSED_FORMAT.get():  # The kernel routes for itself.
        routing = block.topk(tokens, logits)
    else:
        routing = _STANDARD_ROUTING.get()(weights, ids, logits)
    dispatched = experts.dispatcher.dispatch(hidden_states=tokens, topk_output=routing)
    return experts.run_moe_core(dispatch_output=dispatched).hidden_states


def scores_in_bf16() -> bool:
    asked = Target(f"{_DSA}.utils:use_bf16_indexer_logits")  # From 1.0.1.
    return asked.problem() is None and bool(asked.get()())


def attends_sparsely(runner: Any) -> bool:
    """Whether the attention backend, or one that it wraps, hands the indexers a `DSATopKBackend`."""
    backends = [SGLANG.read(runner, "attn_backend")]
    for wrapped in ("primary", "full_attn_backend", "decode_backend", "prefill_backend"):
        backends += [getattr(backend, wrapped) for backend in backends if hasattr(backend, wrapped)]
    return any(hasattr(backend, "dsa_topk_backend") for backend in backends)


def splits_context(runner: Any) -> bool:
    return bool(getattr(runner.server_args, "dcp_size", 1) > 1)


def uses_megakernel() -> bool:
    return bool(_MEGAKERNEL.get()())


def samples_prefill_topk(indexer: Any) -> bool:
    return getattr(indexer, "sampled_prefill_topk", None) is not None


def page_tables(metadata: Any) -> tuple[Any, int, Any]:
    """Each request's pages, their size, and each request's single slots."""
    return metadata.real_page_table, metadata.page_size, metadata.page_table_1
