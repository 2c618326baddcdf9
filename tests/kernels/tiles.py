"""Compile every tile that `tune` can choose, for a GPU that is not here. Run it without TRITON_INTERPRET.

    python -m tests.kernels.tiles CAPABILITY [NAME...]

It prints each kernel's shared memory. Names, such as `attention`, select tiles. All of them take minutes.
"""

import json
import sys
from functools import cache

import torch

from minimax_plugin import fused_experts
from minimax_plugin.kernels.common.device import describe
from minimax_plugin.tools.tune.session import Session
from minimax_plugin.tuning.schema import EXPERT_KINDS
from minimax_plugin.tuning.tiles import CANDIDATES

from ..expert_inputs import M3, make_call
from ..inputs import FP8, make_batch
from .offline import attend, compiling_for


@cache
def experts_call(weight_format, layout, width):
    return make_call("cpu", 1, weight_format, layout, hidden=3072, width=width, slots=4, experts=4)


def call(name, has_fp8):
    kernel, *kind = name.split()
    if kernel == "attention":
        for dtype in (None, FP8) if has_fp8 else (None,):
            attend(800, 9000, cache=dtype)
    elif kernel == "indexer" and kind == ["16_bit"]:
        make_batch([(300, 3000)], "cpu").ids()
    elif kernel == "indexer":
        for dtype in (FP8, torch.bfloat16) if has_fp8 else ():
            make_batch([(300, 3000)], "cpu", dtype=dtype, key_dtype=FP8).ids()
    elif (weights := (kind[0], "humming" if "humming" in kind else "gate_up")) in EXPERT_KINDS:
        fused_experts(**experts_call(*weights, 1536 if "wide" in kind else 384), swiglu=M3)


def main(capability, names):
    with compiling_for(capability) as kernels:
        gpu = describe(torch.device("cpu"))
        session = Session("", "", gpu.tiles)
        for name in names or CANDIDATES:
            for tile in CANDIDATES[name]:
                session.use(name, tile)
                call(name, gpu.has_fp8)
    shared = [(kernel.name, kernel.metadata.shared) for kernel in kernels.values()]
    print(json.dumps(shared))
    if too_large := [each for each in shared if each[1] > gpu.shared_bytes]:
        sys.exit(f"over {gpu.shared_bytes} bytes of shared memory: {too_large}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
