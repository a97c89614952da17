"""The plan of a channelwise norm, or of a pass around a pooling rule. A norm takes three launches each way."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from normkit.backends.triton import pooling, running, sweeps
from normkit.backends.triton.operands import terms_of
from normkit.backends.triton.plan import Plan, TableTile, divided
from normkit.backends.triton.sizes import Divisor, ceil_div, power_of_two
from normkit.backends.triton.tuning import FEW_LANES, LOADS, SHORT_RUN, THREADS, TRANSACTION_BYTES, WARP, WARPS
from normkit.spec.families import PLANE_AFFINE, PLANE_MOMENTS, Family
from normkit.spec.layout import is_channels_last
from normkit.spec.operands import Extent
from normkit.spec.options import Channelwise

_FOR_EACH_PLANE = "dcentre", "dscale", "dshift", "dprelu"
_THROUGH_MOMENTS = "dx_factor", "dx_offset"


class _Layout(NamedTuple):
    """The data as runs of vectors, and the lanes that share one. `sweeps.py` explains the terms."""

    vector: int
    runs: int  # in a set
    length: int
    lanes: int
    window: int = 1
    straddles: bool = False


def _channels_last(channels: int, positions: int, vector: int, itemsize: int) -> _Layout:
    vector = math.gcd(vector, channels)
    side_by_side = power_of_two(channels // vector, min(WARP, TRANSACTION_BYTES // (vector * itemsize)))
    lanes = FEW_LANES if positions <= LOADS * FEW_LANES else min(WARP, THREADS // side_by_side)
    return _Layout(vector, channels // vector, positions, lanes)


def _planar(x: Tensor, samples: int, vector: int, resident_programs: int) -> _Layout:
    """Planes that are no shorter than a vector get one of four layouts, and so at most four variants of a kernel."""
    positions = math.prod(x.shape[2:])
    if positions >= vector and x.numel() % vector:  # the last vector would reach past the tensor
        return _Layout(1, x.shape[1], samples * positions, WARP, positions)
    if positions < vector:  # a vector would hold three planes
        vector = 1
    window = ceil_div(positions + vector - math.gcd(positions, vector), vector)
    length, are_many = samples * window, x.shape[0] // samples * x.shape[1] > resident_programs * WARPS
    is_short = length <= (SHORT_RUN if are_many else LOADS * FEW_LANES)
    straddles = vector > 1 and (positions % vector != 0 or is_short)  # which serves whole vectors too
    return _Layout(vector, x.shape[1], length, FEW_LANES if is_short else WARP, window, straddles)


class _Planner:
    def __init__(self, plan: Plan, family: Family, options: Channelwise) -> None:
        self.plan, self.family, self.options, self.tensors = plan, family, options, plan.tensors
        x = self.tensors["x"]
        self.sets, self.channels = x.shape[0] if options.per_sample else 1, x.shape[1]
        self.groups = options.groups or self.channels
        samples, positions = x.shape[0] // self.sets, math.prod(x.shape[2:])
        streamed = [name for name in self.tensors if family.table[name].extent is Extent.INPUT]
        vector, channels_last = plan.longest_vector("x"), is_channels_last(x) or positions == 1
        vector, runs, length, lanes, window, straddles = (
            _channels_last(self.channels, samples * positions, vector, x.itemsize)
            if channels_last
            else _planar(x, samples, vector, plan.resident_programs())
        )
        if "mask" in self.tensors and not (channels_last or straddles):
            streamed.append("mask")
        plan.access_in_vectors(streamed, vector)

        # With few runs, each is split into parts, so that every multiprocessor has work.
        strands = THREADS // lanes
        wanted_parts = 1 if lanes == FEW_LANES else max(1, plan.resident_programs() * strands // (self.sets * runs))
        self.parts, span = divided(length, LOADS * lanes, wanted_parts)
        self.programs = ceil_div(self.sets * runs * self.parts, strands)
        self.tile = sweeps.Tile(*map(tl.constexpr, (channels_last, straddles, LOADS, strands, lanes, vector)))
        self.sizes = sweeps.Sizes(
            self.sets, self.channels, Divisor(self.groups), Divisor(self.channels // self.groups), Divisor(self.parts)
        )
        self.runs = sweeps.Runs(Divisor(runs), length, min(span, length), samples, positions, Divisor(window))
        self.strides = sweeps.Strides(*map(self._stride, sweeps.Strides._fields))

        # By the parts that were wanted, which do not change with the length.
        self.by_plane, self.by_group, self.by_channel = (
            TableTile.for_entries(wanted_parts * each) for each in (1, self.channels // self.groups, self.sets)
        )

    def _stride(self, name: str) -> int:
        if name not in self.tensors:
            return self.groups
        inner_rank = 1 if self.family.table[name].extent is Extent.PLANES else self.tensors["x"].dim() - 1
        return sum(factor for _, factor in terms_of(self.tensors[name], (self.sets,), inner_rank))

    def _sweep(self, kernel: Any, reads: int, *constants: Any, **seen: Any) -> None:
        """`reads` is the number of tensors among which a thread's loads are shared."""
        loads = LOADS if reads == 1 else LOADS // 2
        if "mask" in self.tensors and self.tile.straddles.value:  # the mask then takes a register for each value
            loads //= 2
        tile = self.tile._replace(loads=tl.constexpr(loads))
        reals = self.options.eps, self.options.negative_slope
        arguments = self.strides, self.sizes, self.runs, reals, tile, self.options.act, *constants
        self.plan.launch(kernel, self.programs, *arguments, **seen)

    def _add_partial(self, rows: int) -> None:
        self.plan.add_table("partial", rows * self.sets * self.channels * self.parts)

    def _moments(self) -> None:
        plan, cells, momentum = self.plan, self.sets * self.groups, self.options.momentum
        plan.add_statistics(cells, torch.float64)
        self._add_partial(4)
        plan.launch(sweeps.moments, self.programs, self.sizes, self.runs, self.tile, only=("x", "mask", "partial"))

        is_tracked = "running_mean" in self.tensors
        proposes = is_tracked and self.sets == 1
        if proposes:
            plan.add_table("proposed", 2 * self.channels)
        arguments = cells, self.channels // self.groups * self.parts, momentum if proposes else None, self.by_group
        seen = "partial", "statistics", *(running.BUFFERS if proposes else ())
        plan.launch(pooling.merge_moments, self.by_group.programs(cells), *arguments, only=seen)
        if is_tracked and not proposes:
            running.plan_average(plan, "statistics", self.sets, self.channels, momentum)

    def forward(self) -> None:
        if not self.options.fixed and self.family is not PLANE_AFFINE:
            self._moments()
        elif "mean" in self.tensors and "statistics" in self.tensors:
            cells, table = self.sets * self.channels, TableTile.for_entries(1)
            arguments, seen = (cells, Divisor(self.channels), table), ("mean", "variance", "statistics")
            self.plan.launch(pooling.adopt_moments, table.programs(cells), *arguments, only=seen)
        if self.family is not PLANE_MOMENTS:
            unused = "partial", "set_sums", "moments", *(["statistics"] if "mean" in self.tensors else [])
            self._sweep(sweeps.apply, 1 + ("skip" in self.tensors), without=unused)

    def backward(self) -> None:
        plan, tensors, cells, eps = self.plan, self.tensors, self.sets * self.groups, self.options.eps
        through_moments = "dx" in tensors and self.family is not PLANE_AFFINE and not self.options.fixed
        has_parameters = "dweight" in tensors or "dbias" in tensors
        has_planes = any(name in tensors for name in _FOR_EACH_PLANE)
        if through_moments or has_parameters or has_planes:
            self._add_partial(2 + ("dprelu" in tensors))
            self._sweep(sweeps.gradient_sums, 2, self.options.x_is_output, without=("dx", "dskip", *_THROUGH_MOMENTS))
        streamed = "x", "dy", "skip", "mask", "dx", "dskip"
        if through_moments or has_parameters:
            for name in _THROUGH_MOMENTS if through_moments else ():
                plan.add_table(name, cells, torch.float64)
            by_group = self.by_group.programs(cells) if through_moments else 0
            programs = by_group + (self.by_channel.programs(self.channels) if has_parameters else 0)
            arguments = self.strides, self.sizes, eps, by_group, self.by_group, self.by_channel
            plan.launch(pooling.differentiate_pooling, programs, *arguments, without=streamed)
        if has_planes:
            programs = self.by_plane.programs(self.sets * self.channels)
            sizes = self.strides, self.sizes, Divisor(self.channels)
            plan.launch(pooling.plane_gradients, programs, *sizes, eps, self.by_plane, without=streamed)
        if "dx" in tensors or "dskip" in tensors:
            unused = "partial", "dweight", "dbias", *_FOR_EACH_PLANE
            self._sweep(sweeps.input_gradient, 2, self.options.x_is_output, without=unused)


def plan_planes(plan: Plan, family: Family, options: Channelwise) -> None:
    planner = _Planner(plan, family, options)
    (planner.backward if "dy" in plan.tensors else planner.forward)()
