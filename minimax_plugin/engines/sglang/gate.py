"""The plugin's gate in SGLang's MoE layers: the router's call computes the router GEMM too."""

from functools import partial

from ...ops import selftest
from ..core import gating
from ..core.install import Replacement
from . import moe, router, targets
from .compat import SGLANG, server_arg


class Installer(moe.MoeInstaller):
    TARGETS = targets.ROUTER

    def replacement(self, layer: moe.MoeLayer) -> Replacement | str:
        SGLANG.check([targets.M2_FORWARD if self.report.family == "m2" else targets.M3_LOGITS])
        dtype, weight = self.worker.model_config.dtype, SGLANG.read(layer.block, "gate.weight")
        if reason := gating.unsupported_reason(self.report, layer.number, dtype, weight):
            return reason
        if layer.topk_config.custom_routing_function is not None:
            return "the layer's routing needs the logits first"
        if server_arg(self.worker, "enable_lora") or server_arg(self.worker, "lora_paths"):
            return gating.LORA
        routings = router.self_tests(layer.topk_config, len(weight), weight.device, replaces_kernel=True)
        tests = [selftest.GateRoute.like(routing, dtype, weight, logits=True) for routing in routings]
        return Replacement(gating.describe(weight), partial(layer.defer_gate, self.report.family), tests)
