"""What the engine needs to know about a family of norms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Tensors = Sequence[Any]  # each a Tensor or None; the first is the input
Outputs = tuple[Any, ...]
Needs = tuple[bool, ...]


class Family:
    """Every method takes the family's tuple of options, then its tensors.

    Outputs start with y. Kernels put the statistics for backward second. Last comes whatever else the caller may want:
    the residual sum, or the moments for the running statistics.
    """

    name: str
    options_type: Any
    check: Callable[..., None]
    reference: Callable[..., Outputs]
    plan: Callable[..., Any]  # takes the backend's name first; see normkit.kernels
    allocate: Callable[..., Outputs]  # what a plan's forward returns, uninitialized

    def native(self, options: Any, *tensors: Any) -> Outputs:
        """As `reference`, with torch's own operator where it has one."""
        return self.reference(options, *tensors)

    def allocate_gradients(self, *tensors: Any) -> Tensors:
        """What a plan's backward returns, uninitialized."""
        return [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in tensors]

    def dtype(self, options: Any, *tensors: Any) -> torch.dtype:
        """The widest dtype that a kernel would have to stream."""
        return tensors[0].dtype

    def is_collective(self, options: Any) -> bool:
        """Whether other ranks wait for this call, even if its input is empty."""
        return False

    def call(self, backend: str, options: Any, tensors: Tensors) -> "Call":
        return Call(self, backend, options)


class Call(NamedTuple):
    family: Family
    backend: str
    options: Any
    # For an addend at index 3, which backward need not keep:
    returns_sum: bool = False  # it is added to x, and the sum, the last output, stands in for both
    only_adds: bool = False  # it is added to y, so its gradient is dy
