"""Reversible Instance Norm."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import extend
from normkit.extend import ArgumentError, Pooling


class SeriesStatistics(NamedTuple):
    """Each is (N, 1, C), in at least float32, and has no gradient."""

    mean: Tensor
    spread: Tensor  # √(variance + eps)


def _planes(series: Tensor, features: int, eps: float) -> Tensor:
    extend.check_channels(series, features, axis=-1)
    extend.check_number("eps", eps)
    return extend.channels_to_front(series, series)


def _normalize(
    series: Tensor, mask: Tensor | None, weight: Tensor | None, bias: Tensor | None, features: int, eps: float
) -> tuple[Tensor, SeriesStatistics]:
    x = _planes(series, features, eps)
    _, mean, variance = extend.plane_moments(x.detach(), mask)
    inverse = extend.inverse_root(variance, eps)
    z = extend.apply_pooling(x, Pooling(mean, inverse).affine(weight, bias), mask=mask)
    dtype = torch.promote_types(series.dtype, torch.float32)
    return z.movedim(1, z.dim() - 1), SeriesStatistics(*(t.to(dtype).unsqueeze(1) for t in (mean, 1 / inverse)))


def _invert(
    series: Tensor, statistics: SeriesStatistics, weight: Tensor | None, bias: Tensor | None, features: int, eps: float
) -> Tensor:
    x, expected = _planes(series, features, eps), (series.shape[0], 1, features)
    if not torch.jit.is_tracing() and [getattr(part, "shape", None) for part in statistics] != [expected] * 2:
        raise ArgumentError(f"statistics must be the two {expected} tensors that forward gave for this batch")
    mean, spread = (part.squeeze(1) for part in statistics)
    if weight is not None:
        spread = spread / (weight.to(spread.dtype) + eps**2)
    # A forecast in half precision, as under autocast, could not hold the series' level.
    dtype = torch.promote_types(series.dtype, mean.dtype)
    y = extend.apply_pooling(x, Pooling(0.0 if bias is None else bias, spread, mean), out_dtype=dtype)
    return y.movedim(1, y.dim() - 1)


# They read shapes, so torch.fx must record each as one call.
torch.fx.wrap("_normalize")
torch.fx.wrap("_invert")


class RevIN(nn.Module):
    """Normalizes each series over time, and puts its level and scale back on a forecast. Kim et al., 2022.

    The layer keeps nothing between the two calls. It has the authors' state dict.

    Args:
        num_features: C, for input of shape (N, T, C).
        eps: Added to the variance.
        affine: Whether to learn a weight and a bias for each channel.
        device: Where to create the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> revin, history = normkit.RevIN(7), torch.randn(32, 96, 7)
        >>> z, statistics = revin(history)
        >>> forecast = revin.invert(z[:, -24:], statistics)
    """

    affine_weight: nn.Parameter | None
    affine_bias: nn.Parameter | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        extend.check_integer("num_features", num_features)
        self.num_features, self.eps, self.affine = num_features, eps, affine
        for name in ("affine_weight", "affine_bias"):
            values = torch.empty(num_features, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.constant_(parameter, name == "affine_weight")

    def forward(self, input: Tensor, mask: Tensor | None = None) -> tuple[Tensor, SeriesStatistics]:
        """The normalized series and their statistics. Steps where `mask`, (N, T), is False stay out, and give 0."""
        return _normalize(input, mask, self.affine_weight, self.affine_bias, self.num_features, self.eps)

    def invert(self, input: Tensor, statistics: SeriesStatistics) -> Tensor:
        """Undo `forward` on a series of any length, with the statistics that it returned. At least in float32."""
        return _invert(input, statistics, self.affine_weight, self.affine_bias, self.num_features, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"
