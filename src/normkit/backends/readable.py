"""A stand-in for a tensor that a kernel cannot read in place."""

import torch
from torch import Tensor

from normkit.internals import is_lazy_zero
from normkit.spec import checks
from normkit.spec.layout import in_layout


def readable(channels_last: bool, name: str, tensor: Tensor) -> Tensor:
    """The same values, dense in that layout, and really in memory. Raises if its storage is gone."""
    checks.memory(name, tensor)
    values = tensor.detach()
    if is_lazy_zero(values):
        values = torch.zeros(values.shape, dtype=values.dtype, device=values.device)
    return in_layout(values.resolve_neg(), channels_last)
