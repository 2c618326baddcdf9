"""The variants that each warm-up and each self-test would launch on a GPU that is not here.

Nothing is compiled or launched. Run it without TRITON_INTERPRET.
"""

import itertools
import json
import sys
from functools import partial
from unittest import mock

import torch
import triton

from minimax_plugin import Layout, select_blocks
from minimax_plugin.common.settings import Selection
from minimax_plugin.ops import selftest
from minimax_plugin.ops.selftest.base import Draw
from minimax_plugin.ops.topk import warm_topk

from ..inputs import BLOCK, FP8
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


def serve(test):
    """The indexer's calls in decode, verification and prefill, from short contexts to the longest."""
    sizes = itertools.product(
        (1, 64, 400, 4096), (1, 4, 0), (1, 20_000, test.max_seq_len), test.length_dtypes
    )
    for size, each, length, dtype in sizes:
        requests, each = (size, each) if each else (1, size)
        width = length if test.slot_table else -(-length // BLOCK)
        select_blocks(
            torch.empty(requests * each, test.heads, test.dim, dtype=test.query),
            torch.empty(99, BLOCK, test.dim, dtype=test.keys),
            torch.empty(2 if test.slot_table else requests, width, dtype=torch.int32),
            torch.zeros(requests, dtype=dtype),
            torch.zeros(requests + 1, dtype=torch.int32),
            layout=test.layout,
            max_query_len=each,
            table_rows=torch.zeros(requests, dtype=torch.int64) if test.slot_table else None,
            slot_table=test.slot_table,
        )


def cases():
    """Each self-test, with other calls that must reach the same variants: a server's, or a warm-up's."""
    for heads, dtype, context, options in (
        (4, BF16, 20_480, {}),
        (1, FP8, 2**20, {}),
        (1, BF16, 2**20, SLOTS),
    ):
        test = selftest.SelectBlocks(CPU, Selection(16, 0, 1), heads, 128, dtype, dtype, context, **options)
        yield test, partial(serve, test)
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
    for case in test.cases(Draw()):
        case.run()


def main(capability):
    run = triton.JITFunction.run
    with (
        compiling_for(capability),
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(selftest.SelfTest, "on_gpu", True),
    ):
        print(
            json.dumps(
                {str(test): [variants(warm), variants(partial(compared, test))] for test, warm in cases()}
            )
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
