"""What the engine needs to know about a family of norms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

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
        return tensors[0].dtype  # type: ignore[no-any-return]

    def is_collective(self, options: Any) -> bool:
        """Whether other ranks wait for this call, even if its input is empty."""
        return False

    def returns_sum(self, tensors: Tensors) -> bool:
        """Whether the last output is differentiable too."""
        return False

    def keep(self, options: Any, tensors: Tensors, outputs: Outputs) -> Tensors:
        """The tensors that backward is given."""
        return tensors

    def gradients(
        self, differentiate: Callable[..., Tensors], needs: Needs, kept: Tensors, dy: Any, dh: Tensor | None
    ) -> Tensors:
        """The gradient of each input, where `differentiate(needs, dy, kept)` gives those of the kept tensors."""
        return differentiate(needs, dy, kept)
