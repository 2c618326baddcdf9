"""A real SGLang server on the CPU, with the tiny M2."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from minimax_plugin.tools.metrics import read_gauges
from minimax_plugin.tools.smoke.server import free_port, running
from minimax_plugin.tools.smoke.workers import Expected, plugin_ran

FLAGS = (
    "--device cpu --host 127.0.0.1 --context-length 1024 --max-total-tokens 2048 "
    "--attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--disable-overlap-schedule --skip-server-warmup"
)


@pytest.fixture
def serve(tiny, tmp_path):
    shims = tmp_path / "cpu_shims-0.dist-info"
    shims.mkdir()
    (shims / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-shims\nVersion: 0\n")
    (shims / "entry_points.txt").write_text("[sglang.srt.plugins]\ncpu_shims = cpu_shims:register\n")
    path = [str(tmp_path), str(Path(__file__).with_name("on_cpu")), os.environ.get("PYTHONPATH", "")]
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "CUDA_VISIBLE_DEVICES": "",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TRITON_INTERPRET": "0",
        "ROUTER_CALLS": str(tmp_path / "calls"),
        "MINIMAX_PLUGIN_STATUS_DIR": str(tmp_path / "status"),
    }

    def serve(*flags, program="sglang.launch_server", **variables):
        port = free_port()
        command = [sys.executable, "-m", program, "--model-path", str(tiny["m2"]), "--port", str(port)]
        command += ["--plugin", "minimax", "--enable-metrics", *FLAGS.split(), *flags]
        return running(command, port, tmp_path / "log", environment | variables, 600)

    return serve


def error_of(server, model):
    """Against transformers."""
    prompt = list(range(300, 360))
    answer = server.client.run(
        server.client.api.completions.create(model="m2", prompt=prompt, max_tokens=1, echo=True, logprobs=1)
    )
    tokens = torch.tensor(prompt)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(tokens[None]).logits[0]
    expected = logits[:-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    return (torch.tensor(answer.choices[0].logprobs.token_logprobs[1 : len(prompt)]) - expected).abs().mean()


def gauges(server):
    return re.findall(
        r'(?m)^minimax_plugin_part{part="(\w+)",rank="(\d)".*} (.*)', server.request("/metrics")
    )


def test_our_router_runs_in_the_scheduler(serve, tiny, tmp_path):
    with serve() as server:
        assert error_of(server, tiny["m2"]) < 0.1
        assert gauges(server) == [("router", "0", "1.0"), ("gate", "0", "0.0"), ("experts", "0", "0.0")]
        canary = Expected(frozenset({"router"}), workers=1), read_gauges(server.client)
        assert plugin_ran(tmp_path / "status", *canary).startswith("router (left to the engine: gate")
    (status,) = (tmp_path / "status").glob("*.json")
    row = {"part": "router", "runs": "plugin", "layers": "0-1", "detail": "sigmoid, top 8"}
    assert json.loads(status.read_text())["parts"][0] == row
    assert "router plugin 0-1 sigmoid, top 8" in " ".join((tmp_path / "log").read_text().split())
    (scheduler,) = set((tmp_path / "calls").read_text().split())
    assert f"-{scheduler}-" in status.name
