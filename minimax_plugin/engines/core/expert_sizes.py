"""The batch sizes at which the `experts` part runs our kernels. The engine's kernel serves all others."""

from typing import NamedTuple

from ...tuning.schema import ExpertSizes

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


NEVER_FASTER = "the engine's kernel is as fast at every batch size"
QUANTIZED_ACTIVATIONS = "the checkpoint was trained with quantised activations, which ours keep in 16 bits"


def weights_per_token(slots: int, hidden: int, width: int, expert_ranks: int) -> int:
    """On average, on one of the ranks that share the experts. `width` is that rank's."""
    return 3 * hidden * width * slots // expert_ranks


def taken_over(timed: ExpertSizes, whole_blocks: bool, weights: int) -> Sizes:
    """`whole_blocks` says that this rank's weights have one scale for each 128 by 128.

    Our small-batch kernels do each token's work apart, while the engines' share an expert among its tokens.
    So on fewer ranks than were timed, where a token meets more `weights`, we take fewer tokens in proportion.
    """
    fitting = max(1, timed.small * timed.weights // max(weights, 1))
    return Sizes(min(timed.small, fitting), timed.large if whole_blocks else None)
