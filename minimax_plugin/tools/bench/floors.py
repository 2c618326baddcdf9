"""The card's two ceilings, measured, and the least time that they allow."""

import time
from dataclasses import dataclass
from functools import partial

import torch

from .problems import FP8, Work
from .timing import microseconds

COPIED_BYTES = 2**30
MATRIX_SIZE = 8192
REST_SECONDS = 1
"""The products draw enough power to lower the clock, which would slow whatever is timed next."""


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
    copy = microseconds(
        [partial(torch.neg, source, out=torch.empty_like(source))]
    )  # In a graph, copy_ is slower.
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device="cuda")
    operations = 2 * MATRIX_SIZE**3 / 1e6
    bf16 = operations / microseconds([partial(torch.mm, matrix, matrix.T)])
    fp8 = None
    if torch.cuda.get_device_capability() >= (8, 9):
        small, one = matrix.to(FP8), torch.ones((), device="cuda")
        product = partial(
            torch._scaled_mm, small, small.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        fp8 = operations / microseconds([product])
    time.sleep(REST_SECONDS)
    return Ceilings(2 * COPIED_BYTES / 1e6 / copy, bf16, fp8)
