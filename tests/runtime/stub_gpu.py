"""Triton's real compiler and launcher for an H100, over a stub of the CUDA driver that records each launch.

It changes the whole process, which must run without TRITON_INTERPRET.
"""

import contextlib
import ctypes
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

PARAMETER_TYPES = {"u32": ctypes.c_int32, "f32": ctypes.c_float}


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        *(("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint)),
        *(("stream", ctypes.c_uint64), ("attributes", ctypes.c_void_p), ("num_attributes", ctypes.c_uint)),
    )


class Launched(NamedTuple):
    """What the driver was asked for."""

    kernel: str
    device: int
    stream: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    num_attributes: int
    parameters: list[float]


class StubGpu:
    """Device `n`'s current stream is `streams[n]`. The CPU's tensors stand in for any device's."""

    def __init__(self, folder):
        library = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_name("stub_cuda.c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True
        )
        Path(folder, "libcuda.so").symlink_to(library)
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        self.launched, self.device, self.streams, self._kernels = [], 0, {None: 70, 0: 70, 1: 71}, {}
        kind = ctypes.CFUNCTYPE(
            None, ctypes.POINTER(_LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
        )
        self._callback = kind(self._record)
        self.on_launch = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "on_launch")
        self.on_launch.value = ctypes.cast(self._callback, ctypes.c_void_p).value

        card = SimpleNamespace(
            name="Stub", multi_processor_count=132, major=9, minor=0, shared_memory_per_block_optin=227 * 1024
        )
        torch.cuda.get_device_properties, torch.cuda.get_device_capability = lambda _: card, lambda _: (9, 0)
        torch.cuda.current_device, torch.cuda.device = lambda: self.device, self._switch_to
        driver = CudaDriver()
        driver.get_current_stream = self.streams.get
        triton.runtime.driver.set_active(driver)
        triton.knobs.runtime.kernel_load_end_hook.add(self._loaded)

    def _loaded(self, module, function, name, files, _):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        declared = re.findall(rf"^\s*\.param (?:\.align \d+ )?\.(\w+) .*{name}_param_", ptx, re.MULTILINE)
        self._kernels[function] = (name, [PARAMETER_TYPES.get(each, ctypes.c_int64) for each in declared])

    def _record(self, config, function, parameters):
        (name, types), asked = self._kernels[function], config.contents
        values = [kind.from_address(parameters[place]).value for place, kind in enumerate(types)]
        shape = (tuple(asked.grid), tuple(asked.block), asked.shared, asked.num_attributes)
        self.launched.append(Launched(name, self.device, asked.stream, *shape, values))

    def take(self):
        """The launches since the last call."""
        launched, self.launched = self.launched, []
        return launched

    @contextlib.contextmanager
    def _switch_to(self, device):
        before, self.device = self.device, device
        try:
            yield
        finally:
            self.device = before
