"""The two memory layouts of an (N, C, *) tensor.

*Planar* is torch's contiguous format: each (sample, channel) plane is one run. *Interleaved* is channels-last at any
rank: the channels of one position are adjacent.
"""

from typing import Any

import torch
from torch import Tensor


def is_interleaved(x: Tensor) -> bool:
    """Whether `x` is nearer to the interleaved layout. It need not be dense."""
    if x.dim() < 3 or x.is_contiguous() or x.shape[1] == 1:
        return False
    spatial = [x.stride(dim) for dim in range(2, x.dim()) if x.shape[dim] != 1]
    return x.stride(1) != 0 and len(spatial) > 0 and all(x.stride(1) < stride for stride in spatial)


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, x.dim() - 1)  # not -1, which the tracing ONNX exporter gets wrong


def channels_first(x: Tensor) -> Tensor:
    return x.movedim(x.dim() - 1, 1)


def in_layout(tensor: Tensor, interleaved: bool) -> Tensor:
    """`tensor` itself if it is dense in that layout, otherwise a copy that is."""
    if not interleaved:
        return tensor.contiguous()
    if tensor.dim() == 4 and not torch._C._are_functorch_transforms_active():  # vmap knows no memory formats
        return tensor.contiguous(memory_format=torch.channels_last)
    moved = channels_last(tensor)
    return tensor if moved.is_contiguous() else channels_first(moved.contiguous())


def dense_strides(x: Tensor, interleaved: bool) -> tuple[int, ...]:
    strides = [0] * x.dim()
    step: Any = 1
    for dim in reversed([0, *range(2, x.dim()), 1] if interleaved else range(x.dim())):
        strides[dim] = step
        step = step * torch.sym_max(x.shape[dim], 1)
    return tuple(strides)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Values of shape (C) or (N, C), shaped to broadcast against `x`."""
    return values.reshape(*values.shape, *[1] * (x.dim() - 2))
