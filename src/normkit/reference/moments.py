"""Count, mean and variance: how to take them from data, and how to combine them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """The statistics of sets of values, as three tensors of one shape. An empty set has zeros.

    Args:
        count: The number of values in each set. For planes, the shape is (N, C).
        mean: Their mean.
        variance: Their biased variance.

    Example:
        >>> planes = extend.plane_moments(torch.randn(2, 3, 8, 8))
        >>> planes.pool(0).mean.shape  # over the batch
        torch.Size([1, 3])
    """

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    variance: Tensor

    def pool(self, dim: int) -> "Moments":
        """The moments of the union of the sets along `dim`, which is kept with size 1."""
        count = self.count.sum(dim, keepdim=True)
        shares = self.count / count.clamp_min(1)

        def average(values: Tensor) -> Tensor:
            return (shares * values).sum(dim, keepdim=True)

        pivot = average(self.mean.detach())  # in two parts, as in `centre`
        mean = pivot + average(self.mean - pivot)
        offsets = self.mean - mean
        return Moments(count, mean, average(torch.addcmul(self.variance, offsets, offsets)))

    def unbiased_variance(self) -> Tensor:
        """The variance with Bessel's correction, as running statistics hold it."""
        return self.variance * (self.count / (self.count - 1).clamp_min(1))

    def inverse_spread(self, eps: float) -> Tensor:
        """1/√(variance + eps), but 0 for sets of one value or none, whose gradient is then exactly zero."""
        has_spread = self.count > 1
        return torch.where(has_spread, inverse_root(torch.where(has_spread, self.variance, 1.0), eps), 0.0)


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def centre(x: Tensor, dims: list[int], valid: Tensor | None = None) -> tuple[Tensor, Moments]:
    """`x` minus its mean over `dims`, and its moments there. Positions outside `valid` count as absent and give 0.

    The mean is subtracted in two parts, because its rounding error alone can exceed the spread of offset data.
    """

    def kept(values: Tensor) -> Tensor:
        return values if valid is None else torch.where(valid, values, 0.0)

    def average(values: Tensor) -> Tensor:
        return values.sum(dims, keepdim=True) / count.clamp_min(1)

    x = kept(widened(x))
    count = kept(torch.ones_like(x)).sum(dims, keepdim=True)
    pivot = (x.detach() / count.clamp_min(1)).sum(dims, keepdim=True)  # the plain sum could overflow
    offsets = kept(x - pivot)
    remainder = average(offsets)
    centred = kept(offsets - remainder)
    return centred, Moments(count, pivot + remainder, average(centred.square()))


def inverse_root(variance: Tensor, eps: float) -> Tensor:
    """1/√(variance + eps). A variance that overflowed gives NaN, where `torch.rsqrt` would give a plausible zero.

    Args:
        variance: A variance, or a mean square.
        eps: Added inside the root.

    Example:
        >>> extend.inverse_root(torch.tensor([4.0, torch.inf]), 0.0)
        tensor([0.5000, nan])
    """
    return torch.rsqrt(torch.where(variance == torch.inf, torch.nan, variance) + eps)
