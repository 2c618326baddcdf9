"""Running one self-test, and comparing what it gives."""

import time
import traceback
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from ..dispatch import runs_kernels

LONGEST_REASON = 200


class Differs(Exception):
    """A kernel's result is not its twin's."""


class Pair(NamedTuple):
    what: str
    result: torch.Tensor
    expected: torch.Tensor
    """On the CPU, and as long as `result` or a whole fraction of it, where the inputs repeat."""
    tolerance: float = 0.0
    """For each row, as a share of its norm."""


class Outcome(NamedTuple):
    seconds: float
    """Compiling included."""
    failure: str = ""
    """In one line."""
    traceback: str = ""
    checksum: int = 0
    """Of the results' bits."""

    def summary(self) -> dict[str, object]:
        verdict = "failed" if self.failure else "passed"
        return {"verdict": verdict, "detail": self.failure, "seconds": round(self.seconds, 2)}


@dataclass(frozen=True)
class SelfTest:
    """Equal settings make equal tests, so a model's layers share one run."""

    device: torch.device
    SAME_BITS: ClassVar[bool] = False
    """Whether ranks must get the very same bits, as they must where each makes the same choice."""

    def pairs(self, draw: "Draw") -> Iterator[Pair]:
        """Call the operation and its twin. Tensors are made on the CPU unless a device is named."""
        raise NotImplementedError

    @property
    def runs_kernels(self) -> bool:
        """If not, the operation is its twin, and there is nothing to test."""
        return runs_kernels(torch.empty(0, device=self.device))

    @property
    def on_gpu(self) -> bool:
        """The interpreter is slow, and gets smaller inputs."""
        return self.device.type == "cuda"

    def run(self) -> Outcome:
        start, checksum = time.monotonic(), 0
        try:
            with torch.device("cpu"), torch.no_grad():
                for pair in self.pairs(Draw()):
                    result = pair.result.cpu()
                    _compare(pair._replace(result=result))
                    checksum = zlib.crc32(result.contiguous().view(torch.uint8).numpy().tobytes(), checksum)
        except Differs as error:
            return Outcome(time.monotonic() - start, str(error))
        except Exception as error:
            failure = f"it did not compile or run ({type(error).__name__}: {_cause(error)})"
            return Outcome(time.monotonic() - start, failure, traceback.format_exc())
        return Outcome(time.monotonic() - start, checksum=checksum)


class Draw:
    """Whole numbers, which are the same on every processor. The engine's own random state is left alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    def below(self, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(end, shape, generator=self._generator, dtype=torch.int32)

    def around_zero(self, most: int, *shape: int) -> torch.Tensor:
        """In fp32. Up to 16, every dtype holds them exactly."""
        return (self.below(2 * most + 1, *shape) - most).float()


def _compare(pair: Pair) -> None:
    result, expected = pair.result.unflatten(0, (-1, len(pair.expected))), pair.expected
    if pair.tolerance:
        error, size = (result.double() - expected).norm(dim=-1), expected.double().norm(dim=-1)
        right = error <= pair.tolerance * size
    else:
        right = (result == expected).all(-1)
    if wrong := int((~right).sum()):
        raise Differs(f"{pair.what} differ from the reference in {wrong} of {right.numel()} rows")


def _cause(error: Exception) -> str:
    """In one line. Triton's own errors begin with the kernel's source."""
    text = getattr(error, "error_message", None) or str(error.__cause__ or error)
    return " ".join(text.split())[:LONGEST_REASON]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
