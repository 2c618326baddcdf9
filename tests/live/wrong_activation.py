"""An engine whose routed experts compute a wrong activation. Its dense layers stay right."""

import dataclasses
import importlib
import os

import torch

from minimax_plugin.engines.core.patching import Target
from minimax_plugin.engines.swiglu_guard import guard

VARIABLE, FAULT_VARIABLE = "MINIMAX_TEST_ENGINE", "MINIMAX_TEST_ACTIVATION"
MOE = "sglang.srt.layers.moe"
COMMANDS = {"vllm": "vllm.entrypoints.cli.main", "sglang": "sglang.cli.main"}
VLLM_VALUES = Target("vllm.model_executor.layers.fused_moe.activation:ApplyMoEActivationConfig.from_configs")
VLLM_NVFP4 = Target("vllm.model_executor.layers.quantization.modelopt:make_nvfp4_moe_quant_config")
FORCED = {"silu": {"alpha": 1.0, "beta": 0.0, "clamp_limit": 1e4}, "alpha": {"alpha": 1.0}}


def silu(x, out=None):
    gate, up = x.chunk(2, dim=-1)
    result = torch.nn.functional.silu(gate) * up
    return result if out is None else out.copy_(result)


def sabotage_sglang(*args, examine=guard.examine):
    """After the model is built, so that its dense layers keep the right function."""
    triton = Target(f"{MOE}.moe_runner.triton_utils.fused_moe:swiglu_no_interleaved_with_alpha_and_limit")
    triton.wrap(lambda original, x, *_: silu(x))
    Target(f"{MOE}.fused_moe_triton.fused_marlin_moe:swiglu_oai_split").wrap(
        lambda _, x, *__, out: silu(x, out)
    )
    examine(*args)


def sabotage_vllm(fault):
    """`lost` plays older releases: NVFP4's quant config lacks alpha and beta, and Marlin reads only that."""

    def values(original, cls, moe_config, quant_config):
        given = {"alpha": quant_config.gemm1_alpha or 1.0, "beta": quant_config.gemm1_beta or 0.0}
        return dataclasses.replace(original(cls, moe_config, quant_config), **FORCED.get(fault, given))

    def without_alpha_and_beta(original, *args, **kwargs):
        return dataclasses.replace(original(*args, **kwargs), gemm1_alpha=None, gemm1_beta=None)

    VLLM_VALUES.wrap(values)
    if fault == "lost":
        VLLM_NVFP4.wrap(without_alpha_and_beta)


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    if os.environ[VARIABLE] == "vllm":
        sabotage_vllm(os.environ[FAULT_VARIABLE])
    else:
        guard.examine = sabotage_sglang

if __name__ == "__main__":
    importlib.import_module(COMMANDS[os.environ[VARIABLE]]).main()
