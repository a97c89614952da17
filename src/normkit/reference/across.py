"""Norms across the channels of each position: Local Response Norm, ChannelNorm and its cumulative form."""

import torch
import torch.nn.functional as F

from normkit.reference.fusion import epilogue
from normkit.reference.moments import centre, inverse_root, widened
from normkit.reference.rowwise import divided, with_parameters
from normkit.spec.families import CHANNEL_NORM, CUMULATIVE
from normkit.spec.layout import in_layout, is_channels_last, per_channel
from normkit.spec.operands import Operands, Results
from normkit.spec.options import LocalResponse, Rowwise
from normkit.spec.shapes import input_of


def local_response(options: LocalResponse, operands: Operands) -> Results:
    x = input_of(operands)
    values, channels = widened(x), x.shape[1]
    padding = [0, 0] * (x.dim() - 2) + [options.size // 2, (options.size - 1) // 2]
    squares = F.pad(values.square(), padding)
    window = squares.narrow(1, 0, channels)
    for offset in range(1, options.size):
        window = window + squares.narrow(1, offset, channels)
    window = torch.where(window == torch.inf, torch.nan, window)  # an overflow must not come out as a plausible zero
    y = values * (options.k + options.alpha / options.size * window).pow(-options.beta)
    return {"y": in_layout(y.to(x.dtype), is_channels_last(x))}


def channel_norm(options: Rowwise, operands: Operands) -> Results:
    x = input_of(operands)
    weight, bias = (None if t is None else per_channel(t, x) for t in (operands.get("weight"), operands.get("bias")))
    weighted = with_parameters(options, divided(options, x, [1]), weight, bias)
    return {"y": epilogue(CHANNEL_NORM, options, operands, weighted)}


def cumulative(options: Rowwise, operands: Operands) -> Results:
    """Frame is merged with frame by Welford's update, whose terms never cancel."""
    x, state = input_of(operands), operands["state"]
    assert state is not None
    centred, frames = centre(x, [1])
    # What the rounding of each frame's mean lost is not lost to the sum.
    lost = (widened(x) - frames.mean - centred).mean(1, keepdim=True).detach()
    count, mean, variance = (moment.to(state.dtype) for moment in frames)
    seen, seen_mean, seen_variance = state[:, :, None, None]
    pivot = torch.where(seen > 0, seen_mean, mean[..., :1].detach())
    counts, offsets = seen.detach() + count.cumsum(2), mean - pivot + lost
    means = (count * offsets).cumsum(2) / counts
    news = offsets - F.pad(means, (1, 0))[..., :-1]
    squares = (count * (variance + (counts - count) / counts * news.square())).cumsum(2)
    variances = (seen * seen_variance + squares) / counts
    y = (centred + (offsets - means).to(centred.dtype)) * inverse_root(variances, options.eps).to(centred.dtype)
    weight, bias = (None if t is None else per_channel(t, x) for t in (operands.get("weight"), operands.get("bias")))
    y = epilogue(CUMULATIVE, options, operands, with_parameters(options, y, weight, bias))
    return {"y": y, "next_state": torch.stack([counts, pivot + means, variances])[:, :, 0, -1].clone()}
