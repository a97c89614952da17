"""Measuring what a norm takes its statistics from."""

import math

import torch
from torch import Tensor

from normkit.diagnosis.observation.records import Lineage, NormInput, NormVisit, Outlier
from normkit.internals import InstanceNormBase, unbatched_rank
from normkit.reference.moments import widened
from normkit.statistics.pooling import planes_of

_ROWS = 1024  # that are looked at
_FEWEST_CHANNELS = 8  # for their median to say what is usual


def is_rowwise(visit: NormVisit, x: Tensor) -> bool:
    """A norm of no known method counts if its weight lies along the last axis, and cannot lie along axis 1."""
    if visit.method in (None, "custom", "l2") and not visit.statistics and visit.gain is not None:
        return visit.gain.shape == x.shape[-1:] and (x.dim() == 2 or x.shape[-1:] != x.shape[1:2])
    return visit.method in ("layer", "rms", "channel")


def measure(visit: NormVisit, x: Tensor, mask: Tensor | None, lineage: Lineage) -> NormInput:
    module = visit.found.module
    if isinstance(module, InstanceNormBase) and x.dim() == unbatched_rank(module):
        x, mask = x[None], None if mask is None else mask[None]
    seen = NormInput(tuple(x.shape), lineage, mask is not None)
    if is_rowwise(visit, x):
        _measure_rows(visit, x, seen)
    elif x.dim() > 1 and (mask is None or mask.shape == (len(x), *x.shape[2:])):
        _measure_planes(visit, x, mask, seen)
    return seen


def nonzero_median(values: Tensor) -> float | None:
    """Exact zeros are padding, or the work of a ReLU."""
    values = values[values != 0]
    return float(values.median()) if len(values) else None


def _measure_rows(visit: NormVisit, x: Tensor, seen: NormInput) -> None:
    shape = getattr(visit.found.norm, "normalized_shape", None) or x.shape[-1:]
    if visit.method == "channel" and x.dim() > 1:
        x, shape = x.movedim(1, -1), x.shape[1:2]
    elif not isinstance(shape, (tuple, list)) or x.shape[-len(shape) :] != tuple(shape):
        return
    every_row = x.reshape(-1, math.prod(shape))
    rows = widened(every_row[torch.linspace(0, len(every_row) - 1, min(len(every_row), _ROWS)).long()])
    is_centred = visit.is_centred
    seen.variance = nonzero_median(rows.var(1, correction=0) if is_centred else rows.square().mean(1))

    sizes = rows[rows.any(1)].abs()
    if len(shape) == 1 and len(sizes) and shape[0] >= _FEWEST_CHANNELS:
        peaks, usual, median = every_row.abs().amax(0), sizes.median(0).values, nonzero_median(sizes) or math.nan
        peak, channel = float(peaks.max()), int(peaks.argmax())
        if math.isfinite(peak):
            seen.outlier = Outlier(channel, shape[0], peak, peak / median, float(usual[channel]) / median)


def _measure_planes(visit: NormVisit, x: Tensor, mask: Tensor | None, seen: NormInput) -> None:
    groups = getattr(visit.found.norm, "num_groups", None)
    if visit.method == "group" and isinstance(groups, int) and x.shape[1] % groups == 0 and mask is None:
        seen.variance = nonzero_median(widened(x).reshape(len(x), groups, -1).var(2, correction=0))
    elif visit.method == "instance" and x.dim() > 2:
        planes = planes_of(x, mask, per_instance=True)
        within = planes._replace(mean=torch.zeros_like(planes.mean)).pool(0).variance  # which is what it tracks
        seen.moments, seen.variance = planes.pool(0)._replace(variance=within), nonzero_median(planes.variance)
    elif visit.method == "batch" or visit.statistics:
        seen.moments = planes_of(x, mask, per_instance=False)
        seen.variance = nonzero_median(seen.moments.variance)
    if seen.moments is not None and [buffer.numel() for buffer in visit.statistics] != [x.shape[1]] * 2:
        seen.moments = None
