"""`vllm` with faults that a file switches on in the plugin, to show that the comparison can fail."""

import os
from pathlib import Path

import torch

from minimax_plugin.runtime.step import StepPlan

FAULTS = ("swapped_layout", "wrong_blocks", "lost_blocks")
VARIABLE = "MINIMAX_TEST_FAULT_FILE"


def fault():
    file = Path(os.environ[VARIABLE])
    return file.read_text() if file.exists() else None


def faulty_run(plan, layer, *scales, run=StepPlan.run):
    """vLLM's adapter runs the indexer and the attention through this, with token-major ids in each phase."""
    now, attends = fault(), "kv_cache" in layer
    if now == "wrong_blocks" and not attends:
        layer = {**layer, "query": -layer["query"]}
    if now == "lost_blocks" and attends:  # It passes over each token's first two blocks, if it has more.
        for ids in (phase.tensors["blocks"] for phase in plan._phases):
            ids[..., :2].masked_fill_(ids[..., 2:3] >= 0, -1)
    values = run(plan, layer, *scales)
    if now == "swapped_layout" and not attends:
        for right in (phase.tensors["out"] for phase in plan._phases):
            misread = right.transpose(0, 1).contiguous().view(right.shape)
            # Kept to blocks that the token can see, because attention does not check.
            visible = misread.clamp(min=0).minimum(right.amax(2, keepdim=True))
            right.copy_(torch.where(right < 0, right, visible))
    return values


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    StepPlan.run = faulty_run

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
