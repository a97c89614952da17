"""The activations that can be fused with a norm, by name and as torch's modules."""

from typing import Literal, get_args

from torch import nn

from normkit.errors import ArgumentError

Activation = Literal["identity", "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish", "sigmoid"]
GateActivation = Literal["silu", "sigmoid", "identity"]

Act = str | nn.Module | None  # an `act` argument

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
NAMES: tuple[Activation, ...] = tuple(
    name for name in ACTIVATIONS if name not in ("identity", "sigmoid")
)  # what `act` may be

DEFAULT_SLOPE = 0.01

_PARSED: dict[object, tuple[Activation, float]] = {
    name: (name, DEFAULT_SLOPE) for name in ACTIVATIONS if name != "sigmoid"
}
_MODULES = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.SiLU: "silu", nn.Hardswish: "hardswish", nn.PReLU: "leaky_relu"}


def identify(module: object) -> tuple[Activation, float] | None:
    """The name and negative slope of one of torch's activation modules. A subclass may compute anything: None.

    `nn.PReLU` is a leaky ReLU whose weight takes the place of the slope.
    """
    if type(module) is nn.LeakyReLU:
        return "leaky_relu", float(module.negative_slope)
    if type(module) is nn.GELU:
        return _PARSED["gelu_tanh" if module.approximate == "tanh" else "gelu"]
    return _PARSED.get(_MODULES.get(type(module)))


def parse(act: Act) -> tuple[Activation, float]:
    """The name and negative slope of an `act` argument."""
    if act is None:
        return "identity", DEFAULT_SLOPE
    known = _PARSED.get(act) if isinstance(act, str) else identify(act)
    if known is None:
        raise ArgumentError(
            f"act must be one of {', '.join(NAMES)}, torch's module for one of them, or an nn.PReLU; got {act!r}"
        )
    return known
