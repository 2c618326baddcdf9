"""The plugin's gate in transformers' M2 and M3. It still returns the logits, in fp32."""

from functools import partial
from typing import Any

from ..core import gating
from ..core.install import Replacement
from . import router, targets


class Installer(targets.ModuleInstaller):
    MODULES = targets.ROUTERS

    def replacement(self, layer: int, module: Any) -> Replacement | str:
        if reason := gating.unsupported_reason(self.report, layer, self.worker.dtype, module.weight):
            return reason
        forward = partial(router.forward, module, router.scoring_func_of(self.worker), True)
        return Replacement(gating.describe(module.weight), targets.patch(module, "forward", forward))
