"""The names that the adapter hooks or calls in vLLM. Attributes of instances go through `VLLM.read`."""

from typing import Any

from ..core.patching import Target
from . import compat
from .compat import PADDING_MASK, VLLM

ADD_ARGUMENTS = Target("vllm.engine.arg_utils:EngineArgs.add_cli_args", "parser")
READ_ARGUMENTS = Target("vllm.engine.arg_utils:EngineArgs.from_cli_args", "args", may_take="")
CREATE_CONFIG = Target("vllm.engine.arg_utils:EngineArgs.create_engine_config", "self")
ENGINE_ARGUMENTS = Target("vllm.engine.arg_utils:EngineArgs", "additional_config")
CREATE_WORKER = Target("vllm.v1.worker.worker_base:WorkerBase.__init__", "vllm_config")
SWITCH = (ADD_ARGUMENTS, READ_ARGUMENTS, CREATE_CONFIG, ENGINE_ARGUMENTS, CREATE_WORKER)

READ_FILE = Target("vllm.transformers_utils.repo_utils:get_hf_file_to_dict", "file_name model revision")

PLATFORM = Target("vllm.platforms:current_platform")
MODEL_TAG = Target("vllm.compilation.backends:model_tag")
TARGET_TAG = "backbone"
"""The value of `MODEL_TAG`, except while a draft model is being built."""
WORKER = (
    PLATFORM,
    MODEL_TAG,
    Target("vllm.config:ModelConfig.get_layers_start_end_indices", "parallel_config"),
    Target("vllm.v1.worker.worker_base:WorkerWrapperBase.initialize_from_config"),
)

_MOE = "vllm.model_executor.layers.fused_moe"
_M3 = "vllm.models.minimax_m3.nvidia.model"
BUILD_EXPERTS = {
    "m2": Target("vllm.model_executor.models.minimax_m2:FusedMoEFactory", "prefix"),
    "m3": Target(f"{_M3}:FusedMoEFactory", "prefix swiglu_alpha swiglu_beta swiglu_limit"),
}
BUILD_MOE = {
    "m2": Target("vllm.model_executor.models.minimax_m2:MiniMaxM2MoE.__init__", "prefix"),
    "m3": Target(f"{_M3}:MiniMaxM3MoE.__init__", "prefix"),
}
BUILD_MEGA_EXPERTS = Target(
    f"{_M3}:MiniMaxM3MoE._init_mega_moe_experts",
    "config quant_config prefix",
    may_take="self",
    absent=compat.BEFORE_0_34,
)

_COMPUTE: dict[str, Any] = {"takes": "hidden_states router_logits indices_type", "may_take": "self input_ids"}
BIAS_ROUTER = Target(f"{_MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter")
PLAIN_ROUTER = Target(f"{_MOE}.router.fused_topk_router:FusedTopKRouter")
SKIPS_PADDING = Target("vllm.envs:VLLM_MOE_SKIP_PADDING")
FORWARD_CONTEXT = Target("vllm.forward_context:get_forward_context")
HAS_FORWARD_CONTEXT = Target("vllm.forward_context:is_forward_context_available")
ROUTER = (
    Target(f"{BIAS_ROUTER.path}._compute_routing", **_COMPUTE),
    Target(f"{PLAIN_ROUTER.path}._compute_routing", **_COMPUTE),
    Target(
        BIAS_ROUTER.path + ".__init__",
        "top_k global_num_experts e_score_correction_bias renormalize routed_scaling_factor scoring_func "
        "num_fused_shared_experts shared_expert_weight",
    ),
    *(PADDING_MASK, SKIPS_PADDING, FORWARD_CONTEXT, HAS_FORWARD_CONTEXT),
    Target("vllm.forward_context:ForwardContext", "is_padding"),
)

BUILD_MLP = Target(f"{_M3}:MiniMaxM3MLP.__init__", "prefix")
CURRENT_CONFIG = Target("vllm.config:set_current_vllm_config", "vllm_config")
SET_FORWARD_CONTEXT = Target("vllm.forward_context:set_forward_context", "attn_metadata vllm_config")
_EXPERTS = f"{_MOE}.routed_experts:RoutedExperts"
ON_ONE_RANK = tuple(
    Target(f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEP{kind}")
    for kind in ("Modular", "Monolithic")
)
BATCHED_ON_ONE_RANK = Target(
    f"{_MOE}.prepare_finalize.batched:BatchedPrepareAndFinalize",
    "max_num_tokens num_local_experts num_dispatchers rank",
)
BUILD_ROUTED_EXPERTS = Target(f"{_EXPERTS}.__init__")
SWIGLU = (
    BATCHED_ON_ONE_RANK,
    CURRENT_CONFIG,
    SET_FORWARD_CONTEXT,
    *ON_ONE_RANK,
    Target(f"{_EXPERTS}.forward_modular", "x topk_weights topk_ids"),
    Target(f"{_EXPERTS}.forward_monolithic", "x router_logits"),
    Target(f"{_EXPERTS}._ensure_moe_quant_config_init"),
    Target(
        f"{_MOE}.moe_output:UnfinalizedMoEOutput",
        "gemm2_permuted expert_weights expanded_idx_to_permuted_idx",
    ),
    Target(f"{_M3}:SiluAndMulWithClamp.__init__", "swiglu_limit alpha beta"),
    Target(f"{_MOE}.config:FusedMoEQuantConfig", "gemm1_alpha gemm1_beta gemm1_clamp_limit"),
    Target(f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.get_fused_moe_quant_config", "layer"),
)

_INDEXER = "vllm.models.minimax_m3.common.indexer"
SELECT_INDEXER = Target(f"{_INDEXER}:select_indexer_impl_cls", "topk_blocks")
TRITON_INDEXER = Target(f"{_INDEXER}:MiniMaxM3IndexerTritonImpl")
FLASHINFER_INDEXER = "MiniMaxM3IndexerFlashInferImpl"  # By name: importing it needs FlashInfer.
WORKSPACE = Target("vllm.v1.worker.workspace:current_workspace_manager")
MICRO_BATCH = Target("vllm.v1.worker.workspace:dbo_current_ubatch_id")
BUILD_ATTENTION = Target(f"{_M3}:MiniMaxM3SparseAttention.__init__", "prefix")
_SPARSE_LAYER = (
    *(FORWARD_CONTEXT, WORKSPACE, MICRO_BATCH, compat.RESERVE),
    Target("vllm.v1.worker.workspace:WorkspaceManager.get_simultaneous"),
)
_DECODE = f"seq_lens block_table decode_query_len {compat.DECODE_STARTS_FIELD}"
INDEXER = (
    Target(
        f"{TRITON_INDEXER.path}.__init__",
        "prefix topk_blocks sparse_block_size num_index_heads index_head_dim init_blocks local_blocks "
        "score_type topk_indices_buffer",
        may_take="self num_kv_heads scale cache_config indexer_kv_dtype",
    ),
    Target(f"{TRITON_INDEXER.path}.forward", "index_query"),
    READ_FILE,
    Target(f"{_INDEXER}:MiniMaxM3IndexerMetadata", "num_actual_tokens num_decode_tokens prefill decode"),
    Target(f"{_INDEXER}:MiniMaxM3IndexerDecodeMetadata", _DECODE),
    Target(
        f"{_INDEXER}:MiniMaxM3IndexerPrefillMetadata",
        "seq_lens block_table cu_seqlens_q max_query_len max_seq_len",
    ),
    *_SPARSE_LAYER,
)

_ATTENTION = "vllm.models.minimax_m3.common.sparse_attention"
TRITON_ATTENTION = Target(f"{_ATTENTION}:MiniMaxM3SparseTritonImpl")
BATCH_INVARIANT = Target("vllm.envs:VLLM_BATCH_INVARIANT")
ATTENTION = (
    Target(
        f"{TRITON_ATTENTION.path}.forward",
        "layer query kv_cache output",
        may_take=f"self {compat.FP8_QUERY_PARAMETER}",
    ),
    Target(f"{_M3}:MiniMaxM3SparseAttention.bind_kv_cache", "kv_cache", may_take="self"),
    Target(f"{_ATTENTION}:MiniMaxM3SparseMetadata", "num_actual_tokens num_decode_tokens prefill decode"),
    Target(f"{_ATTENTION}:MiniMaxM3SparseDecodeMetadata", _DECODE),
    Target(
        f"{_ATTENTION}:MiniMaxM3SparsePrefillMetadata",
        "seq_lens block_table cu_seqlens_q max_query_len max_seq_len",
    ),
    BATCH_INVARIANT,
    *_SPARSE_LAYER,
)

ROUTED_EXPERTS = Target(_EXPERTS)
EXPERTS = (
    Target(
        f"{_EXPERTS}.forward_modular",
        "x topk_weights topk_ids shared_experts shared_experts_input",
        may_take="self",
    ),
    Target(f"{_MOE}.config:FusedMoEQuantConfig", "gemm1_alpha gemm1_beta gemm1_clamp_limit"),
    Target("vllm.v1.worker.workspace:WorkspaceManager.get_simultaneous"),
    *(ON_ONE_RANK[0], BATCH_INVARIANT, CURRENT_CONFIG, SET_FORWARD_CONTEXT, WORKSPACE, MICRO_BATCH),
)

_SELECTOR = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"
TOPK_DECODE = Target(
    f"{_SELECTOR}.forward", "logits seq_lens next_n topk_indices topk_tokens max_seq_len", may_take="self"
)
TOPK_PREFILL = (
    Target(
        f"{_SELECTOR}.forward_prefill", "logits row_starts row_ends topk_indices topk_tokens", may_take="self"
    )
    if compat.SELECTOR_DOES_PREFILL
    else compat.PER_ROW_TOPK
)
ROW_ENDS = Target(f"{_SELECTOR}._row_ends", "seq_lens next_n num_rows", may_take="")
_FUSED_TOPK = "vllm.model_executor.kernels.attention.dsa.fused_mqa_topk"
USES_FUSED_TOPK = Target(
    f"{_FUSED_TOPK}:use_fused_mqa_topk",
    "query_shape topk fp4_cache full_context",
    absent=compat.BEFORE_0_34,
)
FUSED_QUERY = (
    Target(f"{_FUSED_TOPK}:FUSED_MQA_TOPK_HEADS", absent=USES_FUSED_TOPK.absent),
    Target(f"{_FUSED_TOPK}:FUSED_MQA_TOPK_HEAD_DIM", absent=USES_FUSED_TOPK.absent),
)
FUSED_TOPK_VARIABLE = "VLLM_USE_FUSED_MQA_TOPK"
TOKEN_INDEXERS = ("SparseAttnIndexer", "SparseAttnIndexerKpool", "FlashCompressedIndexer")
"""The indexers that call `SparseIndexerTopk`. Given by name, since importing one would import its model."""
TOKEN_TOPK = (
    *(TOPK_DECODE, TOPK_PREFILL, compat.BYPASSES_SELECTOR, ROW_ENDS, USES_FUSED_TOPK, *FUSED_QUERY),
    Target("vllm.v1.worker.worker_base:WorkerBase.get_model"),
)


def device_of(vllm_config: Any) -> Any:
    return VLLM.read(vllm_config, "device_config.device")
