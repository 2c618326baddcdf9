"""The GPU's measured bandwidth and FLOP rate, and the roofline time that follows from them."""

import time
from dataclasses import dataclass
from functools import partial

import torch

from .problems import FP8, Work
from .timing import microseconds

COPIED_BYTES = 2**30
MATRIX_SIZE = 8192
REST_SECONDS = 1
"""The matmuls draw enough power to lower the clock, which would slow whatever is timed next."""


@dataclass(frozen=True)
class Ceilings:
    terabytes_per_second: float
    bf16_teraflops: float
    fp8_teraflops: float | None

    def floor(self, work: Work) -> float:
        """In microseconds."""
        rate = (self.fp8_teraflops if work.dtype == FP8 else None) or self.bf16_teraflops
        return max(work.bytes_moved / self.terabytes_per_second, work.operations / rate) / 1e6


def measure_ceilings() -> Ceilings:
    source = torch.randn(COPIED_BYTES // 4, device="cuda")
    # `neg` moves the same bytes as `copy_`, which is slower in a graph.
    copy = microseconds([partial(torch.neg, source, out=torch.empty_like(source))])
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    operations = 2 * MATRIX_SIZE**3 / 1e6
    bf16 = operations / microseconds([partial(torch.mm, matrix, matrix.T)])
    fp8 = None
    if torch.cuda.get_device_capability() >= (8, 9):
        small, one = matrix.to(FP8), torch.ones((), device="cuda")
        matmul = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
        fp8 = operations / microseconds([partial(matmul, small, small.T, one, one)])
    time.sleep(REST_SECONDS)
    return Ceilings(2 * COPIED_BYTES / 1e6 / copy, bf16, fp8)
