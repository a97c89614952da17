"""Plans for the channelwise norms: three launches forward, and three backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from normkit.kernels.gpu import pooling, sweeps
from normkit.kernels.gpu.launch import Device, power_of_two, warps_for
from normkit.kernels.gpu.running import arguments
from normkit.kernels.gpu.tuning import CHANNELWISE_PROGRAMS, MOST_STEPS, TABLE_TILE, TILE, TILE_CHANNELS
from normkit.kernels.shapes import ChannelShape, contiguous
from normkit.reference.channelwise import Channelwise, output_dtype
from normkit.reference.running import Running


class _Launches:
    """What both kinds of plan share. `operands` are x, skip, mask, statistics, weight and bias."""

    def __init__(self, options: Channelwise, x: Tensor, skip: Tensor | None, parameter_stride: int) -> None:
        self.shape = shape = ChannelShape(x)
        self.device, self.y_dtype = Device(x.device), output_dtype(x, skip)
        self.sets = 1 if options.across_samples else shape.samples
        samples, channels, positions = shape.samples // self.sets, shape.channels, shape.positions
        if shape.interleaved:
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
        self.scalars = self.sizes, parameter_stride, float(options.eps), options.slope, options.act
        self.tile = {"INTERLEAVED": shape.interleaved, "CHANNELS": tile_channels, "POSITIONS": tile_positions}
        self.tile["num_warps"] = warps_for(tile_channels * tile_positions)

        entries = power_of_two(self.parts * group_size, TABLE_TILE)
        self.table_sizes = self.sets, self.groups, group_size, self.parts
        self.table_tile = {"CELLS": TABLE_TILE // entries, "ENTRIES": entries}
        self.table_programs = cdiv(self.sets * self.groups, self.table_tile["CELLS"])

    def _table(self, x: Tensor, *shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.float64)

    def moments(self, x: Tensor, mask: Tensor | None) -> Tensor:
        partial, statistics = (
            self._table(x, 3, self.sets, self.parts, x.shape[1]),
            self._table(x, 3, self.sets, self.groups),
        )
        self.device.launch(sweeps.moments, self.programs, x, mask, partial, self.sizes, **self.tile)
        self.device.launch(
            pooling.merge_moments, self.table_programs, partial, statistics, *self.table_sizes, **self.table_tile
        )
        return statistics

    def _adopted(self, mean: Tensor, variance: Tensor | None) -> Tensor:
        statistics, cells = self._table(mean, 3, self.sets, self.groups), mean.numel()
        self.device.launch(
            pooling.adopt_moments, cdiv(cells, TABLE_TILE), mean, variance, statistics, cells, TABLE_TILE
        )
        return statistics

    def _apply(self, operands: Sequence[Any], running: Running | None) -> Tensor:
        y = self.shape.empty(operands[0], self.y_dtype)
        self.device.launch(sweeps.apply, self.programs, *operands, y, *arguments(running), *self.scalars, **self.tile)
        return y

    def _partial_sums(self, operands: Sequence[Any], dy: Tensor) -> Tensor:
        partial = self._table(dy, 2, self.sets, self.parts, dy.shape[1])
        self.device.launch(sweeps.gradient_sums, self.programs, *operands, dy, partial, *self.scalars, **self.tile)
        return partial

    def _input_gradient(self, operands: Sequence[Any], dy: Tensor, slopes: Tensor | None, needs: Sequence[bool]) -> Any:
        x = operands[0]
        gradients = [self.shape.empty(x, t.dtype) if need else None for t, need in zip(operands, needs, strict=False)]
        if any(needs):
            self.device.launch(
                sweeps.input_gradient, self.programs, *operands, dy, slopes, *gradients, *self.scalars, **self.tile
            )
        return gradients


class ChannelwisePlan(_Launches):
    """Batch, Instance and Group Norm, with the pooling in a kernel."""

    def __init__(self, options: Channelwise, x: Tensor, weight: Any, bias: Any, skip: Any, *_: Any) -> None:
        super().__init__(options, x, skip, parameter_stride=0)

    def forward(
        self,
        for_backward: bool,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        skip: Tensor | None,
        mask: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        running: Running | None = None,
    ) -> tuple[Tensor, Tensor]:
        x, skip = self.shape.dense(x), self.shape.dense(skip)
        weight, bias, mask, mean, variance = contiguous(weight, bias, mask, mean, variance)
        statistics = self.moments(x, mask) if mean is None else self._adopted(mean, variance)
        return self._apply((x, skip, mask, statistics, weight, bias), running), statistics

    def backward(
        self, needs: Sequence[bool], dy: Tensor, statistics: Tensor, x: Tensor, *others: Any
    ) -> tuple[Tensor | None, ...]:
        weight, bias, skip, mask, mean, _ = others
        x, skip, dy = self.shape.dense(x), self.shape.dense(skip), self.shape.dense(dy)
        weight, bias, mask = contiguous(weight, bias, mask)
        operands, slopes = (x, skip, mask, statistics, weight, bias), self._table(x, 2, self.sets, self.groups)
        dweight, dbias = (t.new_empty(t.shape) if need else None for t, need in ((weight, needs[1]), (bias, needs[2])))
        if mean is None or needs[1] or needs[2]:
            rows = power_of_two(self.sets * self.parts, 64)
            programs = self.table_programs + cdiv(x.shape[1], TABLE_TILE // rows)
            tensors = self._partial_sums(operands, dy), statistics, weight, slopes, dweight, dbias
            tiles = {**self.table_tile, "CHANNELS": TABLE_TILE // rows, "ROWS": rows}
            self.device.launch(
                pooling.differentiate_pooling, programs, *tensors, *self.table_sizes, self.scalars[2], **tiles
            )
        dx, dskip = self._input_gradient(operands, dy, slopes if mean is None else None, (needs[0], needs[3]))
        return dx, dweight, dbias, dskip, None, None, None


class PlanesPlan(_Launches):
    """The passes one at a time, for a pooling rule. See the CPU backend's class of this name."""

    def __init__(self, options: Channelwise, x: Tensor, skip: Tensor | None, mask: Tensor | None) -> None:
        super().__init__(options._replace(eps=0.0), x, skip, parameter_stride=x.shape[1])

    def _operands(self, x: Tensor, skip: Tensor | None, mask: Tensor | None, affine: Tensor) -> tuple[Any, ...]:
        return x, skip, mask, self._adopted(affine[0], None), affine[1], affine[2]

    def apply(self, x: Tensor, skip: Tensor | None, mask: Tensor | None, affine: Tensor) -> Tensor:
        return self._apply(self._operands(x, skip, mask, affine), None)

    def gradient_sums(self, dy: Tensor, x: Tensor, skip: Tensor | None, mask: Tensor | None, affine: Tensor) -> Tensor:
        return self._partial_sums(self._operands(x, skip, mask, affine), dy).sum(2)

    def input_gradient(
        self, dy: Tensor, x: Tensor, skip: Tensor | None, mask: Tensor | None, affine: Tensor, slopes: Tensor
    ) -> Any:
        return self._input_gradient(self._operands(x, skip, mask, affine), dy, slopes, (True, skip is not None))
