"""The batch sizes at which the `experts` part runs our kernels. The engine's kernel serves all others."""

from typing import NamedTuple

FP8_BLOCK = 128


class Sizes(NamedTuple):
    small: int
    """Ours run from 1 token up to this many, which is at most `MAX_GEMV_TOKENS`. 0 for none."""
    large: int | None = None
    """And from this many tokens on. Only for fp8 in whole blocks of 128 by 128."""

    def include(self, tokens: int) -> bool:
        return 0 < tokens <= self.small or (self.large is not None and tokens >= self.large)

    def within(self, max_tokens: int) -> "Sizes":
        """For a server whose batches have at most this many tokens."""
        return Sizes(min(self.small, max_tokens), self.large if max_tokens >= (self.large or 0) else None)

    def __str__(self) -> str:
        small = {0: "", 1: "1 token"}.get(self.small, f"1 to {self.small} tokens")
        large = f"{self.large:,} tokens or more" if self.large else ""
        return ", and ".join(filter(None, [small, large]))


TAKEN_OVER = {
    # The weights' format and layout: the sizes under tensor parallelism, and under expert parallelism.
    ("plain", "gate_up"): (Sizes(4), Sizes(4)),
    ("plain", "up_gate"): (Sizes(4), Sizes(4)),
    ("plain", "interleaved_32"): (Sizes(4), Sizes(4)),
    ("fp8_block", "gate_up"): (Sizes(4, 2048), Sizes(4, 2048)),
    ("fp8_block", "up_gate"): (Sizes(4, 2048), Sizes(4, 2048)),
    ("mxfp8", "humming"): (Sizes(4), Sizes(4)),
    ("nvfp4", "humming"): (Sizes(4), Sizes(4)),
}

HOPPER_ONLY = "ours have been timed only on Hopper; name the part to run it"
NEVER_FASTER = "the engine's kernel is as fast at every batch size"
QUANTIZED_ACTIVATIONS = "the checkpoint was trained with quantised activations, which ours keep in 16 bits"


def taken_over(weight_format: str, weight_layout: str, expert_parallel: bool, whole_blocks: bool) -> Sizes:
    """`whole_blocks` says that this rank's weights have one scale for each 128 by 128."""
    sizes = TAKEN_OVER[weight_format, weight_layout][expert_parallel]
    return sizes if whole_blocks else Sizes(sizes.small)
