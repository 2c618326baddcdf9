"""An engine for tests with several ranks. One may lack the plugin, and all may share one GPU.

NCCL refuses two ranks on a GPU, so the collectives then go through the host and gloo. That is slow, and no
CUDA graph can hold it. It was written for vLLM 0.35 and SGLang 1.0.1.
"""

import importlib
import os
from unittest import mock

import torch
from torch import distributed

from minimax_plugin.engines.core import options
from minimax_plugin.engines.core.patching import Target
from minimax_plugin.engines.vllm import CONFIG_KEY

from .wrong_activation import COMMANDS, VARIABLE

SHARED_VARIABLE, STOCK_VARIABLE = "MINIMAX_TEST_ONE_GPU", "MINIMAX_TEST_STOCK_RANK"
FLAGS = {
    "vllm": "--distributed-executor-backend mp --disable-custom-all-reduce --enforce-eager",
    "sglang": "--mem-fraction-static 0.97 --disable-custom-all-reduce --disable-decode-cuda-graph "
    "--disable-prefill-cuda-graph --enforce-disable-flashinfer-allreduce-fusion",
}
ENVIRONMENT = {
    SHARED_VARIABLE: "1",
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
}


def placement(engine, count):
    """The further flags and variables for this many ranks. With GPUs enough, there are none."""
    return ([], {}) if torch.cuda.device_count() >= count else (FLAGS[engine].split(), ENVIRONMENT)


def _widened(tensor):
    """So that a sum is rounded once."""
    return tensor.to(
        "cpu", torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype
    )


def _all_reduce(original, tensor, *args, **kwargs):
    host = _widened(tensor).contiguous()
    return _then_copy(original(host, *args, **kwargs), tensor, host)


def _all_gather(original, out, tensor, *args, **kwargs):
    """As bytes, since gloo knows fewer dtypes than NCCL, and minds shapes."""
    host = torch.empty(out.shape, dtype=out.dtype, device="cpu")
    flat = (each.reshape(-1).view(torch.uint8) for each in (host, tensor.cpu().contiguous()))
    return _then_copy(original(*flat, *args, **kwargs), out, host)


def _reduce_scatter(original, out, tensor, *args, **kwargs):
    host = _widened(out).contiguous()
    return _then_copy(original(host.view(-1), _widened(tensor).reshape(-1), *args, **kwargs), out, host)


def _then_copy(work, out, host):
    if work is not None:
        work.wait()
    out.copy_(host)
    return work


def collect_on_the_host():
    """Before an engine is imported, which may bind these names. The `single`s are newer."""
    for name, hook in {
        "all_reduce": _all_reduce,
        **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), _all_gather),
        **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_single"), _reduce_scatter),
    }.items():
        if hasattr(distributed, name):
            Target(f"torch.distributed:{name}").wrap(hook)


def set_up_vllm_rank():
    """The fused norms reach into their peers' memory themselves."""
    layers = "vllm.model_executor.layers"
    Target(f"{layers}.fused_allreduce_gemma_rms_norm:_can_use_flashinfer").wrap(lambda *_: (False, 0))
    mock.patch(f"{layers}.minimax_rms_norm.rms_norm_tp._MINIMAX_FUSED_AR_RMS_QK", None).start()
    mock.patch.object(type(Target("vllm.platforms:current_platform").get()), "dist_backend", "gloo").start()


def vllm(shared, stock_rank):
    def init_worker(original, wrapper, all_kwargs):
        given = all_kwargs[wrapper.rpc_rank]
        if given["rank"] == stock_rank:
            del given["vllm_config"].additional_config[CONFIG_KEY]
        original(wrapper, all_kwargs)
        if shared:
            wrapper.worker.local_rank = 0
            set_up_vllm_rank()

    Target("vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker").wrap(init_worker)


def sglang(shared, stock_rank):
    def joined(original, *args, **kwargs):
        original(*args, **kwargs)
        if distributed.get_rank() == stock_rank:
            os.environ[options.VARIABLE] = "0"

    def group(original, *args, **kwargs):
        own = ("use_pynccl", "use_mscclpp", "use_custom_allreduce", "use_torch_symm_mem_all_reduce")
        original(*args, **{name: False if name in own else value for name, value in kwargs.items()})

    Target("torch.distributed:init_process_group").wrap(joined)
    if shared:
        Target("sglang.srt.distributed.parallel_state:GroupCoordinator.__init__").wrap(group)
        for path, answer in {
            "entrypoints.engine:compute_local_gpu_id": 0,
            "distributed.bootstrap:get_default_distributed_backend": "gloo",
            "distributed.device_communicators.symm_workspace:request_symm_workspace": None,
            "distributed.device_communicators.triton_symm_mem_ag:MultimemAllGatherer._create_state": None,
        }.items():
            Target(f"sglang.srt.{path}").wrap(lambda *_, answer=answer, **__: answer)


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    if SHARED_VARIABLE in os.environ:
        collect_on_the_host()
    set_up = {"vllm": vllm, "sglang": sglang}[os.environ[VARIABLE]]
    set_up(SHARED_VARIABLE in os.environ, int(os.environ.get(STOCK_VARIABLE, -1)))

if __name__ == "__main__":
    importlib.import_module(COMMANDS[os.environ[VARIABLE]]).main()
