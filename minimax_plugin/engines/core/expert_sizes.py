"""The batch sizes at which the `experts` part runs our kernels. The engine's kernel serves all others."""

from typing import NamedTuple

from ...tuning import Tuning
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


def why_none(tuned: Tuning, engine: str, family: str | None) -> str:
    """Why our kernels take no batch size."""
    return tuned.unusable("experts", engine, family) or NEVER_FASTER


def params_per_token(slots: int, hidden: int, width: int, expert_ranks: int) -> int:
    """A token's active expert parameters on one rank, on average. `width` is that rank's."""
    return 3 * hidden * width * slots // expert_ranks


def scaled_sizes(tuned: ExpertSizes, whole_blocks: bool, params: int) -> Sizes:
    """The tuned sizes, for a rank with this many `params` for each token.

    Our GEMV kernels repeat the work for each token, while the engines' share an expert among its tokens. So
    a rank with more parameters than the one that was timed gives us fewer tokens, in proportion.
    `whole_blocks` says that its weights have one scale for each 128 by 128, as the grouped GEMMs need.
    """
    fitting = max(1, tuned.max_gemv_tokens * tuned.params_per_token // max(params, 1))
    return Sizes(min(tuned.max_gemv_tokens, fitting), tuned.min_gemm_tokens if whole_blocks else None)
