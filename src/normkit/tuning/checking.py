"""Whether the Triton kernels give a call the results of the formula in float64, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from normkit.ops.select import backend
from normkit.spec.operands import RUNNING, Results
from normkit.tuning.samples import Sample

_SLACK = 1e-5  # of a result's largest value, beyond one rounding to its dtype
_CORNERS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
_UPDATED = [row.name for row in RUNNING]


class WrongResult(Exception):
    pass


def _copies(operands: dict[str, Tensor], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    return {
        name: t.detach().to(dtype if t.is_floating_point() else None, copy=True).requires_grad_(t.requires_grad)
        for name, t in operands.items()
    }


def _results(sample: Sample, options: Any, operands: dict[str, Tensor], directions: Results) -> Results:
    """The outputs that have a direction, the gradients if they are on, and the running statistics."""
    outputs = {name: output for name, output in sample.call(options, operands).items() if name in directions}
    found = outputs | {name: operands[name] for name in _UPDATED if name in operands}
    leaves = {f"the gradient of {name}": tensor for name, tensor in operands.items() if tensor.requires_grad}
    ends = {name: output for name, output in outputs.items() if output.requires_grad}
    if ends:
        seeds = [directions[name].to(output.dtype) for name, output in ends.items()]
        found |= zip(leaves, torch.autograd.grad([*ends.values()], [*leaves.values()], seeds), strict=True)
    return found


def _directions(sample: Sample, exact_options: Any) -> Results:
    """The gradients of the outputs. That of y is zero beside an activation's corner, where rounding picks the side."""
    directions = {"y": sample.like_input(sample.out_dtype)}
    if "residual" in sample.operands:
        directions["h"] = sample.like_input(sample.dtype)
    if sample.options.act in _CORNERS:
        later = ("prelu",) if getattr(sample.options, "gate_first", False) else ("prelu", "gate")
        operands = {name: tensor for name, tensor in sample.operands.items() if name not in later}
        with backend("reference"), torch.no_grad():
            z = sample.call(exact_options._replace(act="identity"), _copies(operands, torch.float64))["y"]
        for corner in _CORNERS[sample.options.act]:
            directions["y"].masked_fill_((z - corner).abs() < 0.1, 0)
    return directions


def _compare(sample: Sample, found: Results, expected: Results) -> None:
    round_to, size = getattr(sample.options, "round_to", None), sample.operands["x"].numel()
    slack = _SLACK if round_to is None else torch.finfo(round_to).eps  # the formula is taken without that rounding
    for name, actual in found.items():
        exact = expected[name].detach().double()
        if actual.shape != exact.shape:
            raise WrongResult(f"{name} has shape {tuple(actual.shape)}")
        allowed: Any = 0.0
        if actual.is_floating_point():
            # A sum of terms of random sign may cancel. Its error follows the size that such sums usually have.
            is_sum = name not in _UPDATED and actual.numel() < size
            scale, precision = (
                exact.abs().max().clamp_min(is_sum * (size / actual.numel()) ** 0.5),
                torch.finfo(actual.dtype),
            )
            allowed = precision.eps * (exact.abs() + precision.smallest_normal) + slack * scale
        error = (actual.detach().double() - exact).abs()
        if not (error <= allowed).all():
            raise WrongResult(f"{name} is off by {error.max():.2g} for shape {tuple(sample.operands['x'].shape)}")


def _check_bad_batch(sample: Sample) -> None:
    operands = _copies(sample.operands)
    expected = _copies({name: operands[name] for name in _UPDATED})
    expected["skipped_updates"] += 1
    operands["x"][0, -1] = torch.nan
    sample.call(sample.options, operands)
    if not all(torch.equal(operands[name], tensor) for name, tensor in expected.items()):
        raise WrongResult("a batch with NaN changed the running statistics, or was not counted")


def check(sample: Sample) -> None:
    """Raises `WrongResult`."""
    options = sample.options._replace(out_dtype=torch.float64)
    options = options._replace(round_to=None) if hasattr(options, "round_to") else options
    directions = _directions(sample, options)
    with backend("reference"):
        expected = _results(sample, options, _copies(sample.operands, torch.float64), directions)
    with backend("triton"):
        _compare(sample, _results(sample, sample.options, _copies(sample.operands), directions), expected)
        with torch.no_grad():
            _compare(sample, _results(sample, sample.options, _copies(sample.operands), directions), expected)
            if "running_mean" in sample.operands:
                _check_bad_batch(sample)
