"""The one table of torch's norm functions, and of the layers and activations around them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

REQUIRED = ...


class TorchNorm(NamedTuple):
    method: str  # its name in the registry
    name: str
    parameters: dict[str, Any]  # in order, with their defaults

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """All arguments by name, and in order. None if the function would not take them."""
        arguments = {**self.parameters, **dict(zip(self.parameters, args, strict=False)), **kwargs}
        fits = len(args) + len(kwargs) <= len(self.parameters) == len(arguments)
        return arguments if fits and not any(value is REQUIRED for value in arguments.values()) else None


def is_torchs(function: Any) -> bool:
    """As against a patch, which may have copied the original's name and module."""
    names = getattr(function, "__globals__", None)
    module = names.get("__name__") if names else getattr(function, "__module__", None)
    return str(module).partition(".")[0] == "torch" and not isinstance(function, functools.partial)


def _row(owner: Any, name: str, required: str, **optional: Any) -> tuple[Any, TorchNorm]:
    parameters = dict.fromkeys(["input", *required.split()], REQUIRED) | optional
    return getattr(owner, name), TorchNorm(name.removesuffix("_norm"), name, parameters)


_AFFINE: Any = {"weight": None, "bias": None}
_RUNNING = "running_mean running_var"
_ROWS = (
    _row(F, "batch_norm", _RUNNING, **_AFFINE, training=False, momentum=0.1, eps=1e-5),
    _row(
        F,
        "instance_norm",
        "",
        **dict.fromkeys(_RUNNING.split()),
        **_AFFINE,
        use_input_stats=True,
        momentum=0.1,
        eps=1e-5,
    ),
    _row(F, "group_norm", "num_groups", **_AFFINE, eps=1e-5),
    _row(F, "layer_norm", "normalized_shape", **_AFFINE, eps=1e-5),
    _row(F, "rms_norm", "normalized_shape", weight=None, eps=None),
    _row(torch, "batch_norm", f"weight bias {_RUNNING} training momentum eps cudnn_enabled"),
    _row(torch, "instance_norm", f"weight bias {_RUNNING} use_input_stats momentum eps cudnn_enabled"),
    _row(torch, "group_norm", "num_groups", **_AFFINE, eps=1e-5, cudnn_enabled=True),
    _row(torch, "layer_norm", "normalized_shape", **_AFFINE, eps=1e-5, cudnn_enable=True),
    _row(torch, "rms_norm", "normalized_shape", weight=None, eps=None),
)
# A function or a forward that was patched before normkit came is left out of these tables.
TORCH_NORMS = {function: norm for function, norm in _ROWS if is_torchs(function)}
NORM_NAMES = frozenset(norm.name for _, norm in _ROWS)


def are_functions_patched() -> bool:
    """Under a mode, torch's function would call its own patch a second time."""
    return any(getattr(F, name) not in TORCH_NORMS for name in NORM_NAMES)


class TorchLayer(NamedTuple):
    method: str
    function_name: str  # in `torch.nn.functional`
    function: Any


_LAYERS: dict[Any, tuple[str, str]] = {
    nn.BatchNorm2d: ("batch", "batch_norm"),
    nn.InstanceNorm2d: ("instance", "instance_norm"),
    nn.GroupNorm: ("group", "group_norm"),
    nn.LayerNorm: ("layer", "layer_norm"),
    nn.RMSNorm: ("rms", "rms_norm"),
    nn.LocalResponseNorm: ("lrn", "local_response_norm"),
}
# By the forward itself: a subclass that overrides it may compute anything.
TORCH_LAYERS = {
    kind.forward: TorchLayer(method, name, getattr(F, name) if is_torchs(getattr(F, name)) else None)
    for kind, (method, name) in _LAYERS.items()
    if is_torchs(kind.forward)
}

# Each of torch's modules, and the function of `torch.nn.functional` that it calls.
ACTIVATION_FUNCTIONS: dict[Any, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "hardtanh",
    nn.LeakyReLU: "leaky_relu",
    nn.PReLU: "prelu",
    nn.SiLU: "silu",
    nn.GELU: "gelu",
    nn.Hardswish: "hardswish",
}
_ACTIVATIONS = {
    kind: (kind.forward, name, getattr(F, name))
    for kind, name in ACTIVATION_FUNCTIONS.items()
    if is_torchs(kind.forward) and is_torchs(getattr(F, name))
}


def is_fusable(act: Any) -> bool:
    """Whether the module computes an activation that the kernels have."""
    kind = type(act)
    if kind not in _ACTIVATIONS:
        return False
    forward, name, function = _ACTIVATIONS[kind]
    is_as_built = kind is not nn.ReLU6 or (act.min_val, act.max_val) == (0, 6)
    return kind.forward is forward and getattr(F, name) is function and is_as_built


def activation_module(act: str, negative_slope: float = 0.01) -> nn.Module:
    """torch's module for one of the kernels' activations."""
    if act == "leaky_relu":
        return nn.LeakyReLU(negative_slope)
    if act.startswith("gelu"):
        return nn.GELU("tanh" if act == "gelu_tanh" else "none")
    return next(kind for kind in ACTIVATION_FUNCTIONS if kind.__name__.lower() == act)()


def function_name(function: Any) -> str:
    """Of what torch reports to a mode. A tensor's attribute comes as the `__get__` of its descriptor."""
    name = function.__name__ if hasattr(function, "__name__") else ""  # with a default, Dynamo would find no string
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name
