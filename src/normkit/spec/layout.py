"""The two memory layouts of an (N, C, *) tensor.

*Planar* is torch's contiguous format: each (sample, channel) plane is one run. In *channels-last*, at any rank, the
channels of one position are adjacent.
"""

from typing import Any

import torch
from torch import Tensor

from normkit.internals import is_transformed


def is_channels_last(x: Tensor) -> bool:
    """Whether `x` is nearer to that layout. It need not be dense."""
    if x.dim() < 3 or x.is_contiguous() or x.shape[1] == 1:
        return False
    spatial = [x.stride(dim) for dim in range(2, x.dim()) if x.shape[dim] != 1]
    return x.stride(1) != 0 and len(spatial) > 0 and all(x.stride(1) < stride for stride in spatial)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements lie without gaps or overlaps, in any order of the axes. It makes no view."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    expected = 1
    for axis in sorted(range(tensor.dim()), key=tensor.stride):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != expected:
            return False
        expected *= tensor.shape[axis]
    return True


def channels_to_end(x: Tensor) -> Tensor:
    return x.movedim(1, x.dim() - 1)  # not -1, which the tracing ONNX exporter gets wrong


def channels_from_end(x: Tensor) -> Tensor:
    return x.movedim(x.dim() - 1, 1)


def channels_to_front(tensor: Any, x: Tensor) -> Any:
    """Move the last axis to second place, as a view, for a method whose input is (N, ..., C).

    Args:
        tensor: The input, or a tensor that broadcasts against it. None and scalars are returned as they are.
        x: The input.

    Example:
        >>> x = torch.randn(8, 50, 16)
        >>> extend.channels_to_front(x, x).shape
        torch.Size([8, 16, 50])
    """
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        return tensor
    return channels_from_end(tensor if tensor.dim() >= x.dim() else tensor[(None,) * (x.dim() - tensor.dim())])


def in_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """`tensor` itself if it is dense in that layout, otherwise a copy that is."""
    if not channels_last:
        return tensor.contiguous()
    if tensor.dim() == 4 and not is_transformed():  # vmap knows no memory formats
        return tensor.contiguous(memory_format=torch.channels_last)
    moved = channels_to_end(tensor)
    return tensor if moved.is_contiguous() else channels_from_end(moved.contiguous())


def dense_strides(x: Tensor, channels_last: bool) -> tuple[int, ...]:
    strides = [0] * x.dim()
    step: Any = 1
    for dim in reversed([0, *range(2, x.dim()), 1] if channels_last else range(x.dim())):
        strides[dim] = step
        step = step * torch.sym_max(x.shape[dim], 1)
    return tuple(strides)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshape values for each channel so that they broadcast against the input.

    Args:
        values: Of shape (C,) or (N, C).
        x: The input, of shape (N, C, ...).

    Example:
        >>> extend.per_channel(torch.ones(16), torch.randn(8, 16, 12, 12)).shape
        torch.Size([16, 1, 1])
    """
    return values.reshape(*values.shape, *[1] * (x.dim() - 2))
