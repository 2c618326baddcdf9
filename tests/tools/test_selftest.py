import argparse
import itertools
import json
import subprocess
import sys

import torch

from minimax_plugin.engines.core.parts import PARTS
from minimax_plugin.tools import selftest

from .. import sabotage


def run(*argv):
    parser = argparse.ArgumentParser()
    selftest.add_arguments(parser)
    return selftest.run(parser.parse_args(argv))


def test_every_part_passes(capsys):
    assert run("--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert {(test["part"], test["verdict"]) for test in found["tests"]} == {
        (part, "passed") for part in PARTS
    }
    assert (found["passed"], found["torch"]) == (True, torch.__version__)
    assert (found["gpu"] is not None) == torch.cuda.is_available()


def test_a_wrong_kernel_is_named_and_the_rest_still_run(capsys, monkeypatch):
    monkeypatch.setattr(
        selftest, "_tests", lambda device, all=selftest._tests: itertools.islice(all(device), 4, 6)
    )
    with sabotage.wrong("router"):
        assert run() == 1
    stack, router, gate, total = capsys.readouterr().out.splitlines()
    assert f"torch {torch.__version__}, Triton 3." in stack
    assert router.startswith("failed  router")
    assert "the chosen experts differ from the reference" in router
    assert (gate.split()[:2], total) == (["passed", "gate"], "1 passed, 1 failed")


def test_without_torch_it_cannot_run():
    code = f"import sys; sys.modules['torch'] = None; from {selftest.__name__} import run; run(None)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "CannotRun: torch and Triton cannot run here: ModuleNotFoundError" in done.stderr
