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
    # They are those at which `minimax-plugin bench experts` shows a gain with both kinds of choice.
    ("plain", "gate_up"): (Sizes(4), Sizes(2)),
    ("plain", "up_gate"): (Sizes(2), Sizes(2)),
    ("plain", "interleaved_32"): (Sizes(8), Sizes(2)),
    ("fp8_block", "gate_up"): (Sizes(8, 1024), Sizes(4, 300)),
    ("fp8_block", "up_gate"): (Sizes(4, 1024), Sizes(4, 300)),
    ("mxfp8", "humming"): (Sizes(4), Sizes(4)),
    ("nvfp4", "humming"): (Sizes(4), Sizes(4)),
}
TIMED_WEIGHTS = {"plain": 36 * 10**6, "fp8_block": 29 * 10**6, "mxfp8": 29 * 10**6, "nvfp4": 57 * 10**6}
"""The most weights that a token meets on one rank in the benchmark's set-ups."""

HOPPER_ONLY = "ours have been timed only on Hopper; name the part to run it"
NEVER_FASTER = "the engine's kernel is as fast at every batch size"
QUANTIZED_ACTIVATIONS = "the checkpoint was trained with quantised activations, which ours keep in 16 bits"


def weights_per_token(slots: int, hidden: int, width: int, expert_ranks: int) -> int:
    """On average, on one of the ranks that share the experts. `width` is that rank's."""
    return 3 * hidden * width * slots // expert_ranks


def taken_over(
    weight_format: str, weight_layout: str, expert_parallel: bool, whole_blocks: bool, weights: int
) -> Sizes:
    """`whole_blocks` says that this rank's weights have one scale for each 128 by 128.

    Our small-batch kernels do each token's work apart, while the engines' share an expert among its tokens.
    So on fewer ranks than were timed, where a token meets more `weights`, we take fewer tokens in proportion.
    """
    small, large = TAKEN_OVER[weight_format, weight_layout][expert_parallel]
    fitting = max(1, small * TIMED_WEIGHTS[weight_format] // max(weights, 1))
    return Sizes(min(small, fitting), large if whole_blocks else None)
