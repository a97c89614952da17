"""Argument checks. They all run before a kernel takes a pointer or a buffer changes."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.internals import behind_expansion, has_storage, is_lazy_zero, is_watched
from normkit.spec.families import CHANNELWISE, LOCAL_RESPONSE, Family
from normkit.spec.operands import FLOAT_DTYPES, KERNEL_DTYPES, PLAIN_TYPES, Extent, Operand, Operands
from normkit.spec.options import Field, Options
from normkit.spec.shapes import shape_of, sum_dtype

_LABELS = {"x": "input", "mean": "running_mean", "variance": "running_var", "prelu": "the PReLU's weight"}


def tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = " or ".join(sorted({str(dtype) for dtype in dtypes}))
        raise ArgumentError(f"{name} must have dtype {allowed}, got {value.dtype}")
    if value.layout != torch.strided and not value.is_nested:
        raise ArgumentError(f"{name} must be a dense tensor, got layout {value.layout}")
    if type(value) in PLAIN_TYPES and not (is_watched() or value.is_nested) and has_storage(value):
        memory(name, value)


def channels_first(name: str, x: Any, least_dims: int = 2) -> None:
    tensor(name, x)
    if x.is_nested:
        raise ArgumentError(f"{name} is a nested tensor; pad it and pass mask=")
    if x.dim() < least_dims:
        raise ArgumentError(
            f"{name} must have shape (N, C, ...) with at least {least_dims} dimensions, got {tuple(x.shape)}"
        )


def channels(x: Any, count: int, axis: int = 1) -> None:
    """Raise `ArgumentError` unless the input is a batch with this many channels.

    Args:
        x: The input.
        count: The number of channels.
        axis: Where the channels are.

    Example:
        >>> extend.check_channels(torch.randn(8, 16, 12, 12), 16)
    """
    channels_first("input", x)
    if not torch.jit.is_tracing() and x.shape[axis] != count:
        raise ArgumentError(f"expected {count} channels on axis {axis}, got input of shape {tuple(x.shape)}")


def companion(
    name: str, value: Any, x: Tensor, shape: Sequence[int] | None, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
) -> None:
    """An optional tensor that goes with the input `x`."""
    if value is None:
        return
    value = behind_expansion(value)
    tensor(name, value, dtypes)
    if shape is not None and tuple(value.shape) != tuple(shape):
        raise ArgumentError(
            f"{name} must have shape {tuple(shape)} for input of shape {tuple(x.shape)}, got {tuple(value.shape)}"
        )
    if value.device != x.device:
        raise ArgumentError(f"{name} is on device {value.device}, but the input is on {x.device}")


def parameters(x: Tensor, shape: Sequence[int], **named: Any) -> None:
    for name, value in named.items():
        companion(name, value, x, shape, (x.dtype, *KERNEL_DTYPES))


def number(name: str, value: Any, lowest: float = 0, highest: float = math.inf) -> None:
    """Raise `ArgumentError` unless the value is a finite number within the bounds.

    Args:
        name: What the message calls it.
        value: The value to check.
        lowest: The least that is allowed.
        highest: The most that is allowed.

    Example:
        >>> extend.check_number("strength", 0.5, 0, 1)
    """
    is_real = isinstance(value, (float, int, numbers.Real, torch.SymFloat))
    if not (is_real and lowest <= value <= highest and -math.inf < value < math.inf):
        raise ArgumentError(f"{name} must be a finite number in [{lowest}, {highest}], got {value!r}")


def integer(name: str, value: Any, lowest: float = 1) -> None:
    """Raise `ArgumentError` unless the value is an integer of at least `lowest`.

    Args:
        name: What the message calls it.
        value: The value to check.
        lowest: The least that is allowed.

    Example:
        >>> extend.check_integer("groups", 4)
    """
    is_traced = isinstance(value, Tensor) and torch.jit.is_tracing()  # as sizes are
    if not is_traced and (not isinstance(value, (int, numbers.Integral, torch.SymInt)) or value < lowest):
        raise ArgumentError(f"{name} must be an integer of at least {lowest}, got {value!r}")


def reach_of(value: Tensor) -> int:
    """The elements of storage from its first to its last."""
    if value.is_contiguous():
        return value.numel()
    return 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))


def memory(name: str, value: Tensor, reach: int = 0) -> None:
    """That the storage holds every element. Sharding frees or shrinks it under its views. `reach` saves time."""
    is_short = (value.storage_offset() + (reach or reach_of(value))) * value.itemsize > value.untyped_storage().nbytes()
    if is_short and value.numel() > 0 and not is_lazy_zero(value):
        label = _LABELS.get(name, name)
        raise ArgumentError(f"{label} of shape {tuple(value.shape)} has no memory: its storage was freed or shrunk")


def _option(field: Field, value: Any) -> None:
    if field.kind == "real":
        if value is not None or not field.may_be_none:
            number(field.name, value, *field.range)
    elif field.kind == "integer":
        integer(field.name, value, field.range.lowest)
    elif field.kind == "shape":
        for size in value:
            integer(f"each size in {field.name}", size, lowest=0)
    elif field.is_constant:
        allowed = {"flag": (False, True), "dtype": (None, *FLOAT_DTYPES), "choice": field.choices}[field.kind]
        if isinstance(value, Tensor) or value not in allowed:
            raise ArgumentError(f"{field.name} must be one of {', '.join(map(str, allowed))}; got {value!r}")


def with_plain_numbers(family: Family, options: Any) -> Any:
    """Checked options, with NumPy's numbers and their like as Python's, and strings interned."""
    plain: dict[str, Any] = {
        "real": float,
        "integer": int,
        "flag": bool,
        "choice": sys.intern,
        "shape": lambda shape: tuple(map(int, shape)),
    }
    pairs = zip(family.fields, options, strict=True)
    return options._make(plain[f.kind](value) if f.kind in plain and value is not None else value for f, value in pairs)


def _broadcasts(name: str, value: Tensor, shape: Sequence[int]) -> list[int]:
    """The shape that the two make together."""
    rank = max(value.dim(), len(shape))
    pairs = list(
        zip([1] * (rank - len(shape)) + list(shape), [1] * (rank - value.dim()) + list(value.shape), strict=True)
    )
    if any(own != size and own != 1 and size != 1 for size, own in pairs):
        raise ArgumentError(f"{name} of shape {tuple(value.shape)} does not broadcast against shape {tuple(shape)}")
    return [own if size == 1 else size for size, own in pairs]


def _operand(row: Operand, family: Family, options: Options, operands: Operands, x: Tensor) -> None:
    label, value = _LABELS.get(row.name, row.name), operands[row.name]
    assert value is not None
    dtypes = (x.dtype, sum_dtype(family, options, operands), *KERNEL_DTYPES) if row.is_parameter else row.dtypes
    has_any_shape = row.extent in (Extent.BROADCAST, Extent.ANY) or x.is_nested or torch.jit.is_tracing()
    companion(label, value, x, None if has_any_shape else shape_of(row.extent, family, options, x), dtypes)
    if row.is_parameter and not row.has_gradient and value.requires_grad:
        raise ArgumentError(f"{label} is not differentiable, so it must not require grad")
    if row.is_updated and not is_watched():
        is_expanded = value.dim() > 0 and value.stride(0) == 0 and value.shape[0] > 1
        if is_expanded or is_lazy_zero(value):
            raise ArgumentError(f"{label} is updated in place, so it needs memory of its own, and cannot be expanded")


def _rows(options: Any, x: Tensor) -> None:
    shape = options.normalized_shape
    if len(shape) == 0 or tuple(x.shape[-len(shape) :]) != shape:
        raise ArgumentError(f"normalized_shape {shape} must be the last dimensions of the input, got {tuple(x.shape)}")
    if math.prod(shape) % options.groups != 0:
        raise ArgumentError(f"normalized_shape {shape} is not divisible into {options.groups} groups")


def _planes(options: Any, x: Tensor, operands: Operands) -> None:
    if options.groups != 0:
        if x.shape[1] % options.groups != 0:
            raise ArgumentError(
                f"the channels of input of shape {tuple(x.shape)} are not divisible into {options.groups} groups"
            )
    elif not options.fixed and operands.get("mask") is None and operands.get("segments") is None:
        spread(x, options.per_sample)


def spread(x: Tensor, per_sample: bool) -> None:
    """Raise `ArgumentError` unless each channel has more than one value to take its statistics from.

    Args:
        x: Of shape (N, C, ...).
        per_sample: Whether each sample has statistics of its own.

    Example:
        >>> extend.check_spread(torch.randn(8, 16, 12, 12), per_sample=True)
    """
    if not torch.jit.is_tracing() and math.prod(x.shape[2:]) * (1 if per_sample else x.shape[0]) == 1:
        what = "spatial element" if per_sample else "value per channel"
        raise ArgumentError(f"Expected more than 1 {what} when training, got input size {tuple(x.shape)}")


def is_readable(index: Tensor) -> bool:
    """Whether its values can be looked at without waiting for a device, or baking them into a graph."""
    return type(index) is Tensor and index.is_cpu and not is_watched() and has_storage(index)


def segment_range(index: Tensor, count: int | None) -> int:
    """Gives the number of segments that the index reaches."""
    lowest, highest = map(int, torch.aminmax(index)) if index.numel() else (0, 0)
    if lowest < 0:
        raise ArgumentError(f"segments must not be negative, got {lowest}")
    if count is not None and highest >= count:
        raise ArgumentError(f"segments must be below num_segments={count}, got {highest}")
    return highest + 1


def call(family: Family, options: Options, operands: Operands) -> None:
    """Everything about one call, forward or backward."""
    x: Any = operands["x"]
    if family.by_rows:
        tensor("input", x)
    else:
        channels_first("input", x, 3 if family is LOCAL_RESPONSE else 2)
    for field, value in zip(family.fields, options, strict=True):
        _option(field, value)
    has_sizes = not (x.is_nested or torch.jit.is_tracing())  # otherwise torch's operator compares them
    if family.by_rows and has_sizes:
        _rows(options, x)
    present = [row for name, row in family.table.items() if operands.get(name) is not None and name != "x"]
    for row in present:
        tensor(_LABELS.get(row.name, row.name), behind_expansion(operands[row.name]), row.dtypes)
    shape = x.shape if has_sizes else ()
    for row in present:
        _operand(row, family, options, operands, x)
        if row.extent is Extent.BROADCAST and has_sizes:
            shape = _broadcasts(_LABELS.get(row.name, row.name), operands[row.name], shape)  # type: ignore[arg-type]
    if family is CHANNELWISE:
        _planes(options, x, operands)
    if (index := operands.get("segments")) is not None and is_readable(index):
        segment_range(index, options.num_segments)  # type: ignore[union-attr]
