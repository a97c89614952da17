"""The activations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.spec.activations import DEFAULT_SLOPE, Activation

_FORMULAS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda z: z,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
}


def activate(z: Tensor, name: Activation, negative_slope: float | Tensor = DEFAULT_SLOPE) -> Tensor:
    if name != "leaky_relu":
        return _FORMULAS[name](z)
    if isinstance(negative_slope, Tensor):
        return torch.where(z > 0, z, z * negative_slope)
    return F.leaky_relu(z, negative_slope)
