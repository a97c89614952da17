"""Compiling a plan's kernels, and launching them.

`kernel[grid](...)` inspects every argument at every launch, and compiles again whenever a size becomes 1 or a multiple
of 16. So kernels are compiled here, for just what their plan promises, and are launched with bare addresses.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from normkit import internals
from normkit.errors import BackendError
from normkit.kernels.gpu.operands import NAMES, ByName
from normkit.kernels.gpu.plan import Launch, Plan
from normkit.kernels.gpu.sizes import Divisor, Multiple, Reciprocal, ceil_div
from normkit.kernels.gpu.tuning import LARGEST_NARROW_OFFSET, TABLE_ALIGNMENT
from normkit.spec import checks

INTERPRETED_PROCESSORS = 1  # the interpreter runs one program after another, so it is quickest with few

_POINTERS = {
    torch.bool: "*u1",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


class Device(NamedTuple):
    number: int | None
    processors: int
    is_interpreted: bool
    allocate: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]  # on the current device
    current_number: Callable[[], int | None]


def describe(device: torch.device) -> Device:
    is_interpreted = triton.knobs.runtime.interpret
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        return Device(
            device.index, processors, is_interpreted, internals.quick_allocator("cuda"), torch.cuda.current_device
        )
    if device.type == "cpu" and is_interpreted:
        return Device(None, INTERPRETED_PROCESSORS, True, internals.quick_allocator("cpu"), lambda: None)
    raise BackendError(f"the triton backend cannot serve tensors on {device}; on the CPU it needs TRITON_INTERPRET=1")


class _Type(str):
    """Triton's name for the type of an argument that is read at run time, then what the argument is a multiple of."""


def _like(model: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    return model._make(items) if hasattr(model, "_make") else tuple(items)


def _lowered(argument: Any, bits: int) -> tuple[Any, Any]:
    """What a launch passes, and what the compiler knows of that: its type, or all of it if it is a constant."""
    kind = type(argument)
    if kind is int or kind is float:
        return argument, _Type(f"i{bits} 1" if kind is int else "fp32 1")
    if kind is Multiple:
        return argument.value, _Type(f"i{bits} {argument.of}")
    if kind is Divisor:
        return argument.reciprocal(bits), Reciprocal._make(map(_Type, (f"i{bits} 1", f"i{bits} 1", "i32 1")))
    if isinstance(argument, tuple):
        pairs = [(None, None) if item is None else _lowered(item, bits) for item in argument]
        return _like(argument, [pair[0] for pair in pairs]), _like(argument, [pair[1] for pair in pairs])
    return argument, argument.value if kind is tl.constexpr else argument


def _leaves(known: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(known, tuple):
        for index, item in enumerate(known):
            yield from _leaves(item, (*path, index))
    else:
        yield path, known


def _signature(known: Any) -> Any:
    if isinstance(known, tuple):
        return _like(known, map(_signature, known))
    return known.split()[0] if type(known) is _Type else "constexpr"


@functools.cache
def compiled(kernel: Any, known: tuple[Any, ...], warps: int, device_number: int | None) -> Any:
    """One variant of a kernel. Each device loads its own copy."""
    leaves = dict(_leaves(known))
    constants = {path: value for path, value in leaves.items() if type(value) is not _Type}
    factors = {path: int(value.split()[1]) for path, value in leaves.items() if path not in constants}
    attributes = {path: [["tt.divisibility", factor]] for path, factor in factors.items() if factor > 1}
    signature = dict(zip(kernel.arg_names, _signature(known), strict=True))
    return triton.compile(ASTSource(kernel, signature, constants, attributes), options={"num_warps": warps})


class Runner:
    """Runs a plan on the tensors of one call, which come in the order of `plan.tensors`."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self.device, self.names = device, [*plan.tensors, *plan.tables]
        lengths = [*map(checks.reach_of, plan.tensors.values()), *[length for length, _ in plan.tables.values()]]
        bits = 32 if max(plan.largest_offset, *lengths) <= LARGEST_NARROW_OFFSET else 64

        # All tables lie in one allocation.
        self.tables, self.starts, end = list(plan.tables.values()), [], 0
        for length, dtype in self.tables:
            self.starts.append(end)
            end += ceil_div(length * dtype.itemsize, TABLE_ALIGNMENT) * TABLE_ALIGNMENT
        self.scratch = ((end,), (1,), torch.uint8) if end else None

        dtypes = [tensor.dtype for tensor in plan.tensors.values()] + [dtype for _, dtype in self.tables]
        pointers = {
            name: _Type(f"{_POINTERS[dtype]} {plan.alignments.get(name, 1)}")
            for name, dtype in zip(self.names, dtypes, strict=True)
        }
        self.launches = [self._bound(launch, pointers, bits) for launch in plan.launches]
        if not device.is_interpreted:
            self.current_stream = triton.runtime.driver.active.get_current_stream
            # A launch ignores the fields that its kernel does not see, so any address will do for the absent ones.
            places: dict[str, int] = {name: index for index, name in enumerate(self.names)}
            self.by_name = operator.itemgetter(*[places.get(name, 0) for name in NAMES])

    def _bound(self, launch: Launch, pointers: Mapping[str, _Type], bits: int) -> tuple[Any, ...]:
        passed, known = _lowered((tl.int32 if bits == 32 else tl.int64, *launch.arguments), bits)
        if self.device.is_interpreted:
            return launch.kernel[launch.programs,], launch.sees, passed
        at = ByName(**{name: pointers[name] for name in launch.sees})
        variant = compiled(launch.kernel, (at, *known), launch.warps, self.device.number)
        return variant.run, launch.programs, variant.function, variant.packed_metadata, passed

    def run(self, addresses: list[int]) -> None:
        if self.scratch is not None:
            scratch = self.device.allocate(*self.scratch)
            addresses += map(scratch.data_ptr().__add__, self.starts)
        at, stream = self.by_name(addresses), self.current_stream(self.device.number)
        for run, programs, function, metadata, passed in self.launches:
            run(programs, 1, 1, stream, function, metadata, None, None, None, at, *passed)

    def interpret(self, tensors: list[Tensor]) -> None:
        if self.scratch is not None:
            scratch = self.device.allocate(*self.scratch)
            for start, (length, dtype) in zip(self.starts, self.tables, strict=True):
                tensors.append(scratch[start : start + length * dtype.itemsize].view(dtype))
        named = dict(zip(self.names, tensors, strict=True))
        for run, sees, passed in self.launches:
            run(ByName(**{name: named[name] for name in sees}), *passed)
