"""Channelwise norms whose pooling is a rule in plain torch, between two passes over the data."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from normkit.backends.backend import Backend
from normkit.backends.cpu import CPU
from normkit.errors import ArgumentError
from normkit.internals import behind_expansion, is_watched
from normkit.ops import running as statistics
from normkit.ops.engine import run, run_on
from normkit.ops.keywords import CHANNELWISE_KEYWORDS, ChannelwiseKeywords, Modulation, fuse
from normkit.ops.modulation import aligned_shape, is_per_plane, varies_by_sample
from normkit.ops.privacy import MIXES_SAMPLES, collects_per_sample_gradients
from normkit.ops.select import select
from normkit.ops.snapshot import Snapshot
from normkit.ops.tracing import quiet, traceable
from normkit.reference.fusion import epilogue
from normkit.reference.moments import Moments, widened
from normkit.reference.pooled import Pooling
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.activations import Act
from normkit.spec.families import CHANNELWISE, PLANE_AFFINE, PLANE_MOMENTS, RULE, Family
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Channelwise
from normkit.spec.shapes import output_dtype

Decide = Callable[[Moments], Pooling]


@traceable
def plane_moments(input: Tensor, mask: Tensor | None = None) -> Moments:
    """The count, mean and biased variance of each (sample, channel) plane, differentiably.

    Args:
        input: Of shape (N, C, ...).
        mask: Of shape (N, ...), True where a position counts.

    Returns:
        Three (N, C) tensors: float64 from the kernels, and otherwise at least float32.

    Example:
        >>> count, mean, variance = extend.plane_moments(torch.randn(2, 3, 8, 8))
    """
    return _unstacked(_moments(input, mask, per_sample=True))


def _run_pass(family: Family, options: Channelwise, operands: Operands, backend: Backend | None) -> Results:
    """The CPU's launchers decide for themselves, since a rule may give tables that no kernel can read."""
    return run(family, options, operands) if backend in (None, CPU) else run_on(backend, family, options, operands)


def _moments(x: Tensor, mask: Tensor | None, per_sample: bool, backend: Backend | None = None) -> Tensor:
    return _run_pass(PLANE_MOMENTS, Channelwise(per_sample), {"x": x, "mask": mask}, backend)["statistics"]


def _unstacked(moments: Tensor) -> Moments:
    count, mean, variance = moments.unbind()
    return Moments(count.detach(), mean, variance)  # which keeps a third of a rule's operators out of backward


def _call(x: Tensor, keywords: Any, out_dtype: torch.dtype | None = None) -> tuple[Channelwise, dict[str, Any]]:
    operands: dict[str, Any] = {"x": x}
    return Channelwise(True, out_dtype=out_dtype, **fuse(keywords, CHANNELWISE_KEYWORDS, operands)), operands


def checked_call(
    x: Tensor, keywords: Any, out_dtype: torch.dtype | None = None, running: Running | None = None
) -> tuple[Channelwise, dict[str, Any]]:
    """The options and operands of what is fused with a norm of x."""
    options, operands = _call(x, keywords, out_dtype)
    _selected(options, operands, running)
    return options, operands


def _selected(options: Channelwise, operands: dict[str, Any], running: Running | None) -> Backend:
    """Everything is checked before the first pass, which other ranks may wait for."""
    if running is not None:
        momentum = 0.0 if statistics.is_scheduled(running.momentum) else running.momentum
        options, operands = options._replace(momentum=momentum), operands | running.operands()
    return select(RULE, options, operands).backend


def _may_change(tensor: Tensor) -> bool:
    """Whether it could be a buffer, which a later call may update before this one's backward."""
    return not torch.jit.is_tracing() and torch.is_grad_enabled() and not tensor.requires_grad


def _table(name: str, value: Any, neutral: float, like: Tensor, shape: Sequence[int]) -> Tensor | None:
    if not isinstance(value, Tensor):
        checks.number(f"a rule's {name}", value, -torch.inf)
        return None if value == neutral else like.new_full(shape, value)
    if not is_watched() and value.shape == shape and value.dtype is like.dtype and not _may_change(value):
        return value
    if value.dim() > 2 or (
        not torch.jit.is_tracing()
        and any(own != 1 and own != size for own, size in zip(value.shape[::-1], shape[::-1], strict=False))
    ):
        raise ArgumentError(f"a rule's {name} must broadcast to {tuple(shape)}, got shape {tuple(value.shape)}")
    table = value.to(like.dtype, copy=_may_change(value))
    return table.expand(shape)


def _apply(
    options: Channelwise,
    operands: dict[str, Any],
    pooling: Pooling,
    like: Tensor,
    moments: Any,
    backend: Backend | None = None,
) -> Tensor:
    """The second pass. `like` has the dtype for the tables."""
    x, scale, shift = operands["x"], operands.get("scale"), operands.get("shift")
    given = [tensor for tensor in (scale, shift) if tensor is not None]
    if not all(is_per_plane(tensor, x) for tensor in given):
        alone = Channelwise(options.per_sample, out_dtype=torch.promote_types(x.dtype, torch.float32))
        normalized = _apply(alone, {"x": x, "mask": operands.get("mask")}, pooling, like, moments)
        return epilogue(CHANNELWISE, options, operands, normalized)
    if given:
        options = options._replace(out_dtype=output_dtype(CHANNELWISE, options, operands))
        # Widened first, since the scale is used twice and its gradient must be rounded once.
        per_plane = [t if t is None else t.to(like.dtype).reshape(aligned_shape(t, x)[:2]) for t in (scale, shift)]  # type: ignore[index]
        pooling = pooling.affine(*per_plane)
    shape = x.shape[0] if options.per_sample else 1, x.shape[1]
    tables = {
        name: _table(name, value, neutral, like, shape)
        for name, value, neutral in zip(("centre", "scale", "shift"), pooling, (0, 1, 0), strict=False)
    }
    return _run_pass(PLANE_AFFINE, options, operands | tables | {"moments": moments}, backend)["y"]


@traceable
def apply_pooling(
    input: Tensor, pooling: Pooling, *, out_dtype: torch.dtype | None = None, **keywords: Unpack[ChannelwiseKeywords]
) -> Tensor:
    """(input − centre)·scale + shift for each plane, in one pass with what the keywords fuse.

    Args:
        input: Of shape (N, C, ...).
        pooling: The centre, scale and shift. Gradients flow into them.
        out_dtype: The dtype of the result, if not the input's.
        **keywords: `scale`, `shift`, `skip`, `act` and `mask`, as every channelwise norm takes them.

    Example:
        >>> x = torch.randn(2, 3, 8, 8)
        >>> centred = extend.apply_pooling(x, extend.Pooling(extend.plane_moments(x).mean, 1.0))
    """
    options, operands = checked_call(input, keywords, out_dtype=out_dtype)
    is_wide = any(getattr(table, "dtype", None) == torch.float64 for table in (input, *pooling[:3]))
    return _apply(
        options, operands, pooling, input.new_empty(0, dtype=torch.float64 if is_wide else torch.float32), None
    )


@quiet
def pool_and_apply(
    decide: Decide,
    x: Tensor,
    keywords: Any,
    running: Running | None = None,
    by_batch: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Both passes. With `by_batch`, `decide` gets the (1, C) moments of the whole batch."""
    options, operands = _call(x, keywords, out_dtype)
    backend = _selected(options, operands, running)
    per_sample = not by_batch or any(varies_by_sample(operands.get(name), x) for name in ("scale", "shift"))
    if backend.implementation != "kernel":  # widened once for both passes, so that its gradient is rounded once
        options = options._replace(out_dtype=output_dtype(CHANNELWISE, options, operands))
        x = operands["x"] = widened(x)
    moments = _moments(x, operands.get("mask"), per_sample, backend)
    planes = _unstacked(moments)
    pooling = decide(planes.pool(0) if by_batch and per_sample else planes)
    if not isinstance(pooling, Pooling):
        raise ArgumentError(f"a rule must return a Pooling, got {type(pooling).__name__}")
    tracked = pooling.tracked
    if running is not None and (
        tracked is None or any(part.dim() != 2 or part.shape[1] != x.shape[1] for part in tracked)
    ):
        raise ArgumentError("with running statistics, a rule must return the (1, C) moments to track as `tracked`")
    y = _apply(options._replace(per_sample=per_sample), operands, pooling, moments, moments, backend)
    if running is not None and tracked is not None:
        statistics.update(backend, running, torch.stack(torch.broadcast_tensors(*map(Tensor.detach, tracked))))
    return y


def with_arguments(rule: Callable[..., Pooling], tensors: Sequence[Tensor | None], constants: Sequence[Any]) -> Decide:
    """The rule gets the tensors in the dtype of the moments."""

    def decide(planes: Moments) -> Pooling:
        if any(behind_expansion(tensor) is not tensor for tensor in tensors):
            raise ArgumentError("a pooling rule cannot take ExpandedWeights; use Opacus's hooks, or torch.func")
        cast = [t if t is None else t.to(planes.mean.dtype, copy=_may_change(t)) for t in tensors]
        pooling = rule(planes, *cast, *constants)
        if collects_per_sample_gradients(tensors) and _mixes_samples(rule, planes, [*cast, *constants]):
            raise ArgumentError(MIXES_SAMPLES)
        return pooling

    return decide


def _mixes_samples(rule: Callable[..., Pooling], planes: Moments, arguments: Sequence[Any]) -> bool:
    """Whether a change in the other samples' moments changes what the rule decides for the first."""
    if len(planes.mean) < 2 or is_watched():
        return False
    change = (torch.arange(len(planes.mean), device=planes.mean.device) > 0).unsqueeze(1)
    with torch.no_grad():
        first, second = (
            rule(Moments(planes.count, planes.mean + by, planes.variance + by), *arguments) for by in (0, change)
        )
    rows = [[torch.as_tensor(part).expand_as(planes.mean)[0] for part in pooling[:3]] for pooling in (first, second)]
    return not all(torch.allclose(old, new, equal_nan=True) for old, new in zip(*rows, strict=True))


def run_rule(
    rule: Callable[..., Pooling],
    x: Tensor,
    tensors: Sequence[Tensor | None] = (),
    constants: Sequence[Any] = (),
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
    running: Running | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    **modulation: Unpack[Modulation],
) -> Tensor:
    """Normalize `x` as `rule(planes, *tensors, *constants)` decides.

    Args:
        rule: A differentiable function in plain torch, from the (N, C) `Moments` of the planes to a `Pooling`.
        x: Of shape (N, C, ...).
        tensors: For the rule, which gets them in the dtype of the moments. Gradients flow into them.
        constants: For the rule, unchanged.
        act: The activation to fuse.
        skip: A tensor to add before the activation.
        mask: Of shape (N, ...), True where a position counts.
        running: Statistics to move towards the rule's `tracked` moments. The rule sees them as they were before.
        out_dtype: The dtype of the result, if not the input's.
        **modulation: The `scale` and `shift` to fuse.

    Example:
        >>> def centre_only(planes):
        ...     return extend.Pooling(centre=planes.mean, scale=1.0)
        >>> y = extend.run_rule(centre_only, torch.randn(2, 3, 8, 8), act="relu")
    """

    def decide(planes: Moments) -> Pooling:
        if running is None:
            return with_arguments(rule, tensors, constants)(planes)
        before = Snapshot(running)
        is_given = any(tensor is running.mean or tensor is running.variance for tensor in tensors)
        with contextlib.nullcontext() if is_given else before:
            return with_arguments(rule, [before.of(tensor) for tensor in tensors], constants)(planes)

    keywords = {"act": act, "skip": skip, "mask": mask, **modulation}
    return pool_and_apply(decide, x, keywords, running, out_dtype=out_dtype)
