"""An H100 that runs nothing, for CPU tensors: kernels are compiled as for the real one, and launches do no work."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel

from normkit import internals
from normkit.kernels.gpu import device

PROCESSORS = 132
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

# The functions of NVIDIA's library that must give an answer. The others just succeed.
_ANSWERS = """
void (*on_launch)(unsigned *grid_and_block, void **parameters);
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 49152; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuLaunchKernelEx(unsigned *config, void *function, void **parameters) {
    if (on_launch) on_launch(config, parameters);
    return 0;
}
"""


class _Driver(nvidia.CudaDriver):
    def __init__(self, target):
        self.launcher_cls, self.get_current_target = nvidia.CudaLauncher, lambda: TARGETS[target]
        self.utils = mock.Mock()
        self.get_current_device, self.get_current_stream = int, bool  # builtins, as torch's are, that give 0


def _activate(target):
    driver = _Driver(target)
    triton.runtime.driver.set_active(driver)
    stand_in = device.Device(None, PROCESSORS, False, internals.quick_allocator("cpu"), lambda: None)
    device.describe = lambda _: stand_in
    return driver


def compile_only(target):
    """Gives the list to which each launch appends its compiled kernel and its number of programs."""
    launches = []
    _activate(target)
    CompiledKernel.run = property(lambda kernel: lambda programs, *_: launches.append((kernel, programs)))
    return launches


def stub_the_library():
    """Leaves all of Triton's own launcher in place, and gives the stub of libcuda that it calls."""
    folder = Path(nvidia.__file__).parent
    names = set(re.findall(r"\bcu[A-Z]\w+", (folder / "driver.c").read_text() + (folder / "driver.py").read_text()))
    others = {name + version for name in names for version in ("", "_v2")} - set(re.findall(r"cu\w+", _ANSWERS))
    source = _ANSWERS + "".join(f"int {name}() {{ return 0; }}\n" for name in sorted(others))
    stub_the_library.folder = place = tempfile.TemporaryDirectory()  # kept until the process ends
    path = os.path.join(place.name, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    library, triton.knobs.nvidia.libcuda_path = ctypes.CDLL(path), place.name
    _activate("sm_90").utils = nvidia.CudaUtils()
    return library
