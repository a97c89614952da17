"""How the kernels of every backend see a call: sizes, layout, and the dtypes and shapes of the results."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.reference.channelwise import output_dtype
from normkit.reference.layout import dense_strides, in_layout, is_interleaved
from normkit.reference.rowwise import Rowwise

# `empty_like` saves a small call 4% over `empty`, but each plan then holds a tensor of up to this many elements.
_LARGEST_TEMPLATE = 1024


def contiguous(*tensors: Tensor | None) -> Any:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def all_contiguous(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def allocator(x: Tensor, dtype: torch.dtype, *shape: int) -> Callable[[], Tensor]:
    """The cheapest way to get many uninitialized tensors of one shape on the device of `x`."""
    if math.prod(shape) <= _LARGEST_TEMPLATE:
        return functools.partial(torch.empty_like, torch.empty(shape, dtype=dtype, device=x.device))
    return functools.partial(torch.empty, *shape, dtype=dtype, device=x.device)


class RowwiseShape:
    """The input as a matrix of `rows` × `width`."""

    def __init__(
        self, options: Rowwise, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> None:
        self.width = math.prod(options.shape)
        self.rows = math.prod(x.shape[: x.dim() - len(options.shape)])
        self.h_dtype = output_dtype(x, residual)
        self.y_dtype = options.out_dtype or self.h_dtype
        self.is_dense = all_contiguous(x, weight, bias, residual)
        # For each row, in float32: scale, then centre and shift if centred. Normalized = (x − centre)·scale + shift.
        self.statistics = 3 if options.centred else 1, self.rows


class ChannelShape:
    """The input as `samples` × `channels` × `positions`, in one of the two layouts."""

    def __init__(self, x: Tensor) -> None:
        self.samples, self.channels, self.positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        self._interleaved = is_interleaved(x)
        # With one position both layouts hold, and only along the channels is there anything to vectorize.
        self.interleaved = self._interleaved or self.positions == 1
        self._strides = dense_strides(x, self._interleaved)

    def dense(self, tensor: Any) -> Any:
        """A tensor of the input's shape in the input's layout, or None for None."""
        return tensor if tensor is None or tensor.stride() == self._strides else in_layout(tensor, self._interleaved)

    def empty(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype is dtype and x.stride() == self._strides:
            return torch.empty_like(x)  # the fastest way to allocate
        return self.fresh(x, dtype)

    def fresh(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """As `empty`, without comparing strides, which would put guards on symbolic sizes."""
        return x.new_empty_strided(x.shape, self._strides, dtype=dtype)

    def fresh_gradients(self, tensors: Sequence[Any], like_input: tuple[int, ...]) -> list[Tensor | None]:
        """Gradients in the input's layout at the positions `like_input`, and contiguous ones at the others."""
        return [
            None if t is None else self.fresh(t, t.dtype) if index in like_input else t.new_empty(t.shape)
            for index, t in enumerate(tensors)
        ]
