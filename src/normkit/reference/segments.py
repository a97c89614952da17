"""The moments of segments: sets of rows, which an index names. No value is read on the host."""

import torch
from torch import Tensor

from normkit.reference.moments import Moments, widened


def centre_segments(x: Tensor, index: Tensor, segments: int, groups: int) -> tuple[Tensor, Moments]:
    """As `moments.centre`: x centred, as (rows, groups, channels of a group), and (segments, groups) moments."""

    def sums(rows: Tensor) -> Tensor:
        totals = rows.new_zeros(segments, groups)
        return totals.scatter_add(0, index.unsqueeze(1).expand(-1, groups), rows.sum(2))

    def average(rows: Tensor) -> Tensor:
        return sums(rows) / count.clamp_min(1)

    def by_row(table: Tensor) -> Tensor:
        return table.index_select(0, index).unsqueeze(2)

    x = widened(x).unflatten(1, (groups, x.shape[1] // groups))
    rows = index.new_zeros(segments).scatter_add(0, index, torch.ones_like(index))  # float32 stops counting at 2²⁴
    count = (rows * x.shape[2]).to(x.dtype).unsqueeze(1).expand(-1, groups)
    pivot = sums(x.detach() / by_row(count))
    offsets = x - by_row(pivot)
    remainder = average(offsets)
    centred = offsets - by_row(remainder)
    return centred, Moments(count, pivot + remainder, average(centred.square()))
