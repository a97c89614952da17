"""The plan of a rowwise norm, or of ChannelNorm on planar input: its tiles and its launches."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from normkit.kernels.gpu import rows
from normkit.kernels.gpu.launch import Device, power_of_two, warps_for
from normkit.kernels.gpu.operands import ByName, span_of, terms_of
from normkit.kernels.gpu.tuning import LONGEST_ROW_BYTES, MOST_STEPS, ROWWISE_PROGRAMS, TILE
from normkit.spec.families import Family
from normkit.spec.layout import channels_to_end
from normkit.spec.operands import Extent
from normkit.spec.options import Rowwise

_ROUNDINGS = {None: None, torch.float32: None, torch.bfloat16: "bfloat16", torch.float16: "float16"}
_STEPPED = Extent.INPUT, Extent.BROADCAST


class RowwisePlan:
    def __init__(self, family: Family, options: Rowwise, tensors: Mapping[str, Tensor]) -> None:
        stepped = {name: tensor for name, tensor in tensors.items() if family.table[name].extent in _STEPPED}
        if not family.by_rows:  # each position's channels are a row, whose values lie apart
            ones = {name: (None,) * (tensors["x"].dim() - tensor.dim()) for name, tensor in stepped.items()}
            stepped = {name: channels_to_end(tensor[ones[name]]) for name, tensor in stepped.items()}
        x, rank = stepped["x"], len(options.normalized_shape)
        outer, self.features = x.shape[:-rank], math.prod(options.normalized_shape)
        count, width = math.prod(outer), self.features // options.groups
        self.device, self.sizes = Device(x.device), (count, options.groups, width)
        self.reals = float(options.eps), float(options.negative_slope)
        steps = {name: 1 if family.by_rows else tensor.stride(-1) for name, tensor in stepped.items()}
        self.terms = ByName(**{name: (terms_of(tensor, outer, rank), steps[name]) for name, tensor in stepped.items()})
        gates = [None, options.gate_act if "gate" in tensors else None][:: -1 if options.gate_first else 1]
        constants = options.divisor, options.unit_offset, _ROUNDINGS[options.round_to], options.act, *gates
        self.constants = rows.Constants(*[value if value is None else tl.constexpr(value) for value in constants])

        spans = {
            row.name: span_of(tensors[row.name], count, self.features)
            for row in family.gradients.values()
            if row.name in tensors and row.extent is not Extent.INPUT
        }
        self.reduced = {name: span for name, span in spans.items() if span > 1 or name not in stepped}
        self.span = min(self.reduced.values(), default=count)

        # Each further sum that backward holds for a tile takes registers from the row.
        pressure = 2 if len(self.reduced) > 2 or "gate" in tensors else 1
        longest = LONGEST_ROW_BYTES // pressure
        self.fits = width * tensors.get("h", x).itemsize <= longest
        columns = power_of_two(width, longest if self.fits else TILE)
        self.tile = {"ROWS": power_of_two(self.span, max(1, TILE // pressure // columns)), "COLUMNS": columns}
        self.warps, self.strips = warps_for(self.tile["ROWS"] * columns), options.groups * cdiv(width, columns)

    def forward(self, tensors: Mapping[str, Tensor]) -> None:
        count, groups, _ = self.sizes
        arguments = ByName(**tensors), self.terms, self.sizes, self.reals, self.constants
        if not self.fits:
            self.device.launch(
                rows.wide_statistics, count * groups, *arguments, self.tile["COLUMNS"], num_warps=self.warps
            )
        programs = cdiv(count, self.tile["ROWS"]) * self.strips
        self.device.launch(rows.forward, programs, *arguments, self.fits, **self.tile, num_warps=self.warps)

    def backward(self, tensors: Mapping[str, Tensor]) -> None:
        (count, groups, _), launch, statistics = self.sizes, self.device.launch, tensors["statistics"]
        segments, tiles = count // self.span, cdiv(self.span, self.tile["ROWS"])
        wanted_parts = cdiv(ROWWISE_PROGRAMS * self.device.processors, self.strips * segments)
        steps = min(MOST_STEPS, cdiv(tiles, wanted_parts))
        parts = cdiv(tiles, steps)
        partial = {name: statistics.new_empty((segments * parts, self.features)) for name in self.reduced}
        at = ByName(**{name: tensor for name, tensor in tensors.items() if name not in partial})

        row_sums = None if self.fits else statistics.new_empty((2, groups, count))
        scalars = self.sizes, self.reals
        if not self.fits:
            wide = row_sums, *scalars, self.constants, self.tile["COLUMNS"]
            launch(rows.wide_sums, count * groups, at, self.terms, *wide, num_warps=self.warps)
        arguments = at, self.terms, ByName(**partial), row_sums, *scalars, self.span, parts, steps, self.constants
        launch(rows.backward, segments * parts * self.strips, *arguments, **self.tile, num_warps=self.warps)

        by_span = defaultdict(list)
        for name, span in self.reduced.items():
            by_span[span].append(name)
        for span, names in by_span.items():
            added = span // self.span * parts
            block = power_of_two(added, 64)
            columns = power_of_two(self.features, TILE // block)
            pairs = (tuple(table[name] for name in names) for table in (partial, tensors))
            launch(
                rows.add_up, count // span * cdiv(self.features, columns), *pairs, added, self.features, block, columns
            )
