"""Real vLLM configs and models without a GPU. They are built and loaded; only our parts can then run."""

import contextlib
import json
import math
import os
import shutil
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.forward_context import override_forward_context
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.worker_base import WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

from minimax_plugin import SwigluParams, reference

MOE = "vllm.model_executor.layers.fused_moe"


def parse(*argv):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    return AsyncEngineArgs.from_cli_args(parser.parse_args(list(map(str, argv))))


def create_config(engine_args):
    with (
        mock.patch.object(type(current_platform), "check_and_update_config"),  # It asks for triton-cpu.
        mock.patch(
            "vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()
        ),  # Quicker.
    ):
        return engine_args.create_engine_config()


def config_for(folder, *flags):
    sizes = ["--max-model-len", 8192, "--max-num-batched-tokens", 512, "--block-size", 128, "--enforce-eager"]
    return create_config(parse("--model", folder, "--language-model-only", *sizes, *flags))


def edited(source, folder, edit):
    shutil.copytree(source, folder, copy_function=os.symlink)
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class IdleWorker(WorkerBase):
    def load_model(self):
        self.loaded = True


class BuildingWorker(WorkerBase):
    """Builds vLLM's NVIDIA model, with Triton experts, and loads its weights."""

    def load_model(self):
        from vllm import distributed
        from vllm.compilation.backends import set_model_tag
        from vllm.utils.torch_utils import set_default_torch_dtype

        config = self.vllm_config
        init_workspace_manager(torch.device(DEVICE), 2 if config.parallel_config.enable_dbo else 1)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device(DEVICE):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(
                    1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo"
                )
                distributed.initialize_model_parallel(1, 1)
            self.model = self._load(config.model_config)
            if config.speculative_config:
                with set_model_tag("eagle_head"):  # As vLLM's speculators do.
                    self.draft = self._load(config.speculative_config.draft_model_config)

    def _load(self, model_config):
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.model_executor.model_loader.utils import initialize_model

        model = initialize_model(self.vllm_config, model_config=model_config)
        get_model_loader(self.vllm_config.load_config).load_weights(model, model_config)
        for module in model.modules():
            if isinstance(module, RoutedExperts):
                module.quant_method.process_weights_after_loading(module)
        return model

    def initialize_from_config(self, kv_cache_config):
        """Binds a small cache, full of sevens, to each sparse layer of the target."""
        self.cache = torch.full((3, 4, 128, 256), 7, dtype=torch.bfloat16, device=DEVICE)
        for layer in self.model.model.layers[1:]:
            layer.self_attn.bind_kv_cache(self.cache)


def torch_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    """Stands in for Triton's experts without a GPU, and takes the activation's values from the same place."""
    values = self.activation_config
    params = SwigluParams(values.alpha, values.beta, values.clamp_limit or math.inf)
    output.zero_()
    for expert in topk_ids.unique():
        inner = reference.swiglu_oai(hidden_states @ w1[expert].T, params)
        output += (topk_weights * (topk_ids == expert)).sum(1, keepdim=True) * (inner @ w2[expert].T)


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def as_if_on_cuda():
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    from minimax_plugin.engines.vllm import targets

    platform = mock.Mock(**{"is_cuda.return_value": True, "is_device_capability.return_value": True})
    with (
        mock.patch.object(TritonExperts, "apply", torch_experts if DEVICE == "cpu" else TritonExperts.apply),
        mock.patch.object(targets, "PLATFORM", mock.Mock(get=lambda: platform)),
        # The dense layers are built on this backend and never run. It refuses fp8 on a CPU without AVX-512.
        mock.patch.object(CPUAttentionBackend, "supports_kv_cache_dtype", return_value=True),
        mock.patch(f"{MOE}.router.router_factory.current_platform", **{"is_cpu.return_value": False}),
        mock.patch(
            f"{MOE}.unquantized_fused_moe_method.select_unquantized_moe_backend",
            return_value=(UnquantizedMoeBackend.TRITON, TritonExperts),
        ),
    ):
        yield


@contextlib.contextmanager
def layer_config():
    """For a MoE layer without a model.

    Without a GPU, vLLM is told that every kernel is supported, so that it lays the weights out for one.
    """
    from vllm import distributed
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
    from vllm.utils.torch_utils import set_default_torch_dtype

    with mock.patch.object(type(current_platform), "check_and_update_config"):  # It asks for triton-cpu.
        config = VllmConfig()
    config.scheduler_config.max_num_batched_tokens = 1024
    config.kernel_config.moe_backend = "marlin"
    with contextlib.ExitStack() as scope:
        scope.enter_context(set_current_vllm_config(config))
        scope.enter_context(set_default_torch_dtype(torch.bfloat16))
        if DEVICE == "cpu":
            scope.enter_context(
                mock.patch.object(FusedMoEExperts, "is_supported_config", return_value=(True, None))
            )
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        init_workspace_manager(torch.device(DEVICE))
        yield config


def start(config):
    with as_if_on_cuda():
        worker = BuildingWorker(config, 0, 0, "")
        worker.load_model()
    return worker


def build(config):
    return start(config).model


def profile(layer):
    """A sparse layer's part in the run in which vLLM measures memory."""
    hidden = torch.zeros(1, layer.hidden_size, dtype=torch.bfloat16, device=DEVICE)
    with (
        override_forward_context(SimpleNamespace(slot_mapping=None)),
        mock.patch.object(layer.qkv_proj, "forward", return_value=(hidden, None)),
    ):
        layer(torch.zeros(1), hidden)
