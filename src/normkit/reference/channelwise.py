"""Batch, Instance and Group Norm, and the two passes around a pooling rule."""

import math

import torch
from torch import Tensor

from normkit.reference.fusion import epilogue
from normkit.reference.moments import Moments, centre, inverse_root, widened
from normkit.reference.segments import centre_segments
from normkit.spec.families import CHANNELWISE, PLANE_AFFINE
from normkit.spec.layout import per_channel
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Channelwise
from normkit.spec.shapes import input_of


def normalize(options: Channelwise, operands: Operands) -> Results:
    x, results = input_of(operands), {}
    weight, bias, mask, mean, variance = map(operands.get, ("weight", "bias", "mask", "mean", "variance"))
    if mean is not None and variance is not None:
        inverse_spread = inverse_root(widened(variance.detach()), options.eps)
        y = (unpadded(x, mask) - per_channel(mean.detach(), x)) * per_channel(inverse_spread, x)
    else:
        centred, moments = _centre_groups(options, operands)
        y = (centred * _by_sample(moments.inverse_spread(options.eps), operands)[:, :, None, None]).reshape(x.shape)
        results["statistics"] = torch.stack(moments)
    if weight is not None:
        y = y * per_channel(weight, x)
    if bias is not None:
        y = y + per_channel(bias, x)
    return {"y": epilogue(CHANNELWISE, options, operands, y), **results}


def plane_moments(options: Channelwise, operands: Operands) -> Results:
    return {"statistics": torch.stack(_centre_groups(options, operands)[1])}


def plane_affine(options: Channelwise, operands: Operands) -> Results:
    x = input_of(operands)
    values = unpadded(x, operands.get("mask"))
    centre, scale, shift = (
        None if table is None else per_channel(_by_sample(table, operands), x)
        for table in map(operands.get, ("centre", "scale", "shift"))
    )
    centred = values if centre is None else values - centre
    return {"y": epilogue(PLANE_AFFINE, options, {**operands, "scale": scale, "shift": shift}, centred)}


def _by_sample(table: Tensor, operands: Operands) -> Tensor:
    """From a row for each set, to one that broadcasts against the samples."""
    index = operands.get("segments")
    return table if index is None else table.index_select(0, index)


def _centre_groups(options: Channelwise, operands: Operands) -> tuple[Tensor, Moments]:
    """`x` centred, as (N, groups, channels of a group, positions), and its moments, as (sets, groups)."""
    x, mask, index = input_of(operands), operands.get("mask"), operands.get("segments")
    if index is not None:
        centred, moments = centre_segments(x, index, options.num_segments, options.groups or x.shape[1])
        return centred.unsqueeze(3), moments
    samples, channels, positions, groups = x.shape[0], x.shape[1], math.prod(x.shape[2:]), options.groups
    grouped = x.reshape(samples, groups or channels, channels // groups if groups else 1, positions)
    valid = None if mask is None else mask.reshape(samples, 1, 1, positions)
    centred, moments = centre(grouped, [2, 3] if options.per_sample else [0, 2, 3], valid)
    return centred, Moments(*[moment[:, :, 0, 0] for moment in moments])


def unpadded(x: Tensor, mask: Tensor | None) -> Tensor:
    return widened(x) if mask is None else torch.where(mask.unsqueeze(1), widened(x), 0.0)
