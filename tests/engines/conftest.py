import pytest
import torch

from minimax_plugin.engines.core import options
from minimax_plugin.ops.selftest import SelfTest

RUNS_KERNELS = SelfTest.runs_kernels


@pytest.fixture(autouse=True, scope="session")
def no_slow_self_tests():
    """In the interpreter they take seconds a model, so only the tests that ask for `self_tests` get them."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(SelfTest, "runs_kernels", False)
        for name in (options.DISABLE_VARIABLE, options.TIMEOUT_VARIABLE, "PROMETHEUS_MULTIPROC_DIR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def self_tests(monkeypatch):
    monkeypatch.setattr(SelfTest, "runs_kernels", RUNS_KERNELS)
