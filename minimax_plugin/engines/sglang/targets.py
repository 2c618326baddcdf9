"""The names that the adapter hooks or calls in SGLang. Attributes of instances go through `SGLANG.read`."""

from ..core.patching import Target

ADD_ARGUMENTS = Target("sglang.srt.server_args:ServerArgs.add_cli_args", "parser")
READ_ARGUMENTS = Target("sglang.srt.server_args:ServerArgs.from_cli_args", "args", may_take="")

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
LOAD_MODEL = Target(f"{_RUNNER}.load_model", "self")
BUILD_ATTENTION = Target(f"{_RUNNER}.init_attention_backends", "self")

_TOPK = "sglang.srt.layers.moe.topk"
ROUTER_MODULE = Target(f"{_TOPK}:TopK")
M3_MOE = "MiniMaxM3MoE"
STANDARD_OUTPUT = Target(f"{_TOPK}:TopKOutputFormat.STANDARD")
ROUTING_KERNEL = Target(
    f"{_TOPK}:biased_topk_jit_kernel_impl",
    "hidden_states gating_output correction_bias topk renormalize scoring_func num_fused_shared_experts "
    "routed_scaling_factor num_token_non_padded apply_routed_scaling_factor_on_output",
    may_take="hidden_states expert_location_dispatch_info dp_real_rows packed_out sqrtsoftplus_log1p "
    "router_logits_partials num_shared_append",
)
KERNEL_SCORING_FUNCS = ("sigmoid", "sqrtsoftplus")
"""The scoring functions for which SGLang calls `ROUTING_KERNEL`."""
M2_FORWARD = Target(
    "sglang.srt.models.minimax_m2:MiniMaxM2MoE.forward_normal", "hidden_states", may_take="self"
)
M3_LOGITS = Target(
    f"sglang.srt.models.minimax_m3:{M3_MOE}._compute_router_logits", "hidden_states", may_take="self"
)
DP_ATTENTION = Target("sglang.srt.layers.dp_attention:is_dp_attention_enabled")
ROUTER = (
    ROUTER_MODULE,
    STANDARD_OUTPUT,
    ROUTING_KERNEL,
    Target(
        f"{_TOPK}:TopKConfig",
        "top_k renormalize scoring_func correction_bias custom_routing_function use_grouped_topk "
        "output_format routed_scaling_factor apply_routed_scaling_factor_on_output fused_gate_packed_ids",
    ),
    DP_ATTENTION,
)

_SPARSE = "sglang.srt.layers.attention.minimax_sparse_ops.minimax_sparse"
_INDEX = "q k_cache sink req_to_token slot_ids seq_lens topk init_blocks local_blocks disable_index_value"
_IGNORED = "v_cache sm_scale use_tma score_type page_size q_scale k_scale v_scale"
PREFILL = Target(
    f"{_SPARSE}:flash_prefill_with_topk_index",
    f"{_INDEX} cu_seqlens max_seqlen_q max_seqlen_k",
    may_take=f"{_IGNORED} prefix_lens block_size_q block_size_k cu_seqblocks_q max_seqblock_q all_seqblock_q",
)
DECODE = Target(
    f"{_SPARSE}:flash_decode_with_topk_idx",
    _INDEX,
    may_take=f"{_IGNORED} max_seqlen block_size use_dense_main_attn",
)
DECODE_STEP = Target(f"{_SPARSE}:minimax_sparse_decode", "packed_queries")
INDEXER = (PREFILL, DECODE, DECODE_STEP)

_ATTEND = "q k_cache v_cache sink req_to_token slot_ids seq_lens topk_idx sm_scale k_scale v_scale"
ATTEND_PREFILL = Target(
    f"{_SPARSE}:flash_prefill_with_gqa_share_sparse",
    f"{_ATTEND} cu_seqlens max_seqlen_q",
    may_take="block_size_q block_size_k prefix_lens use_tma cu_seqblocks_q max_seqblock_q "
    "q_scale loc_mapping",
)
ATTEND_DECODE = Target(
    f"{_SPARSE}:flash_decode_with_gqa_share_sparse",
    _ATTEND,
    may_take="block_size use_tma page_size q_scale hisparse_slots out_quant",
)
ATTENTION = (ATTEND_PREFILL, ATTEND_DECODE, DECODE_STEP)

MLP = Target("sglang.srt.models.minimax_m3:MiniMaxM3MLP")
EXPERTS = Target("sglang.srt.layers.moe.fused_moe_triton.layer:FusedMoE")
_MOE = "sglang.srt.layers.moe"
DEINTERLEAVE = Target(
    "sglang.srt.layers.quantization.marlin_utils_fp4:deinterleave_moe_mxfp4_w13_for_marlin",
    "layer",
    may_take="",
)
STANDARD_ROUTING = Target(f"{_TOPK}:StandardTopKOutput", "topk_weights topk_ids router_logits")
BYPASSED_FORMAT = Target(f"{_TOPK}:TopKOutputFormat.BYPASSED")
SYMMETRIC = Target("sglang.srt.distributed.device_communicators.pynccl_allocator:is_symmetric_memory_enabled")
BUILD_EXPERTS = Target(f"{EXPERTS.path}.__init__")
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
    *(STANDARD_ROUTING, BYPASSED_FORMAT, SYMMETRIC),
)

_STANDARD = f"{_MOE}.token_dispatcher.standard"
DISPATCH_OUTPUT = Target(
    f"{_STANDARD}:StandardDispatchOutput",
    "hidden_states hidden_states_scale topk_output hidden_states_pre_quant",
    may_take="",
)
COMBINE_INPUT = Target(f"{_STANDARD}:StandardCombineInput", "hidden_states")
USE_SYMMETRIC = Target(
    "sglang.srt.distributed.device_communicators.pynccl_allocator:use_symmetric_memory", "disabled"
)
SAME_SIZE_ON_ALL_RANKS = Target("sglang.srt.layers.dp_attention:is_allocation_symmetric")
PARALLEL = Target("sglang.srt.runtime_context:get_parallel")
FUSED_EXPERTS = (
    Target(f"{EXPERTS.path}.run_moe_core", "dispatch_output"),
    Target(
        f"{_MOE}.moe_runner.triton:fused_experts_none_to_triton",
        "dispatch_output quant_info runner_config",
        may_take="",
    ),
    Target(
        f"{_MOE}.moe_runner.triton:TritonMoeQuantInfo",
        "w13_weight w2_weight w13_scale w2_scale b13 b2 block_shape",
    ),
    Target(
        f"{_MOE}.moe_runner.base:MoeRunnerConfig",
        "hidden_size top_k params_dtype routed_scaling_factor apply_router_weight_on_input "
        "gate_up_interleaved",
    ),
    *(DISPATCH_OUTPUT, COMBINE_INPUT, STANDARD_ROUTING),
    *(SYMMETRIC, USE_SYMMETRIC, SAME_SIZE_ON_ALL_RANKS, PARALLEL),
)

DSA = "sglang.srt.layers.attention.dsa"
TOKEN_INDEXER = Target(f"{DSA}.dsa_indexer:Indexer")
TOKEN_INDEXERS = ("Indexer", "Fp4Indexer")
"""`TOKEN_INDEXER`, and the one subclass that is known to call the same top-k."""
TOPK = Target(
    f"{DSA}.dsa_topk_backend:DSATopKBackend.topk_func", "score lengths topk row_starts", may_take="self"
)
TOPK_TRANSFORM = Target(
    f"{DSA}.dsa_topk_backend:DSATopKBackend.topk_transform",
    "logits lengths topk topk_transform_method attn_metadata cu_seqlens_q_topk topk_indices_offset "
    "row_starts batch_idx_list force_unfused_topk",
    may_take="self packed_extend_topk",
)
RAGGED = Target(f"{DSA}.dsa_topk_backend:TopkTransformMethod.RAGGED")
FUSES_TOPK = Target("sglang.srt.environ:envs.SGLANG_DSA_FUSE_TOPK")
SAMPLED_TOPK_VARIABLE = "SGLANG_OPT_USE_PREFILL_LITE_TOPK"
TOKEN_TOPK = (
    *(TOPK, TOPK_TRANSFORM, RAGGED, FUSES_TOPK),
    Target(f"{TOKEN_INDEXER.path}.__init__", "index_topk layer_id"),
    Target("sglang.srt.layers.attention.dsa_backend:DSAMetadata", "page_size page_table_1 real_page_table"),
)
