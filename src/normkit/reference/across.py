"""Norms across the channels of each position: Local Response Norm and ChannelNorm."""

import torch
import torch.nn.functional as F

from normkit.reference.fusion import epilogue
from normkit.reference.moments import widened
from normkit.reference.rowwise import divided, with_parameters
from normkit.spec.families import CHANNEL_NORM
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
