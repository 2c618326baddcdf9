"""Stands in for SGLang's CUDA library where there is no GPU. Any name imports, and none can be called."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return mock.MagicMock(side_effect=NotImplementedError(f"sgl_kernel.{name} needs a GPU"))


class Submodules:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = __getattr__


__path__ = []
sys.meta_path.append(Submodules())
