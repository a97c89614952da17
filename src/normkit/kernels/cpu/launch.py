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
_Function = type(_parallel_for)  # without `argtypes`, whose conversions would double the cost of a call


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
        begin, end, grain = map(ctypes.c_int64.from_param, (0, workers, 1))
        self.run: Callable[[bytes], object] = (
            functools.partial(ctypes.cast(compiled, _Function), begin, end)
            if workers == 1
            else functools.partial(_parallel_for, begin, end, grain, ctypes.c_void_p(compiled))
        )

    def __call__(self, pointers: bytes) -> None:
        self.run(pointers + self.fixed)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


@functools.lru_cache(maxsize=4096)
def _buffer_type(size: int) -> type[ctypes.Array[ctypes.c_char]]:
    return ctypes.c_char * (size + CACHE_LINE)


def zeroed_scratch(size: int) -> tuple[object, int]:
    """An owner to hold during the call, and the aligned address of `size` zero bytes. Far cheaper than a tensor."""
    owner = _buffer_type(size)()
    return owner, (ctypes.addressof(owner) + CACHE_LINE - 1) & -CACHE_LINE
