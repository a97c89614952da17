"""The activations that can be fused with a norm."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from normkit.errors import ArgumentError

Act = str | nn.Module | None

DEFAULT_SLOPE = 0.01

FORMULAS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda z, slope: z,
    "relu": lambda z, slope: F.relu(z),
    "relu6": lambda z, slope: F.relu6(z),
    "leaky_relu": lambda z, slope: F.leaky_relu(z, slope),
    "silu": lambda z, slope: F.silu(z),
    "gelu": lambda z, slope: F.gelu(z),
    "gelu_tanh": lambda z, slope: F.gelu(z, approximate="tanh"),
    "hardswish": lambda z, slope: F.hardswish(z),
}

_MODULES = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.SiLU: "silu", nn.Hardswish: "hardswish"}


def identify(module: object) -> tuple[str, float] | None:
    """The name and negative slope of one of torch's activation modules. A subclass may compute anything: None."""
    if type(module) is nn.LeakyReLU:
        return "leaky_relu", float(module.negative_slope)
    if type(module) is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu", DEFAULT_SLOPE
    name = _MODULES.get(type(module))  # type: ignore[arg-type]
    return None if name is None else (name, DEFAULT_SLOPE)


def parse(act: Act) -> tuple[str, float]:
    """The name and negative slope of an `act` argument."""
    if act is None:
        return "identity", DEFAULT_SLOPE
    if isinstance(act, str) and act in FORMULAS:
        return act, DEFAULT_SLOPE
    known = identify(act)
    if known is None:
        names = ", ".join(list(FORMULAS)[1:])
        raise ArgumentError(f"act must be one of {names}, or torch's module for one of them; got {act!r}")
    return known
