"""Running a compiled kernel on torch's own thread pool."""

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from normkit.kernels.cpu.compiler import RANGE, compile_kernel
from normkit.kernels.cpu.record import Record, Variant
from normkit.kernels.cpu.tuning import CACHE_LINE, ELEMENTS_PER_WORKER

# torch has loaded its library already. Windows finds it by name; elsewhere a symbol lookup in torch's extension
# module goes on to the libraries that it links, wherever the packager put them.
_parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]  # begin, end, grain, kernel, args

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)


def count_workers(elements: int) -> int:
    return max(1, min(torch.get_num_threads(), elements // ELEMENTS_PER_WORKER))


class Launch:
    """`kernel(first_worker, end_worker, args)` with everything fixed but the pointers: `run(pointers + fixed)`.

    Work and partial sums are divided by worker number and not by thread, so the bits of the result do not depend on
    how torch hands out the workers.
    """

    __slots__ = ("fixed", "run")

    def __init__(
        self, kernel: Callable[..., None], record: Record, variant: Variant, values: Mapping[str, float], workers: int
    ) -> None:
        compiled = compile_kernel(kernel, RANGE, record, variant)
        self.fixed = record.pack_fixed(values)
        self.run: Callable[[bytes], object] = (
            functools.partial(_Kernel(compiled), 0, 1)
            if workers == 1
            else functools.partial(_parallel_for, 0, workers, 1, compiled)
        )

    def __call__(self, pointers: bytes) -> None:
        self.run(pointers + self.fixed)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def zeroed_scratch(size: int) -> tuple[object, int]:
    """An owner to hold during the call, and the aligned address of `size` zero bytes. Far cheaper than a tensor."""
    owner = bytearray(size + CACHE_LINE)
    return owner, (ctypes.addressof(_view(owner)) + CACHE_LINE - 1) & -CACHE_LINE


_view = ctypes.c_char.from_buffer
