"""Every name that the adapter takes from inside vLLM."""

from typing import Any

from ..hooks import Engine, Target

VLLM = Engine("vLLM", "vllm", tested=("0.35.0",))

ADD_ARGUMENTS = Target("vllm.engine.arg_utils:EngineArgs.add_cli_args", "parser")
READ_ARGUMENTS = Target("vllm.engine.arg_utils:EngineArgs.from_cli_args", "args", may_take="")
CREATE_CONFIG = Target("vllm.engine.arg_utils:EngineArgs.create_engine_config", "self")
ENGINE_ARGUMENTS = Target("vllm.engine.arg_utils:EngineArgs", "additional_config")
CREATE_WORKER = Target("vllm.v1.worker.worker_base:WorkerBase.__init__", "vllm_config")
SWITCH = (ADD_ARGUMENTS, READ_ARGUMENTS, CREATE_CONFIG, ENGINE_ARGUMENTS, CREATE_WORKER)

PLATFORM = Target("vllm.platforms:current_platform")
WORKER = (PLATFORM, Target("vllm.v1.worker.worker_base:WorkerBase.load_model"))

_MOE = "vllm.model_executor.layers.fused_moe"
_M3 = "vllm.models.minimax_m3.nvidia.model"
BUILD_EXPERTS = {
    "m2": Target("vllm.model_executor.models.minimax_m2:FusedMoEFactory", "prefix"),
    "m3": Target(f"{_M3}:FusedMoEFactory", "prefix swiglu_alpha swiglu_beta swiglu_limit"),
}
BUILD_MEGA_EXPERTS = Target(
    f"{_M3}:MiniMaxM3MoE._init_mega_moe_experts", "config quant_config prefix", may_take="self"
)

_COMPUTE = {"takes": "hidden_states router_logits indices_type", "may_take": "self input_ids"}
BIAS_ROUTER = Target(f"{_MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter")
PLAIN_ROUTER = Target(f"{_MOE}.router.fused_topk_router:FusedTopKRouter")
PADDING_MASK = Target(f"{_MOE}.router.base_router:get_moe_padding_mask", "num_tokens")
ROUTER = (
    Target(f"{BIAS_ROUTER.path}._compute_routing", **_COMPUTE),
    Target(f"{PLAIN_ROUTER.path}._compute_routing", **_COMPUTE),
    Target(
        BIAS_ROUTER.path + ".__init__",
        "top_k global_num_experts e_score_correction_bias renormalize routed_scaling_factor scoring_func "
        "num_fused_shared_experts shared_expert_weight",
    ),
    PADDING_MASK,
)

BUILD_MLP = Target(f"{_M3}:MiniMaxM3MLP.__init__", "prefix")
SWIGLU = (
    Target(f"{_M3}:SiluAndMulWithClamp.__init__", "swiglu_limit alpha beta"),
    Target(f"{_MOE}.config:FusedMoEQuantConfig", "gemm1_alpha gemm1_beta gemm1_clamp_limit"),
    Target(f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.get_fused_moe_quant_config", "layer"),
)

_INDEXER = "vllm.models.minimax_m3.common.indexer"
SELECT_INDEXER = Target(f"{_INDEXER}:select_indexer_impl_cls", "topk_blocks")
TRITON_INDEXER = Target(f"{_INDEXER}:MiniMaxM3IndexerTritonImpl")
FLASHINFER_INDEXER = "MiniMaxM3IndexerFlashInferImpl"  # By name: importing it needs FlashInfer.
FORWARD_CONTEXT = Target("vllm.forward_context:get_forward_context")
WORKSPACE = Target("vllm.v1.worker.workspace:current_workspace_manager")
INDEXER = (
    Target(
        f"{TRITON_INDEXER.path}.__init__",
        "prefix topk_blocks sparse_block_size num_index_heads index_head_dim init_blocks local_blocks "
        "score_type topk_indices_buffer",
        may_take="self num_kv_heads scale cache_config indexer_kv_dtype",
    ),
    Target(f"{TRITON_INDEXER.path}.forward", "index_query"),
    Target(f"{TRITON_INDEXER.path}.reserve_workspace"),
    Target(f"{_INDEXER}:MiniMaxM3IndexerMetadata", "num_actual_tokens num_decode_tokens prefill decode"),
    Target(
        f"{_INDEXER}:MiniMaxM3IndexerDecodeMetadata", "seq_lens block_table decode_query_len query_start_loc"
    ),
    Target(
        f"{_INDEXER}:MiniMaxM3IndexerPrefillMetadata",
        "seq_lens block_table cu_seqlens_q max_query_len max_seq_len",
    ),
    Target("vllm.v1.worker.workspace:WorkspaceManager.get_simultaneous"),
    FORWARD_CONTEXT,
    WORKSPACE,
)

PARTS = {"router": ROUTER, "swiglu": SWIGLU, "indexer": INDEXER}


def routes_for_itself(runner: Any) -> bool:
    return bool(VLLM.read(runner, "is_monolithic"))


def quant_method(runner: Any) -> Any:
    return VLLM.read(runner, "routed_experts.quant_method")


def specialized_decode(vllm_config: Any) -> bool:
    """Whether fused kernels, with their own router, indexer and activation, take over small decode steps."""
    return bool(vllm_config.additional_config.get("decode_backend", "auto") != "auto")
