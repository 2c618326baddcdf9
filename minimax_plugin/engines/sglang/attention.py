"""Our sparse attention in M3's layers in SGLang. It reads SGLang's caches and table of slots in place."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from ...common.batch import Requests
from ...common.layout import BlockIds
from ...common.limits import ATTENTION_SCRATCH_BYTES
from ...ops import selftest
from ...ops.sparse_attention import FP8, SparseAttentionPlan, attention_scratch_bytes
from ...runtime.step import StepPlans
from ..core import attending, options
from ..core.install import BaseInstaller
from . import sparse, targets
from .compat import SGLANG, server_arg

_PLANS = StepPlans(SparseAttentionPlan)


@cache
def _scratch_limit() -> int:
    return options.scratch_limit(ATTENTION_SCRATCH_BYTES)


class Installer(BaseInstaller):
    TARGETS = targets.ATTENTION

    def after_load(self) -> None:
        """Reserve the workspace while SGLang sizes its caches, so that the memory is free afterwards."""
        runner = self.worker
        heads = (sparse.heads_of(runner, "num_heads"), sparse.heads_of(runner, "num_kv_heads"))
        size = attention_scratch_bytes(
            sparse.RESERVED_TOKENS, *heads, 16, runner.model_config.context_len, _scratch_limit()
        )
        self._reserved: torch.Tensor | None = torch.empty(size, dtype=torch.uint8, device=runner.device)

    def finish(self) -> None:
        runner, self._reserved = self.worker, None
        if not (layers := sparse.layers_of(runner)):
            return
        backend, heads = sparse.backend_of(runner), sparse.heads_of(runner, "num_heads")
        reason = sparse.uncovered("attention", backend, self.report)
        if reason := reason or _unsupported_reason(runner, backend, layers[0]):
            for layer in layers:
                self.report.left("attention", layer, reason)
            return
        keys, values = map(sparse.pages, backend.kv_pool.get_kv_buffer(layers[0]))
        shape = (heads, backend.topk_blocks, runner.model_config.dtype)
        test = selftest.SparseAttention.like(keys, values, *shape, scratch=_scratch_limit(), **sparse.TABLE)
        sparse.note_speculation(runner)
        if self.report.passes("attention", layers, test):
            test.warm(keys, values)
            hook()
            detail = attending.describe(heads // keys.shape[1], keys.dtype)
            for layer in layers:
                self.report.installed("attention", layer, detail)


def _unsupported_reason(runner: Any, backend: Any, layer: int) -> str | None:
    read = partial(SGLANG.read, backend)
    if server_arg(runner, "enable_deterministic_inference"):
        return attending.NOT_INVARIANT
    if read("hisparse_coordinator") is not None:
        return "HiSparse moves its pages"
    if SGLANG.read_since("1.0", backend, "kv_is_nvfp4", False):
        return "its cache is NVFP4"
    keys, _ = read("kv_pool.get_kv_buffer")(layer)
    if sparse.heads_of(runner, "num_idx_heads") != keys.shape[1]:
        return "it has several index heads for a KV head"
    group = sparse.heads_of(runner, "num_heads") // keys.shape[1]
    dtype = FP8 if read("fp8_attn_gemm") else runner.model_config.dtype
    return attending.unsupported_reason(
        read("block_size_k"), read("topk_blocks"), keys.shape[2], group, dtype, keys.dtype
    )


def hook() -> None:
    targets.ATTEND_PREFILL.wrap(partial(attend, sparse.prefills))
    targets.ATTEND_DECODE.wrap(partial(attend, sparse.decodes))
    sparse.hook()


def attend(
    requests_of: Callable[[dict[str, Any]], Requests], original: Callable[..., Any], **call: Any
) -> Any:
    """M3 has no attention sink, so a call with one is another model's and goes to SGLang's kernel."""
    if call["sink"] is not None:
        return original(**call)
    return _PLANS.get(None, requests_of(call)).run(
        call["q"],
        sparse.pages(call["k_cache"]),
        sparse.pages(call["v_cache"]),
        BlockIds(call["topk_idx"], sparse.LAYOUT),
        scale=call["sm_scale"],
        k_scale=call["k_scale"] or 1.0,
        v_scale=call["v_scale"] or 1.0,
        scratch=_scratch_limit(),
    )
