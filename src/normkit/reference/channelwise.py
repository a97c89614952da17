"""Batch, Instance and Group Norm, and the two passes around a pooling rule."""

import math
from typing import Any

import torch
from torch import Tensor

from normkit.reference.fusion import epilogue
from normkit.reference.moments import Moments, centre, inverse_root, widened
from normkit.reference.segments import centre_segments
from normkit.spec.families import CHANNELWISE, PLANE_AFFINE, RECORDED
from normkit.spec.layout import per_channel
from normkit.spec.operands import ARGUMENTS, RULE_TABLES, Operands, Results
from normkit.spec.options import Channelwise, Recorded
from normkit.spec.shapes import input_of, output_dtype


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
    given = {row.name: operands.get(row.name) for row in RULE_TABLES}
    tables = {name: per_channel(_by_sample(table, operands), x) for name, table in given.items() if table is not None}
    centred = values - tables["centre"] if "centre" in tables else values
    return {"y": epilogue(PLANE_AFFINE, options, {**operands, **tables}, centred)}


def recorded(options: Recorded, operands: Any) -> Results:
    """It only ever follows a launch, whose `statistics` hold the values that the rule's tensors had then."""
    tensors = [operands[row.name] for row in ARGUMENTS if row.name in operands]
    sizes = [tensor.numel() for tensor in tensors]
    _, *values = operands["statistics"].split([options.tape.inputs - sum(sizes), *sizes])
    tensors = [old.view(t.shape) + (t - t.detach()).nan_to_num(0) for t, old in zip(tensors, values, strict=True)]
    passes = options.of_passes()
    moments = plane_moments(passes, operands | {"x": operands["x"].double()})["statistics"]
    passes = passes._replace(out_dtype=output_dtype(RECORDED, options, operands))
    return plane_affine(passes, operands | options.tape.tables(moments, *tensors))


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
