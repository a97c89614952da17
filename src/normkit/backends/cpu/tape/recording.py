"""Turning the operators that torch dispatches into instructions. Views need none, and autograd gives the derivative."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit import internals
from normkit.backends.cpu.tape.instructions import CONSTANTS, FIRST_CONSTANTS, Instruction, Operation, Unsupported, View
from normkit.backends.cpu.tape.program import assembled

_EXACT = torch.bool, torch.int64, torch.float64  # as float64 numbers, these behave as they do in torch
_LONGEST_SOFTMAX = 16
_VIEWS = """
    view _unsafe_view _reshape_alias expand select slice unbind split split_with_sizes squeeze unsqueeze permute
    transpose t detach alias
"""
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS_WITH_LAST = "full", "full_like", "new_full", "scalar_tensor"

# Each gives an operation and its operands.
_MULTIPLY_ADD, _WHERE = Operation.MULTIPLY_ADD, Operation.WHERE
_DIRECT: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda a, b, alpha=1: (_MULTIPLY_ADD, b, alpha, a),
    "sub": lambda a, b, alpha=1: (_MULTIPLY_ADD, b, -alpha, a),
    "rsub": lambda a, b, alpha=1: (_MULTIPLY_ADD, a, -alpha, b),
    "mul": lambda a, b: (_MULTIPLY_ADD, a, b, -0.0),
    "neg": lambda a: (_MULTIPLY_ADD, a, -1, -0.0),
    "addcmul": lambda a, b, c, value=1: (_MULTIPLY_ADD, b if value == 1 else b * value, c, a),
    "clone": lambda a, **_: (_MULTIPLY_ADD, a, 1, -0.0),
    "_to_copy": lambda a, **_: (_MULTIPLY_ADD, a, 1, -0.0),
    "div": lambda a, b: (Operation.DIVIDE, a, b),
    "reciprocal": lambda a: (Operation.DIVIDE, 1, a),
    "rsqrt": lambda a: (Operation.DIVIDE, 1, a.sqrt()),
    "sigmoid": lambda a: (Operation.DIVIDE, 1, (-a).exp() + 1),
    "sigmoid_backward": lambda gradient, y: (_MULTIPLY_ADD, gradient * y, 1 - y, -0.0),
    "sqrt": lambda a: (Operation.ROOT, a),
    "exp": lambda a: (Operation.EXPONENTIAL, a),
    "lt": lambda a, b: (Operation.LESS, a, b),
    "gt": lambda a, b: (Operation.LESS, b, a),
    "le": lambda a, b: (Operation.AT_MOST, a, b),
    "ge": lambda a, b: (Operation.AT_MOST, b, a),
    "eq": lambda a, b: (Operation.EQUAL, a, b),
    "ne": lambda a, b: (_WHERE, a == b, 0, 1),
    "where": lambda condition, a, b: (_WHERE, condition, a, b),
    "abs": lambda a: (_WHERE, a < 0, -a, a),
    "sgn": lambda a: (_WHERE, a < 0, -1, a > 0),
    "relu": lambda a: (_WHERE, a < 0, 0, a),
    "threshold_backward": lambda gradient, a, threshold: (_WHERE, a <= threshold, 0, gradient),
    "clamp_min": lambda a, low: (_WHERE, a < low, low, _unless_nan(a, low)),
    "clamp_max": lambda a, high: (_WHERE, a > high, high, _unless_nan(a, high)),
    "masked_fill": lambda a, mask, value: (_WHERE, mask, value, a),
    "logical_and": lambda a, b: (_WHERE, a != 0, b != 0, 0),
    "logical_or": lambda a, b: (_WHERE, a != 0, 1, b != 0),
    "logical_not": lambda a: (_WHERE, a != 0, 0, 1),
}


def _unless_nan(a: Tensor, bound: Any) -> Tensor:
    return torch.where(bound <= bound, a, bound) if isinstance(bound, Tensor) else a


def _clamp(a: Tensor, min: Any = None, max: Any = None) -> Tensor:
    a = a if min is None else a.clamp_min(min)
    return a if max is None else a.clamp_max(max)


def _power(a: Any, exponent: Any) -> Tensor:
    if not isinstance(a, Tensor) or isinstance(exponent, Tensor) or abs(exponent) > 8 or exponent % 0.5:
        raise Unsupported("a general power")
    if exponent < 0:
        return 1 / _power(a, -exponent)
    factors = [a] * int(exponent) + ([a.sqrt()] if exponent % 1 else [])
    return functools.reduce(torch.mul, factors) if len(factors) > 1 else (factors or [torch.ones_like(a)])[0].clone()


def _softmax(a: Tensor, dim: int, _: bool) -> Tensor:
    if a.shape[dim] > _LONGEST_SOFTMAX:
        raise Unsupported("a long softmax")
    powers = (a - functools.reduce(torch.clamp_min, a.split(1, dim))).exp()
    return powers / powers.sum(dim, keepdim=True)


def _mean(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    summed = a.sum(*args, **kwargs)
    return summed / (a.numel() // summed.numel())


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
    shape[dim] = sum(sizes)
    whole = parts[0].new_empty(shape, dtype=max((part.dtype for part in parts), key=_EXACT.index))
    for place, part in zip(whole.split(sizes, dim), parts, strict=True):
        place.copy_(part)
    return whole


def _within_zeros(view: Callable[..., Tensor], gradient: Tensor, shape: Any, *place: Any) -> Tensor:
    view(whole := gradient.new_zeros(shape), *place).copy_(gradient)
    return whole


# Each gives the result in terms of other operators.
_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "clamp": _clamp,
    "pow": _power,
    "mean": _mean,
    "cat": _cat,
    "stack": lambda parts, dim=0: _cat([part.unsqueeze(dim) for part in parts], dim),
    "addcdiv": lambda a, b, c, value=1: torch.add(a, b / c, alpha=value),
    "_softmax": _softmax,
    "_softmax_backward_data": lambda gradient, y, dim, _: y * (gradient - (gradient * y).sum(dim, keepdim=True)),
    "select_backward": functools.partial(_within_zeros, torch.select),
    "slice_backward": functools.partial(_within_zeros, torch.ops.aten.slice),
}


class Recording:
    """A dispatch mode. It follows tensors by their storage, and so keeps them all alive.

    Each input is contiguous, and has memory of its own.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._instructions: list[Instruction] = []
        self._buffers: dict[torch.UntypedStorage, int] = {}
        self._sizes: dict[int, int] = {}
        self._constants = {repr(value): place for place, value in enumerate(FIRST_CONSTANTS)}  # as 0.0 == -0.0
        self._given = [CONSTANTS]
        self._given += map(self._new_buffer, inputs)
        self._is_derivative = False

    def add_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Those of the derivative. A program pauses here, until they have been filled in."""
        self._given += map(self._new_buffer, tensors)
        self._is_derivative = True

    def program(self, results: Mapping[str, Tensor], facts: Mapping[str, int]) -> bytes:
        """From all the inputs so far. The names are those of `HEADER`."""
        views = {name: self._view(tensor, tensor.shape) for name, tensor in results.items()}
        return assembled(self._instructions, self._sizes, [*map(float, self._constants)], self._given, views, facts)

    def _new_buffer(self, tensor: Tensor) -> int:
        if tensor.dtype not in _EXACT or not tensor.is_cpu or tensor.numel() == 0:
            raise Unsupported("a tensor that the arena cannot stand for")
        number = self._buffers[tensor.untyped_storage()] = len(self._buffers) + 1
        self._sizes[number] = tensor.untyped_storage().nbytes() // tensor.itemsize
        return number

    def _view(self, value: Any, shape: Sequence[int]) -> View:
        if isinstance(value, (bool, int, float)):
            place = self._constants.setdefault(repr(float(value)), len(self._constants))
            return View(CONSTANTS, place, tuple(shape), (0,) * len(shape))
        if value.untyped_storage() not in self._buffers:
            raise Unsupported("a tensor from elsewhere")
        buffer, offset = self._buffers[value.untyped_storage()], int(value.storage_offset())
        return View(buffer, offset, tuple(shape), value.expand(shape).stride())

    def _emit(self, result: Tensor, operation: Operation, *operands: Any) -> None:
        views = tuple(self._view(value, result.shape) for value in (result, *operands))
        if views[0].buffer in self._given:
            raise Unsupported("it changes an input")
        self._instructions.append(Instruction(operation, views, self._is_derivative))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.__name__.partition(".")[0], kwargs or {}
        if operator.namespace != "aten" or "out" in kwargs or "rounding_mode" in kwargs:
            raise Unsupported(name)
        if name in _COMPOSED:
            with internals.dispatching_to(self):
                return _COMPOSED[name](*args, **kwargs)
        if name.removesuffix("_") in _DIRECT:
            return self._elementwise(operator, name, args, kwargs)
        if name in _VIEWS.split() and operator.__name__ != "view.dtype":
            return operator(*args, **kwargs)
        if name == "copy_" and args[0].dtype in (args[1].dtype, torch.float64):
            self._emit(args[0], _MULTIPLY_ADD, args[1], 1, -0.0)
            return args[0]
        if name not in (*_FILLS, *_FILLS_WITH_LAST, "new_empty", "sum"):
            raise Unsupported(name)
        self._new_buffer(result := operator(*args, **kwargs))
        if name in _FILLS or name in _FILLS_WITH_LAST:
            self._emit(result, _MULTIPLY_ADD, _FILLS[name] if name in _FILLS else result.flatten()[0].item(), 1, -0.0)
        elif name == "sum":
            self._sum(result, *args, **kwargs)
        return result

    def _elementwise(self, operator: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        with internals.dispatching_to(self):
            operation, *operands = _DIRECT[name.removesuffix("_")](*args, **kwargs)
        result = operator(*args, **kwargs)
        is_arithmetic = operation is _MULTIPLY_ADD and name not in ("mul", "mul_", "clone")
        if is_arithmetic and result.dtype is not torch.float64:  # booleans saturate, and casts round
            raise Unsupported(f"{name} in {result.dtype}")
        if not name.endswith("_"):
            self._new_buffer(result)
        self._emit(result, operation, *operands)
        return result

    def _sum(self, result: Tensor, a: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
        if dtype not in (None, torch.float64):
            raise Unsupported(f"a sum in {dtype}")
        summed = {axis % max(a.dim(), 1) for axis in dim or range(a.dim())}
        self._emit(result, _MULTIPLY_ADD, 0, 1, 0)
        kept = result.view([1 if axis in summed else size for axis, size in enumerate(a.shape)])
        self._emit(kept.expand(a.shape), Operation.ADD_TO, a, 1)
