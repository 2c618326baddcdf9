"""The variants that each warm-up and each self-test would launch on a GPU that is not here.

Nothing is compiled or launched. Run it without TRITON_INTERPRET.
"""

import json
import sys
from functools import partial
from unittest import mock

import torch
import triton

from minimax_plugin import Layout
from minimax_plugin.common.settings import Selection
from minimax_plugin.ops import selftest
from minimax_plugin.ops.selftest.base import Draw
from minimax_plugin.ops.topk import warm_topk

from ..inputs import FP8
from ..kernels.offline import compiling_for

BF16, CPU = torch.bfloat16, torch.device("cpu")
SLOTS = {"layout": Layout.HEAD_MAJOR, "slot_table": True, "length_dtypes": (torch.int32, torch.int64)}


def variants(work):
    """Triton's own key of each. It asks this hook before it compiles, and a true answer stops it."""
    keys = set()

    def note(*, key, fn, **_):
        keys.add(f"{fn.name} {key}")
        return True

    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note):
        work()
    return sorted(keys)


def cases():
    """Each self-test, with its warm-up as an adapter calls it."""
    for heads, dtype, context, options in (
        (4, BF16, 20_480, {}),
        (1, FP8, 2**20, {}),
        (1, BF16, 2**20, SLOTS),
    ):
        test = selftest.SelectBlocks(CPU, Selection(16, 0, 1), heads, 128, dtype, dtype, context, **options)
        yield test, test.warm
    packed = torch.empty(99, 60, 1, 128, 256, dtype=BF16)[:, 0].chunk(2, 3)
    heads_inside = torch.empty(9, 128, 4, 256, dtype=FP8).transpose(1, 2).chunk(2, 3)
    slots = [torch.empty(9, 128, 4, 128, dtype=BF16).transpose(1, 2)] * 2
    for pages, heads, options in (
        (packed, 8, {}),
        (packed, 1, {}),
        (heads_inside, 8, {}),
        (slots, 64, SLOTS),
    ):
        test = selftest.SparseAttention.like(*pages, heads, 16, BF16, **options)
        yield test, partial(test.warm, *pages)
    yield selftest.TopK(CPU, 2048, torch.float32), partial(warm_topk, torch.float32, 2048, CPU)


def compared(test):
    with (
        mock.patch.object(type(test), "warm"),
        mock.patch.object(type(test), "on_gpu", True),
    ):
        list(test.pairs(Draw()))


def main(capability):
    run = triton.JITFunction.run
    with (
        compiling_for(capability),
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.object(torch.Tensor, "is_cuda", True),
    ):
        print(
            json.dumps(
                {str(test): [variants(warm), variants(partial(compared, test))] for test, warm in cases()}
            )
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
