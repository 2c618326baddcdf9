"""Kernels run compiled where there is a GPU, and in Triton's interpreter where there is none."""

import os
import sys
from dataclasses import replace

import pytest
import torch

from minimax_plugin import tuning
from minimax_plugin.runtime.op import Op

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when first imported.


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """It patches all of Triton's language again on every call of a helper, which takes half its time."""
    if torch.cuda.is_available():
        return
    from triton.runtime.interpreter import InterpretedFunction

    first_call, called = InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self.fn in called:
            return self.rewrite()(*args, **kwargs)
        called.add(self.fn)
        return first_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture
def kernel_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def reference_device(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return "cpu"


@pytest.fixture(params=["kernel", "reference"])
def device(request):
    """Runs a test twice: through the kernels, and through the reference that CPU tensors get."""
    return request.getfixturevalue(f"{request.param}_device")


@pytest.fixture(autouse=True)
def plugin_variables(monkeypatch):
    """No test sees the user's settings, or leaves its own behind."""
    for suffix in ("", "_SCRATCH_MIB", "_STATUS_DIR", "_ALLOW_WRONG_SWIGLU", "_DISABLE", "_RANK_TIMEOUT"):
        name = f"MINIMAX_PLUGIN{suffix}"
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def no_tuned_file(tmp_path_factory):
    """No test reads the user's. The default folder is replaced, and the caches beside it stay in use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(tuning.FOLDER_VARIABLE, raising=False)
        patch.setattr(tuning, "CACHE_NAME", tmp_path_factory.mktemp("tuned"))
        yield


@pytest.fixture
def tuned_as(monkeypatch):
    """Makes every GPU's tuning the shipped one, or with `hopper=False` the default, with these entries."""
    shipped = tuning.shipped

    def tune(hopper=True, **tables):
        base = shipped() if hopper else shipped(tuning.OTHER, False)
        values = base.values.updated(tuning.TunedFile(format_version=1, gpu="any", **tables))
        for name in ("current", "load"):
            monkeypatch.setattr(tuning, name, lambda *_: replace(base, values=values))

    return tune


@pytest.fixture(autouse=True)
def no_kept_plans():
    """Some tests change the constants that plans are made from."""
    for name, module in list(sys.modules.items()):
        if name.startswith("minimax_plugin.ops."):
            for op in vars(module).values():
                if isinstance(op, Op):
                    op.cache.clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folders of the tiny checkpoints, by family."""
    from minimax_plugin.tools.tiny import write_tiny

    folders = {family: tmp_path_factory.mktemp(family) for family in ("m2", "m3")}
    for family, folder in folders.items():
        write_tiny(family, folder)
    return folders
