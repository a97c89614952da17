"""Norms across the channels of each position: Local Response Norm and ChannelNorm."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.reference.layout import in_layout, is_interleaved, per_channel
from normkit.reference.moments import centre, widened


class LocalResponse(NamedTuple):
    size: int
    alpha: float
    beta: float
    k: float


class AcrossChannels(NamedTuple):
    eps: float


def local_response(options: LocalResponse, x: Tensor) -> tuple[Tensor]:
    values, channels = widened(x), x.shape[1]
    padding = [0, 0] * (x.dim() - 2) + [options.size // 2, (options.size - 1) // 2]
    squares = F.pad(values.square(), padding)
    window = squares.narrow(1, 0, channels)
    for offset in range(1, options.size):
        window = window + squares.narrow(1, offset, channels)
    window = torch.where(window == torch.inf, torch.nan, window)  # an overflow must not come out as a plausible zero
    y = values * (options.k + options.alpha / options.size * window).pow(-options.beta)
    return (in_layout(y.to(x.dtype), is_interleaved(x)),)


def channel_norm(options: AcrossChannels, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor]:
    centred, moments = centre(x, [1])
    y = centred * moments.inverse_spread(options.eps)
    if weight is not None:
        y = y * per_channel(weight, x)
    if bias is not None:
        y = y + per_channel(bias, x)
    return (in_layout(y.to(x.dtype), is_interleaved(x)),)
