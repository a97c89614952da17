"""Weight Standardization (Qiao et al., 2019) and its scaled form (Brock, De and Smith, 2021)."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from normkit import functional
from normkit.errors import ArgumentError
from normkit.reference.moments import widened
from normkit.spec import checks
from normkit.weights.parametrization import Units, attach, rename, weight_of

Module = TypeVar("Module", bound=nn.Module)

# γ such that γ·act(z) has unit variance for standard normal z. These are the constants published with NFNets. They
# are off the exact values in the fourth digit, and pretrained checkpoints depend on them.
ACTIVATION_GAINS = {
    "identity": 1.0,
    "celu": 1.270926833152771,
    "elu": 1.2716004848480225,
    "gelu": 1.7015043497085571,
    "glu": 1.8484294414520264,
    "leaky_relu": 1.70590341091156,
    "log_sigmoid": 1.9193484783172607,
    "log_softmax": 1.0002083778381348,
    "relu": 1.7139588594436646,
    "relu6": 1.7131484746932983,
    "selu": 1.0008515119552612,
    "sigmoid": 4.803835391998291,
    "silu": 1.7881293296813965,
    "softsign": 2.338853120803833,
    "softplus": 1.9203323125839233,
    "tanh": 1.5939117670059204,
}


class WeightStandardization(nn.Module):
    def __init__(self, units: Units, eps: float, gamma: float, gain: nn.Parameter | None) -> None:
        super().__init__()
        self.units, self.eps, self.gamma, self.gain = units, eps, gamma, gain

    def forward(self, weight: Tensor) -> Tensor:
        rows = widened(self.units.rows(weight))
        rows = functional.layer_norm(rows, rows.shape[1:], eps=self.eps)
        if self.gain is not None:
            rows = rows * (widened(self.gain).reshape(-1, 1) * (self.gamma * rows.shape[1] ** -0.5))
        return self.units.weight(rows, weight)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight


def _convert(norm: WeightStandardization, state: dict[str, Any], old: str, new: str) -> None:
    """timm's layers keep the raw weight under its plain name, and `gain` beside it."""
    gain = {} if norm.gain is None else {old.removesuffix(old.rpartition(".")[2]) + "gain": new + "0.gain"}
    rename(state, {old: new + "original", **gain})


def weight_standardization(
    module: Module,
    eps: float = 1e-6,
    scaled: bool = False,
    *,
    gamma: float | str = 1.0,
    gain_init: float = 1.0,
    name: str = "weight",
) -> Module:
    """Give each output unit's weights zero mean and unit variance: (W − mean)/√(var + eps). Qiao et al., 2019.

    Args:
        module: The layer. It is changed in place, and returned.
        eps: Added to the variance.
        scaled: Multiply by gain·gamma/√fan_in, which preserves the input's variance. Each unit learns its gain.
        gamma: With `scaled`: a number, or the name of the activation that comes before the layer, such as "relu".
        gain_init: With `scaled`: the initial gain.
        name: The name of the weight.

    Example:
        >>> convolution = normkit.weight_standardization(torch.nn.Conv2d(3, 16, 3))
        >>> y = convolution(torch.randn(8, 3, 12, 12))
    """
    weight, units = weight_of(module, name), Units.of(module, name)
    checks.number("eps", eps)
    if weight.dim() < 2 or units.rows(weight).shape[1] < 2:
        raise ArgumentError(
            f"standardizing needs two or more inputs to each unit; {name} has shape {tuple(weight.shape)}"
        )
    if not scaled and (gamma != 1 or gain_init != 1):
        raise ArgumentError("gamma and gain_init need scaled=True")
    if isinstance(gamma, str):
        if gamma not in ACTIVATION_GAINS:
            raise ArgumentError(
                f"no gain is known for {gamma!r}; give a number or one of {', '.join(ACTIVATION_GAINS)}"
            )
        gamma = ACTIVATION_GAINS[gamma]
    checks.number("gamma", gamma, -math.inf)
    checks.number("gain_init", gain_init, -math.inf)
    shape = (units.rows(weight).shape[0], *[1] * (weight.dim() - 1))
    gain = nn.Parameter(torch.full(shape, gain_init, dtype=weight.dtype, device=weight.device)) if scaled else None
    attach(module, name, WeightStandardization(units, eps, gamma, gain), _convert)
    return module
