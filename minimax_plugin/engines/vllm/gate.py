"""The plugin's gate in vLLM's MoE layers: one call computes the router GEMM and selects the experts."""

from ...ops import selftest
from ..core import gating
from ..core.install import Replacement
from . import GATE_KEY, moe, router, targets
from .compat import VLLM


class Installer(moe.MoeInstaller):
    TARGETS = targets.ROUTER
    MEGA_MOE = "MegaMoE needs the logits"
    NEEDS_BLOCK = True

    def replacement(self, layer: moe.MoeLayer) -> Replacement | str:
        config, runner = self.worker.vllm_config, layer.runner
        dtype, weight = config.model_config.dtype, VLLM.read(layer.block, "gate.weight")
        if reason := gating.unsupported_reason(self.report, layer.number, dtype, weight):
            return reason
        if VLLM.read(config, "lora_config"):
            return gating.LORA
        if VLLM.read(runner, "do_naive_dispatch_combine") or VLLM.read(runner, "moe_config.pcp_size") > 1:
            return "the ranks gather each other's logits"

        def patch() -> None:
            router.patch(layer, layer.block.gate)
            # The compiled model is different now, so its key in vLLM's compile cache must be too.
            config.additional_config.setdefault(GATE_KEY, []).append(layer.number)

        test = selftest.GateRoute.like(router.self_test(runner, weight.device), dtype, weight)
        return Replacement(gating.describe(weight), patch, [test])
