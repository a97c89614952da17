"""Reversible Instance Norm."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import extend
from normkit.extend import ArgumentError, Pooling

Channels = int | slice | Sequence[int] | None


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
    x = planes = _planes(series, features, eps)
    if isinstance(mask, Tensor) and mask.dim() == series.dim():  # each channel becomes a sample with a mask of its own
        if not torch.jit.is_tracing() and mask.shape not in (series.shape, (*series.shape[:-1], 1)):
            raise ArgumentError(f"a mask for each value must have shape {tuple(series.shape)}, got {tuple(mask.shape)}")
        planes = x.flatten(0, 1).unsqueeze(1)
        mask = extend.channels_to_front(mask.expand_as(series), series).flatten(0, 1)
    _, mean, variance = (part.reshape(x.shape[:2]) for part in extend.plane_moments(planes.detach(), mask))
    inverse = extend.inverse_root(variance, eps)
    pooling = Pooling(mean, inverse).affine(weight, bias)
    if planes is not x:
        tables = [part.expand_as(mean).reshape(-1, 1) if isinstance(part, Tensor) else part for part in pooling[:3]]
        pooling = Pooling(tables[0], tables[1], tables[2])
    z = extend.apply_pooling(planes, pooling, mask=mask).view_as(x)
    dtype = torch.promote_types(series.dtype, torch.float32)
    return z.movedim(1, z.dim() - 1), SeriesStatistics(*(t.to(dtype).unsqueeze(1) for t in (mean, 1 / inverse)))


def _chosen(channels: Channels, features: int) -> list[int] | None:
    if channels is None or isinstance(channels, slice):
        return channels and [*range(features)[channels]]
    chosen = [channels] if isinstance(channels, int) else [*map(operator.index, channels)]
    if not all(-features <= channel < features for channel in chosen):
        raise ArgumentError(f"channels must be among the layer's {features}, got {chosen}")
    return chosen


def _invert(
    series: Tensor,
    statistics: SeriesStatistics,
    weight: Tensor | None,
    bias: Tensor | None,
    features: int,
    eps: float,
    channels: Channels = None,
) -> Tensor:
    chosen = _chosen(channels, features)
    x = _planes(series, features if chosen is None else len(chosen), eps)
    expected = series.shape[0], 1, features
    if not torch.jit.is_tracing() and [getattr(part, "shape", None) for part in statistics] != [expected] * 2:
        raise ArgumentError(f"statistics must be the two {expected} tensors that forward gave for this batch")
    if chosen is not None:
        statistics = SeriesStatistics(*(part[..., chosen] for part in statistics))
        weight, bias = (None if tensor is None else tensor[chosen] for tensor in (weight, bias))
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
        """The normalized series and their statistics. Where `mask`, (N, T) or (N, T, C), is False, z is 0."""
        return _normalize(input, mask, self.affine_weight, self.affine_bias, self.num_features, self.eps)

    def invert(self, input: Tensor, statistics: SeriesStatistics, channels: Channels = None) -> Tensor:
        """Undo `forward` on a series of any length, which holds all channels or those named. At least in float32."""
        return _invert(input, statistics, self.affine_weight, self.affine_bias, self.num_features, self.eps, channels)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"
