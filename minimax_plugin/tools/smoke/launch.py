"""The command that serves a checkpoint on each engine, with the plugin on."""

import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ...config import Family
from ...engines import switch
from ..errors import CannotRun
from .server import HOST, free_port

GPU_CONTEXT = 20_480
CPU_CONTEXT = 4096
"""transformers builds a dense mask, so a longer prompt takes minutes and gigabytes."""
CACHED_TOKENS = 65_536


@dataclass(frozen=True)
class Launch:
    command: list[str]
    context: int
    environment: dict[str, str] = field(default_factory=dict)


def choose_engine(wanted: str | None) -> tuple[str, str]:
    """The engine to use, and why."""
    import torch

    gpu = torch.cuda.is_available()
    if wanted is None:
        if gpu and importlib.util.find_spec("vllm"):
            return "vllm", "vLLM and a GPU are present"
        engine, why = "transformers", "vLLM is not installed" if gpu else "there is no GPU"
    else:
        engine, why = wanted, "asked for"
    if not importlib.util.find_spec(engine):
        raise CannotRun(
            f'{engine} is not installed here; in the plugin\'s folder, run: pip install ".[{engine}]"'
        )
    if engine != "transformers" and not gpu:
        raise CannotRun(f"{engine} needs a CUDA GPU and none is visible; try --engine transformers")
    return engine, why


def launch(engine: str, family: Family, model: Path, port: int, plugin: str | None, tiny: bool) -> Launch:
    """`tiny` adds flags that keep the server small and quick to start."""
    address = ["--host", HOST, "--port", str(port)]
    if engine == "transformers":
        command = [sys.executable, "-m", "minimax_plugin.engines.transformers.serve", str(model), *address]
        # Few CPUs are quick in bf16.
        return Launch(
            [*command, "--device", "cpu", "--dtype", "float32"], CPU_CONTEXT, {switch.VARIABLE: plugin or "0"}
        )
    flags = (_vllm_flags if engine == "vllm" else _sglang_flags)(family, tiny)
    module = "vllm.entrypoints.cli.main" if engine == "vllm" else "sglang.cli.main"
    start = [sys.executable, "-c", f"from {module} import main; main()", "serve"]
    located = [str(model)] if engine == "vllm" else ["--model-path", str(model)]
    if engine == "sglang":  # Servers that start together can pick the same one for themselves.
        address += ["--nccl-port", str(free_port())]
    switched = [switch.FLAG, plugin] if plugin else []
    return Launch(
        [*start, *located, *switched, *address, *flags.split()], GPU_CONTEXT, {switch.VARIABLE: "0"}
    )


def _vllm_flags(family: Family, tiny: bool) -> str:
    flags = f"--max-model-len {GPU_CONTEXT}"
    if family == "m3":
        flags += " --block-size 128 --language-model-only"
    if tiny:
        flags += " --max-num-seqs 8 --max-num-batched-tokens 4096 --moe-backend triton"
        flags += (
            " --kv-cache-memory-bytes 500000000 --gpu-memory-utilization 0.04 --no-enable-flashinfer-autotune"
        )
        if family == "m2":  # Skips torch.compile, which takes minutes.
            flags += ' --compilation-config {"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'
    return flags


def _sglang_flags(family: Family, tiny: bool) -> str:
    flags = f"--context-length {GPU_CONTEXT}"
    if family == "m3":
        flags += " --page-size 128 --language-model-only"
    if tiny:
        flags += f" --max-total-tokens {CACHED_TOKENS} --max-running-requests 8 --chunked-prefill-size 4096"
        flags += " --mem-fraction-static 0.8 --attention-backend triton --sampling-backend pytorch"
        flags += " --grammar-backend none --disable-prefill-cuda-graph"
    return flags
