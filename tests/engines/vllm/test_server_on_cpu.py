"""What a real `vllm serve` shows of the plugin, with the tiny M3."""

import re
import sys

import pytest
import torch

from minimax_plugin.tools.metrics import read_gauges
from minimax_plugin.tools.smoke.answers import Wrong
from minimax_plugin.tools.smoke.server import free_port, running
from minimax_plugin.tools.smoke.workers import Expected, plugin_ran

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, tests/live has whole servers")

PROGRAM = f"{__package__}.on_cpu"
FLAGS = (
    f"--plugin minimax --worker-cls {PROGRAM}.Worker --host 127.0.0.1 --language-model-only "
    "--max-model-len 1024 --block-size 128 --enforce-eager --no-enable-prefix-caching"
)


def gauges(text):
    return dict(re.findall(r'(?m)^minimax_plugin_part{part="(\w+)",rank="0",role="target".*} (\d)', text))


def test_metrics_and_the_text_file_show_who_runs_each_part(tiny, tmp_path):
    port, status = free_port(), tmp_path / "status"
    command = [sys.executable, "-m", PROGRAM, "serve", str(tiny["m3"]), "--port", str(port), *FLAGS.split()]
    environment = {
        "VLLM_HOST_IP": "127.0.0.1",
        "TRITON_INTERPRET": "0",
        "PROMETHEUS_MULTIPROC_DIR": str(tmp_path),
        "MINIMAX_PLUGIN_STATUS_DIR": str(status),
        "MINIMAX_PLUGIN_DISABLE": "indexer",
    }
    with running(command, port, tmp_path / "log", environment, 600) as server:
        metrics = server.request("/metrics")
        (file,) = status.glob("*.prom")
        served, written = gauges(metrics), gauges(file.read_text())
        canary = Expected(frozenset({"router", "swiglu", "attention"}), workers=1), read_gauges(server.client)
        assert plugin_ran(status, *canary).startswith("router, swiglu, attention")
        with pytest.raises(Wrong, match="is not this server's"):
            plugin_ran(tmp_path, *canary)
    assert served == {
        "router": "1",
        "swiglu": "1",
        "indexer": "0",
        "attention": "1",
        "gate": "0",
        "experts": "0",
    }
    assert written == served
    assert len(re.findall(r'(?m)^minimax_plugin_probe{.*verdict="(\w+)".*} 1', metrics)) == 1
    assert not [*status.glob("*.prom"), *tmp_path.glob("*minimax*.db")]
    assert "indexer engine - switched off by" in " ".join((tmp_path / "log").read_text().split())
