"""`smoke.py` on aarch64 Linux, with the kernels compiled for Apple's M1 and loaded by LLVM's linker for Mach-O."""

import ctypes
import os

import smoke
from llvmlite import binding

add_symbol = binding.add_symbol


def add_under_both_names(name, address):
    """Mach-O puts an underscore before each name, which only LLVM on a Mac knows to drop."""
    add_symbol(name, address)
    add_symbol(f"_{name}", address)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
def memset_pattern16(target, pattern, size):
    """LLVM calls it on Apple's systems, and glibc lacks it."""
    ctypes.memmove(target, ctypes.string_at(pattern, 16) * (size // 16 + 1), size)


os.environ |= {"NUMBA_CPU_NAME": "apple-m1", "NUMBA_CPU_FEATURES": ""}
binding.get_process_triple = lambda: "arm64-apple-darwin23.6.0"
binding.add_symbol = add_under_both_names
functions = {
    name: ctypes.CDLL(None)[name] for name in ("bzero", "memset", "memcpy", "memmove", "malloc", "free", "calloc")
}
for name, function in (functions | {"memset_pattern16": memset_pattern16}).items():
    add_symbol(f"_{name}", ctypes.cast(function, ctypes.c_void_p).value)
smoke.main()
