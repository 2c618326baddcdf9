"""SGLang's real layer of experts, built with the arguments that its models give."""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS

from ....engines.sglang.methods import runner_name
from ....formats import Tensors
from ..problems import Calls
from .layer import DEFAULT, Layer, load, quant_config
from .problem import ExpertsProblem, Setup

RANKS = {f"{group}_rank": 0 for group in ("tp", "moe_ep", "moe_tp", "attn_tp")}


class Experts(Layer):
    def __init__(self, setup: Setup, backend: str, weights: Tensors) -> None:
        self.setup, self.backend, self.device = setup, backend, weights["w2"].device
        with self.running():
            with torch.device(self.device):
                self.layer = _layer(setup)
            load(self.layer, weights)
            self.layer.quant_method.process_weights_after_loading(self.layer)
            self.kernel = runner_name(self.layer)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """SGLang's layers read these settings both when they are built and when they run."""
        runner = MoeRunnerBackend("auto" if self.backend == DEFAULT else self.backend)
        sizes = {f"{group}_size": self.setup.ep for group in ("tp", "attn_tp", "moe_ep")} | {"moe_tp_size": 1}
        group = SimpleNamespace(world_size=self.setup.ep)  # No collective is called.
        with (
            runtime_context.get_context().override_server_args(device=self.device.type),
            runtime_context.get_parallel().override(**RANKS, **sizes, tp_group=group),
            runtime_context.get_flags().moe.override(runner_backend=runner, a2a_backend=MoeA2ABackend.NONE),
        ):
            yield

    def calls(self, problem: ExpertsProblem) -> Calls:
        """The dispatcher, which maps ids to this rank's, is not timed: it runs before our kernels too."""
        logits = torch.zeros(problem.tokens, self.setup.model.experts, device=self.device)
        dispatch = self.layer.dispatcher.dispatch
        return [
            partial(self._run, dispatch(hidden, StandardTopKOutput(weights, ids, logits)))
            for hidden, weights, ids in problem.batches
        ]

    def _run(self, dispatched: Any) -> torch.Tensor:
        own = dispatched._replace(hidden_states=dispatched.hidden_states[:])  # DeepGEMM empties its input.
        return self.layer.run_moe_core(own).hidden_states


def _layer(setup: Setup) -> Any:
    options: dict[str, Any] = {}
    if swiglu := setup.model.swiglu:
        options |= {"gemm1_alpha": swiglu.alpha, "gemm1_beta": swiglu.beta, "gemm1_clamp_limit": swiglu.clamp}
        options["gate_up_interleaved"] = False
    if setup.weight_format != "plain":
        method, description = quant_config(setup)
        description["packed_modules_mapping"] = {}
        options["quant_config"] = QUANTIZATION_METHODS[method].from_config(description)
    return FusedMoE(
        num_experts=setup.experts,
        top_k=setup.slots,
        num_fused_shared_experts=setup.shared,
        hidden_size=setup.model.hidden,
        intermediate_size=setup.width,
        layer_id=0,
        params_dtype=torch.bfloat16,
        prefix="model.layers.0.block_sparse_moe.experts",
        inplace=False,  # The kernels are the same, and the input stays as it is from call to call.
        **options,
    )
