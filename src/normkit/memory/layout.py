"""Where a tensor's elements lie in its memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.internals import has_storage
from normkit.spec.layout import is_dense


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    def fits(self, tensor: Tensor) -> bool:
        """The stride of an axis of size one does not matter."""
        if (tensor.shape, tensor.storage_offset(), tensor.dtype) != (self.shape, self.offset, self.dtype):
            return False
        strides = tensor.stride()
        return strides == self.strides or all(
            size == 1 or own == other for size, own, other in zip(self.shape, self.strides, strides, strict=True)
        )

    def copy_of(self, tensor: Tensor) -> Tensor:
        """New memory in this layout, which must have no gaps, with the tensor's elements in their logical order."""
        copy = tensor.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        if copy.is_contiguous():
            copy.view(tensor.shape).copy_(tensor)
            return copy
        return copy.copy_(tensor.reshape(self.shape))

    def arranged(self, tensor: Tensor) -> Tensor:
        return tensor if self.fits(tensor) else self.copy_of(tensor)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a tensor whose layout and memory tell its values, and which counts its changes."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and has_storage(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor.is_neg())
        and not tensor.is_inference()
    )


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether each byte of the storage belongs to exactly one element, so that any other view can be cut from it."""
    is_whole = tensor.storage_offset() == 0 and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
    return bool(is_whole) and is_dense(tensor)
