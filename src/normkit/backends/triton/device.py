"""Compiling a plan's kernels, and launching them.

`kernel[grid](...)` inspects every argument at every launch, and compiles again whenever a size becomes 1 or a multiple
of 16. So kernels are compiled here, for just what their plan promises, and are launched with bare addresses, the way
Inductor launches its own.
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
from normkit.backends.triton.operands import NAMES, ByName
from normkit.backends.triton.plan import Launch, Plan
from normkit.backends.triton.sizes import Divisor, Multiple, ceil_div
from normkit.backends.triton.tuning import LARGEST_NARROW_OFFSET, REGISTERS, TABLE_ALIGNMENT
from normkit.errors import BackendError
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
_CODES = {"i32": "i", "i64": "l", "fp32": "f"}  # for torch's launcher, where a pointer is "O"

# Triton ends each kernel's parameters with two pointers, for scratch memory that these kernels do not ask for.
_TRITONS_OWN = None, None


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


class _Parameter(NamedTuple):
    """What the compiler knows of an argument that is read at run time."""

    type: str
    multiple_of: int = 1


class _Variant(NamedTuple):
    function: int
    shared_bytes: int
    codes: str  # of its parameters' types


def _is_nested(argument: Any) -> bool:
    return isinstance(argument, tuple) and type(argument) is not _Parameter


def _like(model: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    return model._make(items) if hasattr(model, "_make") else tuple(items)


def _lowered(argument: Any, size: _Parameter, flat: list[Any]) -> tuple[Any, Any]:
    """What the interpreter takes, and what the compiler knows. What a GPU takes is added to `flat`."""
    kind = type(argument)
    if kind is Divisor:
        return _lowered(argument.reciprocal(int(size.type[1:])), size, flat)
    if isinstance(argument, tuple):
        pairs = [(None, None) if item is None else _lowered(item, size, flat) for item in argument]
        return _like(argument, [pair[0] for pair in pairs]), _like(argument, [pair[1] for pair in pairs])
    if kind is Multiple:
        flat.append(argument.value)
        return argument.value, _Parameter(size.type, argument.of)
    if kind is int or kind is float:
        flat.append(argument)
        return argument, size if kind is int else _Parameter("fp32")
    return argument, argument.value if kind is tl.constexpr else argument


def _leaves(known: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if _is_nested(known):
        for index, item in enumerate(known):
            yield from _leaves(item, (*path, index))
    else:
        yield path, known


def _signature(known: Any) -> Any:
    if _is_nested(known):
        return _like(known, map(_signature, known))
    return known.type if type(known) is _Parameter else "constexpr"


@functools.cache
def compiled(kernel: Any, known: tuple[Any, ...], warps: int, device_number: int | None) -> _Variant:
    """One variant of a kernel, loaded on the current device."""
    parameters = {path: leaf for path, leaf in _leaves(known) if type(leaf) is _Parameter}
    constants = {path: leaf for path, leaf in _leaves(known) if path not in parameters}
    attributes = {
        path: [["tt.divisibility", each.multiple_of]] for path, each in parameters.items() if each.multiple_of > 1
    }
    signature = dict(zip(kernel.arg_names, _signature(known), strict=True))
    options = {"num_warps": warps, "maxnreg": REGISTERS}
    built = triton.compile(ASTSource(kernel, signature, constants, attributes), options=options)
    shared = built.metadata.shared
    function = triton.runtime.driver.active.utils.load_binary(built.name, built.kernel, shared, device_number or 0)[1]
    codes = [_CODES.get(each.type, "O") for each in parameters.values()] + ["O"] * len(_TRITONS_OWN)
    return _Variant(function, shared, "".join(codes))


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
            name: _Parameter(_POINTERS[dtype], plan.alignments.get(name, 1))
            for name, dtype in zip(self.names, dtypes, strict=True)
        }
        self.launches = [self._bound(launch, pointers, bits) for launch in plan.launches]
        if not device.is_interpreted:
            self.start, self.current_stream = (
                internals.kernel_launcher(),
                triton.runtime.driver.active.get_current_stream,
            )

    def _bound(self, launch: Launch, pointers: Mapping[str, _Parameter], bits: int) -> tuple[Any, ...]:
        flat: list[Any] = []
        passed, known = _lowered((getattr(tl, f"int{bits}"), *launch.arguments), _Parameter(f"i{bits}"), flat)
        if self.device.is_interpreted:
            return launch.kernel[launch.programs,], launch.sees, passed
        at = ByName(**{name: pointers[name] for name in launch.sees})
        variant = compiled(launch.kernel, (at, *known), launch.warps, self.device.number)
        pick = operator.itemgetter(*[self.names.index(name) for name in NAMES if name in launch.sees])
        return *variant, launch.programs, launch.warps, pick, (*flat, *_TRITONS_OWN)

    def run(self, addresses: list[int]) -> None:
        if self.scratch is not None:
            scratch = self.device.allocate(*self.scratch)
            addresses += map(scratch.data_ptr().__add__, self.starts)
        stream = self.current_stream(self.device.number)
        for function, shared_bytes, codes, programs, warps, pick, numbers in self.launches:
            self.start(function, programs, 1, 1, warps, shared_bytes, codes, pick(addresses) + numbers, stream)

    def interpret(self, tensors: list[Tensor]) -> None:
        if self.scratch is not None:
            scratch = self.device.allocate(*self.scratch)
            for start, (length, dtype) in zip(self.starts, self.tables, strict=True):
                tensors.append(scratch[start : start + length * dtype.itemsize].view(dtype))
        named = dict(zip(self.names, tensors, strict=True))
        for run, sees, passed in self.launches:
            run(ByName(**{name: named[name] for name in sees}), *passed)
