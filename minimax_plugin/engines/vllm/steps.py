"""What the indexer and the attention share: a step's requests, their ids, and vLLM's workspace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...common.batch import Requests, even_starts
from ...common.layout import Layout
from ...runtime.op import BoundedCache
from ...runtime.step import MAX_STEPS
from . import compat, targets
from .compat import VLLM

LAYOUT = Layout.TOKEN_MAJOR
"""How vLLM's attention reads `topk_indices_buffer` on NVIDIA GPUs. vLLM itself declares it nowhere."""


@dataclass(frozen=True, eq=False)
class Phases:
    decodes: Requests | None
    prefills: Requests | None
    num_decode_tokens: int
    num_actual_tokens: int

    def rows(self) -> list[tuple[Requests, slice]]:
        """Each phase that the step has: its requests, and its rows among the step's tokens."""
        split = self.num_decode_tokens
        both = ((self.decodes, slice(split)), (self.prefills, slice(split, self.num_actual_tokens)))
        return [(requests, rows) for requests, rows in both if requests]


_PHASES = BoundedCache[tuple[Phases, object]](2 * MAX_STEPS)
"""By the id of the indexer's or the attention's metadata, which is kept so that its id is not reused."""


def phases(step: Any, tokens: torch.Tensor) -> Phases:
    """Read once for all layers. vLLM builds new metadata for each step, and changes only tensors' values."""
    return (_PHASES.get(id(step)) or _PHASES.keep(id(step), (_read_phases(step, tokens), step)))[0]


def _read_phases(step: Any, tokens: torch.Tensor) -> Phases:
    decodes = prefills = None
    if (decode := step.decode) is not None:
        starts, each = getattr(decode, compat.DECODE_STARTS_FIELD, None), decode.decode_query_len
        if starts is None:
            starts = even_starts(decode.seq_lens.shape[0], each, tokens.device)
        decodes = Requests(decode.block_table, decode.seq_lens, starts, max_query_len=each or None)
    if (prefill := step.prefill) is not None:
        batch = (prefill.block_table, prefill.seq_lens, prefill.cu_seqlens_q)
        prefills = Requests(*batch, max_query_len=prefill.max_query_len, max_seq_len=prefill.max_seq_len)
    return Phases(decodes, prefills, step.num_decode_tokens, step.num_actual_tokens)


def scratch(size: int) -> Callable[[], torch.Tensor]:
    """A getter for this many bytes of the workspace, which vLLM may move until it captures its graphs."""
    workspace, wanted = targets.WORKSPACE.get(), ((size // 4,), torch.float32)
    return lambda: workspace().get_simultaneous(wanted)[0]


def reserve(layer: Any, scratch: Callable[[], torch.Tensor]) -> None:
    """Have vLLM count a sparse layer's scratch before it sizes the caches."""
    compat.reserve_while_profiling(layer, in_each_micro_batch(scratch))


def in_each_micro_batch(scratch: Callable[[], torch.Tensor]) -> Callable[[], None]:
    """A function that makes room for the scratch. Each micro-batch has a workspace of its own."""
    micro_batches = VLLM.read(targets.WORKSPACE.get()(), "_num_ubatches")

    def in_each() -> None:
        for number in range(micro_batches):
            with targets.MICRO_BATCH.wrapped(lambda _, number=number: number):
                scratch()

    return in_each
