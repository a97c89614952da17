"""Asking Linux for huge pages under large outputs, as NumPy does for its arrays.

A large tensor is often memory that the allocator has just taken from the system. Faulting it in 4 KiB at a time takes
several times as long as the kernel that fills it.
"""

import ctypes
import mmap
import sys

from torch import Tensor

from normkit.kernels.cpu.tuning import HUGE_PAGES_FROM

_HUGE_PAGE = 2**21

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def is_large(x: Tensor) -> bool:
    return sys.platform == "linux" and x.nbytes >= HUGE_PAGES_FROM


def prefer_huge_pages(*outputs: Tensor | None) -> None:
    """Only advice, so a refusal does not matter."""
    for output in outputs:
        if output is not None:
            start, end = -(-output.data_ptr() // _HUGE_PAGE), (output.data_ptr() + output.nbytes) // _HUGE_PAGE
            _madvise(start * _HUGE_PAGE, max(0, end - start) * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
