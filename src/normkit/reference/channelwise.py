"""Batch, Instance and Group Norm: statistics over space and more, with a weight for each channel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normkit.reference.activation import FORMULAS
from normkit.reference.layout import in_layout, is_interleaved, per_channel
from normkit.reference.moments import Moments, centre, inverse_root, widened


class Channelwise(NamedTuple):
    across_samples: bool
    groups: int  # 0: each channel on its own
    eps: float
    act: str
    slope: float


def normalize(
    options: Channelwise,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    skip: Tensor | None,
    mask: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
) -> tuple[Tensor, Moments | None]:
    """The output, and the moments of `x` unless `mean` and `variance` are given to be used in their place."""
    if mean is not None and variance is not None:
        moments = None
        scale = inverse_root(widened(variance.detach()), options.eps)
        y = (unpadded(x, mask) - per_channel(mean.detach(), x)) * per_channel(scale, x)
    else:
        centred, moments = centre_groups(x, mask, options.across_samples, options.groups)
        y = (centred * moments.inverse_spread(options.eps)[:, :, None, None]).reshape(x.shape)
    if weight is not None:
        y = y * per_channel(weight, x)
    if bias is not None:
        y = y + per_channel(bias, x)
    return finish(y, x, skip, mask, options.act, options.slope), moments


def centre_groups(x: Tensor, mask: Tensor | None, across_samples: bool, groups: int = 0) -> tuple[Tensor, Moments]:
    """`x` centred, as (N, groups, channels of a group, positions), and its moments, as (N or 1, groups)."""
    samples, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    grouped = x.reshape(samples, groups or channels, channels // groups if groups else 1, positions)
    valid = None if mask is None else mask.reshape(samples, 1, 1, positions)
    centred, moments = centre(grouped, [0, 2, 3] if across_samples else [2, 3], valid)
    return centred, Moments(*[moment[:, :, 0, 0] for moment in moments])


def unpadded(x: Tensor, mask: Tensor | None) -> Tensor:
    return widened(x) if mask is None else torch.where(mask.unsqueeze(1), widened(x), 0.0)


def output_dtype(x: Tensor, addend: Tensor | None) -> torch.dtype:
    return x.dtype if addend is None else torch.promote_types(x.dtype, addend.dtype)


def finish(y: Tensor, x: Tensor, skip: Tensor | None, mask: Tensor | None, act: str, slope: float) -> Tensor:
    """`act(y + skip)`, zero outside the mask, in the layout of `x`."""
    if skip is not None:
        y = y + skip
    if mask is not None:
        y = torch.where(mask.unsqueeze(1), y, 0.0)  # every activation maps 0 to 0
    return in_layout(FORMULAS[act](y, slope).to(output_dtype(x, skip)), is_interleaved(x))
