"""Our sparse attention in M3's layers in SGLang. It reads SGLang's caches and table of slots in place."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ...common.batch import Requests
from ...common.layout import BlockIds
from ...common.limits import ATTENTION_SCRATCH_BYTES
from ...ops import selftest
from ...ops.sparse_attention import FP8, SparseAttentionPlan, attention_scratch_bytes
from ...runtime.step import StepPlans
from ..core import attending, options
from ..core.install import Replacement
from . import sparse, targets
from .compat import SGLANG, server_arg

_PLANS = StepPlans(SparseAttentionPlan)
_scratch_limit = cache(lambda: options.scratch_limit(ATTENTION_SCRATCH_BYTES))


class Installer(sparse.SparseInstaller):
    TARGETS = targets.ATTENTION

    def scratch_bytes(self) -> int:
        heads = (sparse.heads_of(self.worker, "num_heads"), sparse.heads_of(self.worker, "num_kv_heads"))
        context = self.worker.model_config.context_len
        return attention_scratch_bytes(sparse.RESERVED_TOKENS, *heads, 16, context, _scratch_limit())

    def install_in(self, backend: Any, layers: list[int]) -> None:
        runner, heads = self.worker, sparse.heads_of(self.worker, "num_heads")
        if reason := _unsupported_reason(runner, backend, layers[0]):
            return self.install(layers, reason)
        keys, values = map(sparse.pages, backend.kv_pool.get_kv_buffer(layers[0]))
        if reason := self.report.held_back("attention", keys.dtype):
            return self.install(layers, reason)
        shape = (heads, backend.topk_blocks, runner.model_config.dtype)
        test = selftest.SparseAttention.like(keys, values, *shape, scratch=_scratch_limit(), **sparse.TABLE)
        detail = attending.describe(heads // keys.shape[1], keys.dtype)

        def patch() -> None:
            test.warm(keys, values)
            hook()

        self.install(layers, Replacement(detail, patch, [test]))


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
