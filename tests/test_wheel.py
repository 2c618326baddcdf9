"""The package as users get it: built, installed outside the checkout, and run from there."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from minimax_plugin.tools.smoke.recipe import shipped

from .tools.fake_scorer import Scorer
from .tools.fake_server import serving

ROOT = Path(__file__).parents[1]
ENTRY_POINTS = """
from importlib.metadata import entry_points
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    print(entry_points(group=group)["minimax"].load().__code__.co_filename)
"""


def test_each_command_runs_from_a_wheel_and_both_entry_points_load(reference_device, tmp_path):
    pytest.importorskip("transformers")
    uv = pytest.importorskip("uv").find_uv_bin()

    def run(*command, code=0):
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=leftovers)
    run(uv, "build", "--python", sys.executable, "--out-dir", "dist", "source")  # By way of an sdist.
    shutil.rmtree(tmp_path / "source")
    run(uv, "venv", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--python", "env/bin/python", "--no-deps", *tmp_path.glob("dist/*.whl"))
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    files = run("env/bin/python", "-c", ENTRY_POINTS).splitlines()
    assert files == [
        str(packages / f"minimax_plugin/engines/{name}/__init__.py") for name in ("vllm", "sglang")
    ]
    program = "env/bin/minimax-plugin"
    assert "Wrote the tiny M2" in run(program, "tiny", "m2", "m2")
    assert "256" in run(program, "check", "m2")
    assert list(json.loads(run(program, "smoke", "--list", "--json"))) == shipped()
    with serving("none", kind=Scorer) as stock, serving("none", kind=Scorer) as plugin:
        assert "Passed" in run(program, "compare", stock.url, plugin.url, "--rounds=2", "--plot=compare.svg")
    assert "TTFT" in (tmp_path / "compare.svg").read_text()
    assert run(program, "selftest").endswith(" passed, 0 failed\n")
    assert "needs a CUDA GPU" in run(program, "bench", "router", "host", "serve", code=2)
    printed = run(program, "smoke", "--require", "router,swiglu,indexer", "--workers", "1")
    assert "tiny M3 with transformers' own server on the CPU (there is no GPU)" in printed
    assert "router, swiglu, indexer" in printed
    assert printed.endswith("8 passed, 0 failed, 5 skipped\n")
