"""Our indexer in M3's sparse layers in SGLang. It reads SGLang's `req_to_token` table in place."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from ...common.batch import Requests
from ...common.settings import Selection
from ...ops import selftest
from ...ops.select_blocks import SelectBlocksPlan, scratch_bytes
from ...runtime.step import StepPlans
from ..core import indexing, options
from ..core.install import Replacement
from . import sparse, targets
from .compat import SGLANG
from .sparse import LAYOUT, RESERVED_TOKENS

_scratch_limit = cache(options.scratch_limit)


class Installer(sparse.SparseInstaller):
    TARGETS = targets.INDEXER

    def scratch_bytes(self) -> int:
        heads, context = sparse.heads_of(self.worker, "num_idx_heads"), self.worker.model_config.context_len
        return scratch_bytes(RESERVED_TOKENS, heads, context, options.scratch_limit())

    def install_in(self, backend: Any, layers: list[int]) -> None:
        if reason := _unsupported_reason(backend, layers):
            return self.install(layers, reason)
        if reason := self.report.held_back("indexer", _keys(backend, layers[0]).dtype):
            return self.install(layers, reason)
        keys_only = [layer for layer in layers if layer in SGLANG.read(backend, "disable_value_layer_ids")]
        self.install(sorted({*layers} - {*keys_only}), "the layer's index has values as well as keys")
        if keys_only:
            test = _self_test(self.worker, backend, _keys(backend, keys_only[0]))
            detail = indexing.describe(LAYOUT.value, test.selection.top_k, test.keys)
            self.install(keys_only, Replacement(detail, hook, [test]))


def hook() -> None:
    targets.PREFILL.wrap(prefill)
    targets.DECODE.wrap(_decode)
    sparse.hook()


def _keys(backend: Any, layer: int) -> Any:
    return SGLANG.read(backend, "kv_pool.get_index_k_buffer")(layer)


def _unsupported_reason(backend: Any, layers: list[int]) -> str | None:
    read = SGLANG.read
    if read(backend, "indexer_cp") is not None:
        return "its scores are spread over the ranks"
    keys = _keys(backend, layers[0])
    return indexing.unsupported_reason(
        read(backend, "block_size_k"),
        read(backend, "topk_blocks"),
        read(backend, "idx_head_dim"),
        read(backend, "score_type"),
        keys.dtype if isinstance(keys, torch.Tensor) else type(keys).__name__,
    )


def _self_test(runner: Any, backend: Any, keys: torch.Tensor) -> selftest.SelectBlocks:
    read = partial(SGLANG.read, backend)
    return selftest.SelectBlocks(
        keys.device,
        Selection(read("topk_blocks"), read("init_blocks"), read("local_blocks")),
        sparse.heads_of(runner, "num_idx_heads"),
        keys.shape[-1],
        keys.dtype if read("fp8_attn_gemm") else runner.model_config.dtype,
        keys.dtype,
        read("req_to_token").shape[1],
        scratch=_scratch_limit(),
        **sparse.TABLE,
    )


def _scores_only(call: dict[str, Any]) -> bool:
    return bool(call["disable_index_value"]) and call["sink"] is None


def prefill(original: Callable[..., Any], **call: Any) -> Any:
    if not _scores_only(call):
        return original(**call)
    return None, _select(call, sparse.prefills(call))


def _decode(original: Callable[..., Any], **call: Any) -> Any:
    if not _scores_only(call):
        return original(**call)
    return None, _select(call, sparse.decodes(call)), None


def _plan(requests: Requests, top_k: int, init_blocks: int, local_blocks: int) -> SelectBlocksPlan:
    return SelectBlocksPlan(
        requests, layout=LAYOUT, top_k=top_k, init_blocks=init_blocks, local_blocks=local_blocks
    )


_PLANS = StepPlans(_plan)


def _select(call: dict[str, Any], requests: Requests) -> torch.Tensor:
    """SGLang's query and key scales are ignored: they are positive, so they change no ranking."""
    plan = _PLANS.get(None, requests, call["topk"], call["init_blocks"], call["local_blocks"])
    return plan.run(call["q"], sparse.pages(call["k_cache"], heads=False), scratch=_scratch_limit()).tensor
