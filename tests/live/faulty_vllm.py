"""`vllm` with faults that a file switches on in the plugin, to show that the comparison can fail."""

import os
from pathlib import Path

import torch

from minimax_plugin import BlockIds, Layout, SelectBlocksPlan, SparseAttentionPlan
from minimax_plugin.ops.replay import Replays

FAULTS = ("swapped_layout", "wrong_blocks", "lost_blocks")
VARIABLE = "MINIMAX_TEST_FAULT_FILE"


def fault():
    file = Path(os.environ[VARIABLE])
    return file.read_text() if file.exists() else None


def faulty_select(plan, query, *args, run=SelectBlocksPlan.run, **kwargs):
    now = fault()
    ids = run(plan, -query if now == "wrong_blocks" else query, *args, **kwargs)
    if now == "swapped_layout":
        right = ids.tensor
        misread = BlockIds(
            ids.view(Layout.HEAD_MAJOR).contiguous().view(right.shape), Layout.TOKEN_MAJOR
        ).tensor
        # Kept to blocks that the token can see, because attention does not check.
        right.copy_(torch.where(right < 0, right, misread.clamp(min=0).minimum(right.amax(2, keepdim=True))))
    return ids


def faulty_attend(plan, query, keys, values, blocks, run=SparseAttentionPlan.run, **kwargs):
    if fault() == "lost_blocks":  # The attention passes over each token's first two blocks, if it has more.
        ids = blocks.tensor.clone()
        ids[..., :2].masked_fill_(ids[..., 2:3] >= 0, -1)
        blocks = BlockIds(ids, blocks.layout)
    return run(plan, query, keys, values, blocks, **kwargs)


def never_replay(replays, step, work, tensors, *shared):
    """A replay would leave out the faults, which are torch's work."""
    return work(*tensors, *shared)


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    Replays.run = never_replay
    SelectBlocksPlan.run = faulty_select
    SparseAttentionPlan.run = faulty_attend

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
