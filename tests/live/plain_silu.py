"""An engine whose Triton and Marlin experts compute plain SiLU, whatever they are given."""

import importlib
import os

import torch

from minimax_plugin.engines.core.patching import Target
from minimax_plugin.engines.swiglu_guard import guard

VARIABLE = "MINIMAX_TEST_ENGINE"
MOE = "sglang.srt.layers.moe"
COMMANDS = {"vllm": "vllm.entrypoints.cli.main", "sglang": "sglang.cli.main"}


def silu(x, out=None):
    gate, up = x.chunk(2, dim=-1)
    result = torch.nn.functional.silu(gate) * up
    return result if out is None else out.copy_(result)


SABOTAGE = {
    "vllm": {
        "vllm.model_executor.layers.fused_moe.modular_kernel:apply_moe_activation": (
            lambda original, kind, out, x, **_: silu(x, out)
        ),
    },
    "sglang": {
        f"{MOE}.moe_runner.triton_utils.fused_moe:swiglu_no_interleaved_with_alpha_and_limit": (
            lambda original, x, *_: silu(x)
        ),
        f"{MOE}.fused_moe_triton.fused_marlin_moe:swiglu_oai_split": (
            lambda original, x, *_, out: silu(x, out)
        ),
    },
}


def sabotage_and_examine(*args, examine=guard.examine):
    """After the model is built, so that its dense layers keep the right function."""
    for path, hook in SABOTAGE[os.environ[VARIABLE]].items():
        Target(path).wrap(hook)
    examine(*args)


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    guard.examine = sabotage_and_examine

if __name__ == "__main__":
    importlib.import_module(COMMANDS[os.environ[VARIABLE]]).main()
