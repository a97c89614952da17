"""Plans for the channelwise norms: which steps run, on which tensors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.kernels.cpu import interleaved, planar, pooling
from normkit.kernels.cpu.activation import CODES
from normkit.kernels.cpu.launch import Launch, dtype_of, zeroed_scratch
from normkit.kernels.cpu.pages import is_large, prefer_huge_pages
from normkit.kernels.cpu.running import update
from normkit.kernels.cpu.schedule import RECORD, Schedule, Step
from normkit.kernels.cpu.totals import ParameterGradients
from normkit.kernels.shapes import ChannelShape, all_contiguous, allocator, contiguous
from normkit.reference.channelwise import Channelwise, output_dtype
from normkit.reference.running import Running

_MERGE, _ADOPT, _COEFFICIENTS, _DIFFERENTIATE, _EXPORT, _IMPORT = (
    Step(kernel, sweeps=False)
    for kernel in (
        pooling.merge_moments,
        pooling.adopt_moments,
        pooling.coefficients,
        pooling.differentiate_pooling,
        pooling.export_sums,
        pooling.import_slopes,
    )
)
_Y, _DSKIP = map(RECORD.pointers.index, ("y", "dskip"))


class _Steps:
    """What both kinds of plan share: the schedule, the steps for the layout, and the call."""

    def __init__(self, options: Channelwise, x: Tensor, skip: Tensor | None, mask: Tensor | None) -> None:
        self.shape = shape = ChannelShape(x)
        groups = options.groups or shape.channels
        self.schedule = Schedule(shape, options.across_samples, groups, masked=mask is not None)
        self.empty_statistics = allocator(x, torch.float64, 3, 1 if options.across_samples else shape.samples, groups)
        self.y_dtype, self._is_large = output_dtype(x, skip), is_large(x)
        layout = interleaved if shape.interleaved else planar
        self._moments, self._apply, self._sums, self._dx = (
            Step(kernel, sweeps=True)
            for kernel in (layout.moments, layout.apply, layout.gradient_sums, layout.input_gradient)
        )
        self.values = {"eps": options.eps, "slope": options.slope, "parameter_stride": 0}
        self.variant: dict[str, torch.dtype | int | None] = {
            **dict.fromkeys(("statistics", "sums", "totals"), torch.float64),
            "x": x.dtype,
            "skip": dtype_of(skip),
            "mask": dtype_of(mask),
            "y": self.y_dtype,
            "act": CODES[options.act],
        }

    def _plan(self, steps: Sequence[Step], **changes: torch.dtype | int | None) -> list[Launch]:
        return self.schedule.launches(steps, self.variant | changes, self.values)

    def _run(self, launches: list[Launch], *tensors: Tensor | None, totals: int = 0) -> None:
        """The tensors are in the order of `RECORD`."""
        if self._is_large:
            prefer_huge_pages(tensors[_Y], tensors[_DSKIP])
        _owner, scratch = zeroed_scratch(self.schedule.scratch_bytes)
        pointers = RECORD.pack_pointers(*[0 if t is None else t.data_ptr() for t in tensors], totals, scratch)
        for launch in launches:
            launch(pointers)


class ChannelwisePlan(_Steps):
    """Batch, Instance and Group Norm, with the pooling in compiled code."""

    def __init__(
        self,
        options: Channelwise,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        skip: Tensor | None,
        mask: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
    ) -> None:
        super().__init__(options, x, skip, mask)
        self.act, self.training = options.act, mean is None
        self.is_dense = all_contiguous(weight, bias, mask, mean, variance)
        self.variant.update(weight=dtype_of(weight), bias=dtype_of(bias), training=self.training)
        self.variant.update(mean=dtype_of(mean), variance=dtype_of(variance))
        self._backward: dict[object, tuple[list[Launch], ParameterGradients, int | None]] = {}

    @functools.cached_property
    def _forward(self) -> list[Launch]:
        return self._plan([*([self._moments, _MERGE] if self.training else [_ADOPT]), _COEFFICIENTS, self._apply])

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
        if not self.is_dense:
            weight, bias, mask, mean, variance = contiguous(weight, bias, mask, mean, variance)
        y, statistics = self.shape.empty(x, self.y_dtype), self.empty_statistics()
        self._run(self._forward, x, weight, bias, skip, mask, mean, variance, statistics, y, None, None, None, None)
        if running is not None:
            update(running, statistics)
        return y, statistics

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        statistics: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        skip: Tensor | None,
        mask: Tensor | None,
        *_: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        launches, gradients, keeper = self._backward.get((needs, dy.dtype)) or self._plan_backward(needs, dy.dtype)
        shape = self.shape
        x, skip, dy = shape.dense(x), shape.dense(skip), shape.dense(dy)
        if not self.is_dense:
            weight, bias, mask = contiguous(weight, bias, mask)
        dx = shape.empty(x, x.dtype) if needs[0] else None
        dskip = shape.empty(x, skip.dtype) if skip is not None and needs[3] else None
        gated = None if keeper is None else (dx, dskip)[keeper]
        _owner, totals = zeroed_scratch(gradients.bytes)
        tensors = x, weight, bias, skip, mask, None, None, statistics, dx, dy, dskip, gated, None
        self._run(launches, *tensors, totals=totals)
        return dx, *gradients.collect(totals, weight, bias), dskip, None, None, None

    def _plan_backward(
        self, needs: Sequence[bool], dy: torch.dtype
    ) -> tuple[list[Launch], ParameterGradients, int | None]:
        dx, dskip = self.variant["x"] if needs[0] else None, self.variant["skip"] if needs[3] else None
        sums = needs[1] or needs[2] or (needs[0] and self.training)

        # The first pass can leave dz = dy·act′(z) for the second, in dskip or dx, if that rounds nothing. The second
        # then reads one tensor in place of two, or saves an exponential.
        keeper = None
        if sums and dskip is not None:
            keeper = (
                1 if dskip == torch.float32 or (dskip == dy and self.act in ("identity", "relu", "relu6")) else None
            )
        elif sums and dx == torch.float32 and self.act in ("silu", "gelu", "gelu_tanh"):
            keeper = 0

        steps = [_COEFFICIENTS, *([self._sums, _DIFFERENTIATE] if sums else [])]
        if dx is not None or dskip is not None:
            steps.append(self._dx)
        gated = None if keeper is None else (dx, dskip)[keeper]
        planned = self._backward[needs, dy] = (
            self._plan(steps, y=dx, dy=dy, dskip=dskip, gated=gated),
            ParameterGradients(self.shape.channels, self.schedule.workers, self.variant, needs[1], needs[2]),
            keeper,
        )
        return planned


class PlanesPlan(_Steps):
    """The four passes of a channelwise norm, one at a time, for a pooling rule that runs in torch between them.

    An `affine` is centre, scale and shift; `slopes` are the slope and offset of dx. Each is a contiguous float64
    stack of (sets, channels) tables.
    """

    def __init__(self, options: Channelwise, x: Tensor, skip: Tensor | None, mask: Tensor | None) -> None:
        super().__init__(options, x, skip, mask)
        # A given affine map is an eval-mode norm with variance 1 and a weight and bias for each plane.
        self.values.update(eps=0.0, parameter_stride=self.shape.channels)
        self.variant.update(dict.fromkeys(("weight", "bias", "mean"), torch.float64))
        self.variant.update(variance=None, gated=None, training=True)
        self._launches: dict[object, list[Launch]] = {}

    def _pass(
        self,
        steps: tuple[Step, ...],
        x: Tensor,
        skip: Tensor | None,
        mask: Tensor | None,
        affine: Sequence[Tensor | None],
        y: Tensor | None = None,
        dy: Tensor | None = None,
        dskip: Tensor | None = None,
        sums: Tensor | None = None,
    ) -> Tensor:
        key = (steps, dtype_of(y), dtype_of(dy), dtype_of(dskip))
        if key not in self._launches:
            self._launches[key] = self._plan(steps, y=key[1], dy=key[2], dskip=key[3])
        statistics = self.empty_statistics()
        centre, scale, shift = affine
        self._run(self._launches[key], x, scale, shift, skip, mask, centre, None, statistics, y, dy, dskip, None, sums)
        return statistics

    def moments(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self._pass((self._moments, _MERGE), x, None, mask, (None, None, None))

    def apply(self, x: Tensor, skip: Tensor | None, mask: Tensor | None, affine: Tensor) -> Tensor:
        y = self.shape.empty(x, self.y_dtype)
        self._pass((_ADOPT, _COEFFICIENTS, self._apply), x, skip, mask, affine.unbind(), y)
        return y

    def gradient_sums(self, dy: Tensor, x: Tensor, skip: Tensor | None, mask: Tensor | None, affine: Tensor) -> Tensor:
        """Σ dz and Σ dz·(x − centre)."""
        sums = affine.new_empty(2, *affine.shape[1:])
        self._pass((_ADOPT, _COEFFICIENTS, self._sums, _EXPORT), x, skip, mask, affine.unbind(), dy=dy, sums=sums)
        return sums

    def input_gradient(
        self, dy: Tensor, x: Tensor, skip: Tensor | None, mask: Tensor | None, affine: Tensor, slopes: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """dx = dz·scale + (x − centre)·slope + offset, and dskip = dz."""
        dx, dskip = self.shape.empty(x, x.dtype), None if skip is None else self.shape.empty(x, skip.dtype)
        self._pass((_ADOPT, _COEFFICIENTS, _IMPORT, self._dx), x, skip, mask, affine.unbind(), dx, dy, dskip, slopes)
        return dx, dskip
