"""Where torch would broadcast a tensor of the wrong shape, the references refuse it, as the operations do."""

import torch


def require_shape(name: str, tensor: torch.Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
