"""The plan of a channelwise norm, or of a pass around a pooling rule. A norm takes three launches each way."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from normkit.kernels.gpu import pooling, sweeps
from normkit.kernels.gpu.launch import Device, power_of_two, warps_for
from normkit.kernels.gpu.operands import ByName, terms_of
from normkit.kernels.gpu.tuning import CHANNELWISE_PROGRAMS, MOST_STEPS, TABLE_TILE, TILE, TILE_CHANNELS
from normkit.spec.families import PLANE_AFFINE, PLANE_MOMENTS, Family
from normkit.spec.layout import is_channels_last
from normkit.spec.operands import Extent
from normkit.spec.options import Channelwise

_FOR_EACH_PLANE = "dcentre", "dscale", "dshift", "dprelu"


class ChannelwisePlan:
    def __init__(self, family: Family, options: Channelwise, tensors: Mapping[str, Tensor]) -> None:
        x = tensors["x"]
        self.family, self.options, self.device = family, options, Device(x.device)
        self.sets = x.shape[0] if options.per_sample else 1
        samples, channels, positions = x.shape[0] // self.sets, x.shape[1], math.prod(x.shape[2:])
        channels_last = is_channels_last(x) or positions == 1
        if channels_last:
            samples, positions = 1, samples * positions
            tile_channels = power_of_two(channels, max(TILE_CHANNELS, TILE // power_of_two(positions, TILE)))
            tile_positions = power_of_two(positions, TILE // tile_channels)
        else:
            tile_positions = power_of_two(positions, TILE)
            tile_channels = power_of_two(channels, TILE // tile_positions)

        # With few planes, each is split into parts, so that every multiprocessor has work.
        units, all_steps = self.sets * cdiv(channels, tile_channels), samples * cdiv(positions, tile_positions)
        steps = min(MOST_STEPS, cdiv(all_steps, cdiv(CHANNELWISE_PROGRAMS * self.device.processors, units)))
        self.parts, self.groups = cdiv(all_steps, steps), options.groups or channels
        self.programs, group_size = units * self.parts, channels // self.groups
        self.sizes = samples, self.sets, channels, positions, group_size, self.parts, steps
        self.tile = {"CHANNELS_LAST": channels_last, "CHANNELS": tile_channels, "POSITIONS": tile_positions}
        self.tile["num_warps"] = warps_for(tile_channels * tile_positions)

        inner_ranks = {Extent.PLANES: 1, Extent.BROADCAST: x.dim() - 1}
        terms = {
            name: terms_of(tensor, (self.sets,), inner_ranks[family.table[name].extent])
            for name, tensor in tensors.items()
            if family.table[name].extent in inner_ranks
        }
        self.terms = ByName(**dict.fromkeys(("dx_factor", "dx_offset"), ((1, self.groups),)) | terms)
        self.scalars = self.terms, self.sizes, float(options.eps), float(options.negative_slope), options.act

        entries = power_of_two(self.parts * group_size, TABLE_TILE)
        self.table_sizes = self.sets, self.groups, group_size, self.parts
        self.table_tile = {"CELLS": TABLE_TILE // entries, "ENTRIES": entries}
        self.table_programs = cdiv(self.sets * self.groups, self.table_tile["CELLS"])

    def _table(self, x: Tensor, *shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.float64)

    def forward(self, tensors: Mapping[str, Tensor]) -> None:
        x, launch, statistics = tensors["x"], self.device.launch, tensors.get("statistics")
        if self.options.fixed:
            cells = self.sets * self.groups
            given = tensors["mean"], tensors["variance"], statistics, cells, self.groups
            launch(pooling.adopt_moments, cdiv(cells, TABLE_TILE), *given, TABLE_TILE)
        elif self.family is not PLANE_AFFINE:
            partial = self._table(x, 3, self.sets, self.parts, x.shape[1])
            launch(sweeps.moments, self.programs, x, tensors.get("mask"), partial, self.sizes, **self.tile)
            launch(
                pooling.merge_moments, self.table_programs, partial, statistics, *self.table_sizes, **self.table_tile
            )
        if self.family is not PLANE_MOMENTS:
            momentum = None if self.options.momentum is None else float(self.options.momentum)
            launch(sweeps.apply, self.programs, ByName(**tensors), momentum, *self.scalars, **self.tile)

    def backward(self, tensors: Mapping[str, Tensor]) -> None:
        x, launch, eps = tensors["x"], self.device.launch, float(self.options.eps)
        through_moments = "dx" in tensors and self.family is not PLANE_AFFINE and not self.options.fixed
        has_parameters = "dweight" in tensors or "dbias" in tensors
        has_planes = any(name in tensors for name in _FOR_EACH_PLANE)
        if through_moments:
            tensors = {
                **tensors,
                **{name: self._table(x, self.sets, self.groups) for name in ("dx_factor", "dx_offset")},
            }
        at: Any = ByName(**tensors)
        sweep = *self.scalars, self.options.x_is_output

        if through_moments or has_parameters or has_planes:
            partial = self._table(x, 2 + ("dprelu" in tensors), self.sets, self.parts, x.shape[1])
            launch(sweeps.gradient_sums, self.programs, at, partial, *sweep, **self.tile)
            tables = at, self.terms, partial, *self.table_sizes, eps
        if through_moments or has_parameters:
            rows = power_of_two(self.sets * self.parts, 64)
            programs = self.table_programs + cdiv(x.shape[1], TABLE_TILE // rows)
            launch(
                pooling.differentiate_pooling,
                programs,
                *tables,
                **self.table_tile,
                CHANNELS=TABLE_TILE // rows,
                ROWS=rows,
            )
        if has_planes:
            launch(pooling.plane_gradients, self.sets * cdiv(x.shape[1], TABLE_TILE), *tables, TABLE_TILE)
        if "dx" in tensors or "dskip" in tensors:
            launch(sweeps.input_gradient, self.programs, at, *sweep, **self.tile)
