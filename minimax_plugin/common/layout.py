"""Block ids that carry their layout, since the shape is ambiguous when tokens and heads are equally many."""

from dataclasses import dataclass
from enum import Enum

import torch


class Layout(Enum):
    """The order of the first two axes of a tensor of block ids."""

    HEAD_MAJOR = "head_major"
    """`[heads, tokens, top_k]`"""

    TOKEN_MAJOR = "token_major"
    """`[tokens, heads, top_k]`"""


def check_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be Layout.HEAD_MAJOR or Layout.TOKEN_MAJOR, got {layout!r}")


@dataclass(frozen=True, eq=False)
class BlockIds:
    """The blocks that each token and head attends to, in the layout that their writer declared."""

    tensor: torch.Tensor
    layout: Layout

    def __post_init__(self) -> None:
        check_layout(self.layout)
        if not isinstance(self.tensor, torch.Tensor) or self.tensor.dtype != torch.int32:
            found = getattr(self.tensor, "dtype", type(self.tensor).__name__)
            raise TypeError(f"tensor must be an int32 tensor of block ids, got {found}")
        if self.tensor.ndim != 3:
            raise ValueError(
                "tensor must be [heads, tokens, top_k] or [tokens, heads, top_k], "
                f"got shape {tuple(self.tensor.shape)}"
            )

    def view(self, layout: Layout) -> torch.Tensor:
        """The same memory, with its axes in the order of `layout`."""
        check_layout(layout)
        return self.tensor if layout is self.layout else self.tensor.transpose(0, 1)

    def validate(self) -> None:
        """Raise `ValueError` unless every row is ascending and distinct, then `-1`. Waits for the GPU."""
        ids = self.view(Layout.TOKEN_MAJOR)
        before, after = ids[..., :-1], ids[..., 1:]
        out_of_order = (after >= 0) & ((before < 0) | (before >= after))
        wrong = (out_of_order.any(-1) | (ids < -1).any(-1)).nonzero()
        if len(wrong):
            token, head = wrong[0].tolist()
            raise ValueError(
                f"block ids must be ascending and distinct, then -1, but token {token}, head {head} "
                f"has {ids[token, head].tolist()}"
            )
