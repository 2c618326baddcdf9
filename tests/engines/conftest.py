import pytest
import torch

from minimax_plugin import tuning
from minimax_plugin.engines.core import options
from minimax_plugin.ops.selftest import SelfTest
from minimax_plugin.runtime.op import runs_kernels

RUNS_KERNELS = SelfTest.runs_kernels
EXPERTS_RUN_KERNELS = "minimax_plugin.ops.fused_experts.runs_kernels"


@pytest.fixture(autouse=True, scope="session")
def no_slow_self_tests():
    """In the interpreter they take seconds a model, so only the tests that ask for `self_tests` get them."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(SelfTest, "runs_kernels", False)
        for name in (options.DISABLE_VARIABLE, options.TIMEOUT_VARIABLE, "PROMETHEUS_MULTIPROC_DIR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True, scope="package")
def no_slow_experts():
    """The probe calls them dozens of times in each layer, so in this folder they are their reference."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(EXPERTS_RUN_KERNELS, lambda tensor: False)
        yield


@pytest.fixture
def expert_kernels(monkeypatch, self_tests):
    monkeypatch.setattr(EXPERTS_RUN_KERNELS, runs_kernels)


@pytest.fixture
def early_large_batches(tuned_as):
    """A large batch starts at 64 tokens, since thousands take long without a GPU."""
    tuned_as(
        experts={
            key: {
                "max_gemv_tokens": 4,
                "min_gemm_tokens": 64 if "fp8_block" in key else None,
                "params_per_token": sizes.params_per_token,
            }
            for key, sizes in tuning.shipped().values.experts.items()
        }
    )


@pytest.fixture
def self_tests(monkeypatch):
    monkeypatch.setattr(SelfTest, "runs_kernels", RUNS_KERNELS)
