"""`vllm serve` without a GPU. Its worker builds and loads the real model, and cannot run a step."""

import sys
from unittest import mock

from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import CompilationTimes

from .support import BuildingWorker, as_if_on_cuda


class Worker(BuildingWorker):
    def init_device(self):
        self.on_cuda = as_if_on_cuda()
        self.on_cuda.__enter__()

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_connector_handshake_metadata(self):
        return None

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)


# vLLM spawns its engine's process, which imports this file again.
mock.patch.object(type(current_platform), "check_and_update_config").start()  # It asks for triton-cpu.
mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()).start()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.exit(main())
