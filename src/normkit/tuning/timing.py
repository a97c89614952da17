"""Timing a call on Triton beside torch's operators, and the sizes for which that speaks."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import torch

from normkit.backends.native import NATIVE
from normkit.backends.native.norms import planned
from normkit.backends.triton.tuned import Box
from normkit.ops.select import backend
from normkit.spec.operands import Results
from normkit.tuning.samples import Sample

_ROUNDS, _SAMPLE_SECONDS = 3, 5e-4
_LEAST_GAIN = 1.05  # less than this may be noise

# A measurement at the edge of the grid speaks for sizes and widths this many times beyond it.
_REACH = 4
# From this size on, time goes with the bytes moved, so the verdict holds until offsets need 64 bits.
_STREAMING_SIZE, _LARGEST_SIZE = 2**26, 2**30


def _as_torchs_layers(sample: Sample) -> Callable[[], Results]:
    """What `accelerate` would replace: torch's operators with their own derivatives, or else the formula."""
    if NATIVE.why_unsupported(sample.family, sample.options, sample.operands) is not None:
        return partial(sample.call, sample.options, sample.operands)
    call = planned(sample.family, sample.options, sample.operands, mend=lambda _family, _options, y, *_: y)
    return partial(call, sample.operands)


def _step(sample: Sample, mode: str, name: str) -> Callable[[], object]:
    call = _as_torchs_layers(sample) if name == "native" else partial(sample.call, sample.options, sample.operands)
    if mode == "inference":
        return call
    leaves = [tensor for tensor in sample.operands.values() if tensor.requires_grad]
    seeds = {"y": sample.like_input(sample.out_dtype)}
    if "residual" in sample.operands:
        seeds["h"] = sample.like_input(sample.dtype)

    def train() -> object:
        results = call()
        return torch.autograd.grad([results[name] for name in seeds], leaves, [*seeds.values()])

    return train


def speedup(sample: Sample, mode: str) -> float:
    """By the wall clock, over calls in a row as a model makes them. So the slower of host and device decides."""
    names, device = ("native", "triton"), sample.operands["x"].device
    steps = {name: _step(sample, mode, name) for name in names}
    synchronize = torch.get_device_module(device).synchronize

    def seconds(name: str, repeats: int) -> float:
        with backend(name), torch.set_grad_enabled(mode == "training"):
            synchronize(device)
            start = perf_counter()
            for _ in range(repeats):
                steps[name]()
            synchronize(device)
            return (perf_counter() - start) / repeats

    quickest = min(seconds(name, 1) for name in names * 2)  # which also compiles and warms up
    repeats = math.ceil(_SAMPLE_SECONDS / quickest)
    native, triton = map(min, zip(*[[seconds(name, repeats) for name in names] for _ in range(_ROUNDS)], strict=True))
    return native / triton


def _span(grid: Sequence[int], first: int, last: int) -> tuple[int, int]:
    return grid[first] // (_REACH if first == 0 else 1), grid[last] * (_REACH if last == len(grid) - 1 else 1)


def faster_boxes(widths: Sequence[int], sizes: Sequence[int], speedups: Sequence[Sequence[float]]) -> list[Box]:
    """The largest boxes of the grid in which Triton won every measurement. Each width has a row of speedups."""
    boxes: list[Box] = []
    for first, last in itertools.combinations_with_replacement(range(len(widths)), 2):
        wins = [min(column) >= _LEAST_GAIN for column in zip(*speedups[first : last + 1], strict=True)]
        for has_won, run in itertools.groupby(range(len(sizes)), wins.__getitem__):
            if has_won:
                indices = list(run)
                least, most = _span(sizes, indices[0], indices[-1])
                is_streaming = indices[-1] == len(sizes) - 1 and sizes[-1] >= _STREAMING_SIZE
                boxes.append((*_span(widths, first, last), least, _LARGEST_SIZE if is_streaming else most))

    def holds(outer: Box, inner: Box) -> bool:
        return outer != inner and all(outer[i] <= inner[i] and inner[i + 1] <= outer[i + 1] for i in (0, 2))

    return [box for box in boxes if not any(holds(other, box) for other in boxes)]
