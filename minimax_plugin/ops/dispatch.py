"""Where an operation runs, and how `torch.compile` sees it."""

import os
from collections.abc import Callable
from typing import ParamSpec

import torch

P = ParamSpec("P")


def runs_kernels(tensor: torch.Tensor) -> bool:
    """CUDA tensors run the Triton kernels, and so do CPU tensors in Triton's interpreter."""
    return tensor.is_cuda or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


def custom_op(name: str, *, writes: tuple[str, ...]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Make a function that fills its outputs a single node to `torch.compile`, and run it on their device.

    Eager calls go round torch's dispatcher, which takes longer than these kernels run.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        def on_device(*args: P.args, **kwargs: P.kwargs) -> None:
            with torch.cuda.device_of(args[0]), torch.no_grad():
                function(*args, **kwargs)

        schema = torch.library.infer_schema(function, mutates_args=writes)
        node = torch.library.custom_op(
            f"minimax_plugin::{name}", on_device, mutates_args=writes, schema=schema
        )

        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                node(*args, **kwargs)
            else:
                on_device(*args, **kwargs)

        return call

    return decorate
