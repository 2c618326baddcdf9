"""vLLM's real layer of routed experts, built with the arguments that its models give."""

import os
import tempfile
from functools import partial
from typing import Any

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from ....formats import Tensors
from ..problems import Calls
from .layer import DEFAULT, Layer, load, quant_config
from .problem import ExpertsProblem, Setup

MAX_TOKENS = 8192
UNTUNED = ", untuned"


class Experts(Layer):
    def __init__(self, setup: Setup, backend: str, weights: Tensors) -> None:
        self.config = config = VllmConfig()
        config.kernel_config.moe_backend = "auto" if backend == DEFAULT else backend
        config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
        config.parallel_config.enable_expert_parallel = setup.ep > 1
        config.compilation_config.custom_ops = ["all"]  # `torch.compile` does not reach into this layer.
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            _start_one_rank(device := weights["w2"].device)
            with torch.device(device):
                self.layer = _runner(setup).routed_experts
            load(self.layer, weights)
            self.layer.quant_method.process_weights_after_loading(self.layer)
        self.kernel = type(self.layer.quant_method.moe_kernel.fused_experts).__name__
        if self.kernel.startswith("FlashInfer"):
            from flashinfer.autotuner import AutoTuner

            AutoTuner.get().clear_cache()  # A warm-up may have tuned on a busy GPU.
            AutoTuner.get().reset_statistics()

    def calls(self, problem: ExpertsProblem) -> Calls:
        return [partial(self._run, *batch) for batch in problem.batches]

    def tune(self, problem: ExpertsProblem) -> None:
        if self.kernel.startswith("FlashInfer"):
            from flashinfer.autotuner import AutoTuner, autotune
            from flashinfer.fused_moe.utils import get_hybrid_num_tokens_buckets

            size = min(each for each in get_hybrid_num_tokens_buckets(MAX_TOKENS) if each >= problem.tokens)
            with autotune(tuning_buckets=(size,)):
                self._run(*problem.batches[0])
            if not AutoTuner.get().stats.tuned_op_successful_configs:  # FlashInfer only logs that.
                self.kernel = self.kernel.removesuffix(UNTUNED) + UNTUNED

    def _run(self, hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        config = self.config
        with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(hidden)):
            return self.layer.forward_modular(hidden, weights, ids)


def _start_one_rank(device: torch.device) -> None:
    if not distributed.model_parallel_is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        with tempfile.NamedTemporaryFile(prefix="minimax-bench-", delete=False) as store:  # torch removes it.
            distributed.init_distributed_environment(1, 0, f"file://{store.name}", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(device)


def _runner(setup: Setup) -> Any:
    options: dict[str, Any] = {}
    if swiglu := setup.model.swiglu:
        options |= {"swiglu_alpha": swiglu.alpha, "swiglu_beta": swiglu.beta, "swiglu_limit": swiglu.clamp}
        options["activation"] = "swigluoai_uninterleave"
    if setup.weight_format != "plain":
        method, description = quant_config(setup)
        options["quant_config"] = get_quantization_config(method).from_config(description)
    return FusedMoEFactory(
        num_experts=setup.experts,
        top_k=setup.slots,
        hidden_size=setup.model.hidden,
        intermediate_size=setup.width,
        tp_size=setup.ep,  # With EP, vLLM divides the experts among this many ranks, and not their width.
        scoring_func="sigmoid",
        e_score_correction_bias=torch.zeros(setup.experts, dtype=torch.float32),
        router_logits_dtype=torch.float32,
        prefix="model.layers.0.block_sparse_moe.experts",
        **options,
    )
