"""An H100 that runs nothing, for CPU tensors: kernels are compiled as for the real one, and launches do no work."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from normkit import internals
from normkit.backends.cache import cache
from normkit.backends.triton import device

PROCESSORS = 132
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

# The functions of NVIDIA's library that must give an answer. The others just succeed.
_ANSWERS = """
void (*on_launch)(unsigned programs, unsigned threads, void **parameters);
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 49152; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuLaunchKernel(
    void *function, unsigned programs, unsigned y, unsigned z, unsigned threads, unsigned block_y, unsigned block_z,
    unsigned shared_bytes, void *stream, void **parameters
) {
    if (on_launch) on_launch(programs * y * z, threads * block_y * block_z, parameters);
    return 0;
}
"""


def _activate(target, utils):
    driver = SimpleNamespace(utils=utils, get_current_target=lambda: TARGETS[target])
    driver.get_current_stream = bool  # a builtin, as torch's function is, that gives 0
    triton.runtime.driver.set_active(driver)
    stand_in = device.Device(None, PROCESSORS, False, internals.quick_allocator("cpu"), lambda: None)
    device.describe = lambda _: stand_in
    device.compiled.cache_clear()
    cache.clear()


def compile_only(target):
    """Gives the list to which each launch appends its kernel's name and binary, its programs and its warps."""
    launches = []
    _activate(target, SimpleNamespace(load_binary=lambda name, binary, *_: (None, (name, binary))))
    internals.kernel_launcher = lambda: (
        lambda kernel, programs, _y, _z, warps, *_: launches.append((*kernel, programs, warps))
    )
    return launches


def stub_the_library():
    """Leaves Triton's loader and torch's launcher in place, and gives the stub of NVIDIA's library that they call."""
    folder = Path(nvidia.__file__).parent
    names = set(re.findall(r"\bcu[A-Z]\w+", (folder / "driver.c").read_text() + (folder / "driver.py").read_text()))
    others = {name + version for name in names for version in ("", "_v2")} - set(re.findall(r"cu\w+", _ANSWERS))
    source = _ANSWERS + "".join(f"int {name}() {{ return 0; }}\n" for name in sorted(others))
    stub_the_library.folder = place = tempfile.TemporaryDirectory()  # kept until the process ends
    path = os.path.join(place.name, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    library, triton.knobs.nvidia.libcuda_path = ctypes.CDLL(path), place.name
    _activate("sm_90", nvidia.CudaUtils())
    return library
