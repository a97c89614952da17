"""From a norm's arguments to its call. Layers come here directly, since each Python call counts on one token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.internals import is_any_autocast_enabled
from normkit.ops import autocast
from normkit.ops.engine import run
from normkit.ops.keywords import CHANNELWISE_KEYWORDS, EPILOGUE, ROWWISE_KEYWORDS, fuse
from normkit.ops.modulation import varies_by_sample
from normkit.ops.pooled import pool_and_apply
from normkit.ops.privacy import refuse_mixing
from normkit.ops.rules import BoundRule
from normkit.ops.running import has_buffers, is_scheduled, momentum_of
from normkit.ops.segments import without_segments
from normkit.reference import rules
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.families import CHANNEL_NORM, CHANNELWISE, ROWWISE
from normkit.spec.layout import is_channels_last
from normkit.spec.options import Channelwise, Divisor, Rowwise


def machine_epsilon(x: object) -> float:
    """Of the type that a norm of x is computed in."""
    return 2.0**-52 if getattr(x, "dtype", None) is torch.float64 else 2.0**-23


def normalize_rows(
    divisor: Divisor,
    x: Tensor,
    shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    keywords: Any,
    groups: int = 1,
    unit_offset: bool = False,
) -> Any:
    """y, or y and h if there is a residual."""
    if type(shape) is not tuple:
        shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    operands = {"x": x, "weight": weight, "bias": bias}
    if keywords:
        options = Rowwise(shape, eps, divisor, groups, unit_offset, **fuse(keywords, ROWWISE_KEYWORDS, operands))
    else:
        options = Rowwise(shape, eps, divisor, groups, unit_offset)
    if is_any_autocast_enabled() and options.out_dtype is None and autocast.widens_rows(divisor, x):
        options = options._replace(out_dtype=torch.float32)
    results = run(ROWWISE, options, operands)
    return (results["y"], results["h"]) if "residual" in operands else results["y"]


def normalize_along(
    axis: int, divisor: Divisor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, keywords: Any
) -> Tensor:
    """As `normalize_rows`, along another axis than the last. The result has the layout of x."""
    checks.channels_first("input", x)
    operands: dict[str, Any] = {"x": x, "weight": weight, "bias": bias}
    options = Rowwise((x.shape[axis],), eps, divisor, **fuse(keywords, EPILOGUE, operands))
    if is_any_autocast_enabled() and autocast.widens_rows(divisor, x):
        options = options._replace(out_dtype=torch.float32)
    channels = x if axis == 1 else x.movedim(axis, 1)
    is_planar = not is_channels_last(channels) and any(size != 1 for size in channels.shape[2:])
    if is_planar and axis == 1:
        return run(CHANNEL_NORM, options, operands)["y"]

    # The axis moves to where a kernel wants it: second if it is the outer one, and last if its values are adjacent.
    family, place = (CHANNEL_NORM, 1) if is_planar else (ROWWISE, x.dim() - 1)
    along = {name: operands[name] for name in ("x", "skip", *CHANNEL_NORM.modulations) if name in operands}
    if len(along) > 1:
        checks.call(CHANNEL_NORM, options, along)
        if any(tensor.dim() > x.dim() for tensor in along.values()):
            raise ArgumentError(f"scale and shift must not have more dimensions than the input's {tuple(x.shape)}")
    for name, tensor in along.items():
        if tensor.dim() > 0:
            missing = x.dim() - tensor.dim()
            operands[name] = (tensor[(None,) * missing] if missing else tensor).movedim(axis, place)
    return run(family, options, operands)["y"].movedim(place, axis)


def normalize_groups(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, keywords: Any
) -> Tensor:
    if type(groups) is not int or groups < 1:
        checks.integer("num_groups", groups)
    if is_any_autocast_enabled():
        x, weight, bias = autocast.as_for("group_norm", x, weight, bias)
    operands = {"x": x, "weight": weight, "bias": bias}
    options = Channelwise(True, eps=eps, groups=groups, **fuse(keywords, CHANNELWISE_KEYWORDS, operands))
    return run(CHANNELWISE, options, operands)["y"]


def normalize_planes(
    per_sample: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    keywords: Any,
    training: bool,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    momentum: Any = 0.0,
    batches: Tensor | None = None,
    skipped: Tensor | None = None,
) -> Tensor:
    """Instance Norm or Batch Norm. Outside `training`, both use the given mean and variance."""
    if not per_sample and is_any_autocast_enabled():
        x, weight, bias = autocast.as_for("batch_norm", x, weight, bias)
    operands = {"x": x, "weight": weight, "bias": bias}
    fused = fuse(keywords, CHANNELWISE_KEYWORDS, operands)
    if "segments" in operands and not (per_sample and training):  # all rows get the same statistics
        del operands["segments"], fused["num_segments"]
        keywords = without_segments(keywords)
    is_conditional = ("scale" in operands or "shift" in operands) and any(
        varies_by_sample(operands.get(name), x) for name in ("scale", "shift")
    )
    if not has_buffers(mean, variance, training):
        momentum = 0.0
    elif not training:
        operands["mean"], operands["variance"] = mean, variance
        return run(CHANNELWISE, Channelwise(is_conditional, eps=eps, fixed=True, **fused), operands)["y"]
    else:
        operands |= {"running_mean": mean, "running_var": variance}
        operands["num_batches_tracked"], operands["skipped_updates"] = batches, skipped
        momentum = momentum if type(momentum) is float else momentum_of(momentum, batches)

    if not per_sample:
        refuse_mixing(weight, bias)
    # No kernel takes statistics that are shared with an affine map that is not, or a momentum that is a tensor.
    if (is_conditional and not per_sample) or (type(momentum) is not float and is_scheduled(momentum)):
        checks.call(CHANNELWISE, Channelwise(per_sample, eps=eps, **fused), operands)
        running = None if mean is None or variance is None else Running(mean, variance, batches, skipped, momentum)
        decide = BoundRule(rules.standardize, (weight, bias), (eps,))
        return pool_and_apply(decide, x, keywords, running, by_batch=not per_sample)
    return run(CHANNELWISE, Channelwise(per_sample, eps=eps, momentum=momentum, **fused), operands)["y"]
