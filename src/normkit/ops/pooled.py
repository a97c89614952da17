"""Channelwise norms whose pooling is a rule in plain torch, between two passes over the data."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from normkit.backends.backend import Backend
from normkit.backends.cpu import CPU
from normkit.internals import is_watched
from normkit.ops import running as statistics
from normkit.ops.engine import run, run_on
from normkit.ops.keywords import CHANNELWISE_KEYWORDS, ChannelwiseKeywords, Modulation, fuse
from normkit.ops.modulation import aligned_shape, is_per_plane, varies_by_sample
from normkit.ops.purity import is_pure
from normkit.ops.recorded_rules import run_recorded
from normkit.ops.replay import may_be_replayed
from normkit.ops.rules import BoundRule, Decide, decision_of, tables_of, unstacked
from normkit.ops.select import select
from normkit.ops.snapshot import Snapshot
from normkit.ops.tracing import quiet, traceable
from normkit.reference.fusion import epilogue, raised_to
from normkit.reference.moments import Moments, widened
from normkit.reference.pooled import Pooling
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.activations import Act
from normkit.spec.families import CHANNELWISE, PLANE_AFFINE, PLANE_MOMENTS, RULE, Family
from normkit.spec.layout import per_channel
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Channelwise
from normkit.spec.shapes import count_sets, output_dtype


@traceable
def plane_moments(
    input: Tensor, mask: Tensor | None = None, *, segments: Tensor | None = None, num_segments: int | None = None
) -> Moments:
    """The count, mean and biased variance of each (sample, channel) plane, differentiably.

    Args:
        input: Of shape (N, C, ...).
        mask: Of shape (N, ...), True where a position counts.
        segments: For input of shape (rows, C), the segment of each row. The segments then take the samples' place.
        num_segments: How many there are.

    Returns:
        Three (N, C) tensors: float64 from the kernels, and otherwise at least float32.

    Example:
        >>> count, mean, variance = extend.plane_moments(torch.randn(2, 3, 8, 8))
    """
    options, operands = _call(input, {"mask": mask, "segments": segments, "num_segments": num_segments})
    return unstacked(_moments(options, operands))


def _run_pass(family: Family, options: Channelwise, operands: Operands, backend: Backend | None) -> Results:
    """The CPU's launchers decide for themselves, since a rule may give tables that no kernel can read."""
    return run(family, options, operands) if backend in (None, CPU) else run_on(backend, family, options, operands)


def _sets_in(operands: Operands) -> dict[str, Any]:
    """The input, and the operands that say which of its values belong together."""
    return {row.name: operands[row.name] for row in PLANE_MOMENTS.inputs if row.name in operands}


def _moments(options: Channelwise, operands: Operands, backend: Backend | None = None) -> Tensor:
    alone = Channelwise(options.per_sample, num_segments=options.num_segments)
    return _run_pass(PLANE_MOMENTS, alone, _sets_in(operands), backend)["statistics"]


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


def _widened_dtype(x: Tensor) -> torch.dtype:
    """For a result that more steps follow, so that it is rounded once."""
    return torch.promote_types(x.dtype, torch.float32)


def _apply(
    options: Channelwise,
    operands: dict[str, Any],
    pooling: Pooling,
    like: Tensor,
    moments: Any,
    backend: Backend | None = None,
    floor: Tensor | None = None,
) -> Tensor:
    """The second pass. `like` has the dtype for the tables."""
    x, scale, shift = operands["x"], operands.get("scale"), operands.get("shift")
    given = [tensor for tensor in (scale, shift) if tensor is not None]
    varies_by_row = "segments" in operands and (given or "prelu" in operands)
    if varies_by_row or floor is not None or not all(is_per_plane(tensor, x) for tensor in given):
        alone = Channelwise(options.per_sample, out_dtype=_widened_dtype(x), num_segments=options.num_segments)
        normalized = _apply(alone, _sets_in(operands), pooling, like, moments)
        return epilogue(
            CHANNELWISE, options, operands, raised_to(floor if floor is None else per_channel(floor, x), normalized)
        )
    if given:
        options = options._replace(out_dtype=output_dtype(CHANNELWISE, options, operands))
        # Widened first, since the scale is used twice and its gradient must be rounded once.
        per_plane = [t if t is None else t.to(like.dtype).reshape(aligned_shape(t, x)[:2]) for t in (scale, shift)]  # type: ignore[index]
        pooling = pooling.affine(*per_plane)
    tables = tables_of(pooling, like, (count_sets(options, x), x.shape[1]))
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
    floor: Tensor | None = None,
    in_turn: bool = False,
) -> Tensor:
    """Both passes. With `by_batch`, `decide` gets the (1, C) moments of the whole batch."""
    options, operands = _call(x, keywords, out_dtype)
    if floor is not None:
        checks.channels_first("input", x)
        checks.parameters(x, (x.shape[1],), floor=floor)
        if any(name in operands for name in ("scale", "shift", "prelu")):  # which no kernel applies after a floor
            _selected(options, operands, running)
            alone = {name: keywords.get(name) for name in ("mask", "segments", "num_segments")}
            raised = pool_and_apply(decide, x, alone, running, by_batch, _widened_dtype(x), floor, in_turn)
            return epilogue(CHANNELWISE, options, operands, raised)
    per_sample = not by_batch or any(varies_by_sample(operands.get(name), x) for name in ("scale", "shift"))
    for_sets = options if per_sample else options._replace(per_sample=False)
    if type(decide) is BoundRule:
        y = run_recorded(decide, for_sets, operands, running, floor, by_batch, in_turn)
        if y is not None:
            return y
    backend, options = _selected(options, operands, running), for_sets
    if backend.implementation != "kernel":  # widened once for both passes, so that its gradient is rounded once
        options = options._replace(out_dtype=output_dtype(CHANNELWISE, options, operands))
        x = operands["x"] = widened(x)
    moments = _moments(options, operands, backend)
    planes = unstacked(moments)
    pooling, tracked = decision_of(decide, planes.pool(0) if by_batch and per_sample else planes, running is not None)
    y = _apply(options, operands, pooling, moments, moments, backend, floor)
    if running is not None and tracked is not None:
        for sets in tracked.split(1, 1) if in_turn else [tracked]:
            statistics.update(backend, running, sets.contiguous())
    return y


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
    floor: Tensor | None = None,
    in_turn: bool = False,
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
        floor: Of shape (C,). The rule's result is raised to it, before anything else is applied.
        in_turn: Whether each row of `tracked` is an update of its own. Otherwise their average is one.
        **modulation: The `scale` and `shift` to fuse, and the `segments` that take the place of the samples.

    Example:
        >>> def centre_only(planes):
        ...     return extend.Pooling(centre=planes.mean, scale=1.0)
        >>> y = extend.run_rule(centre_only, torch.randn(2, 3, 8, 8), act="relu")
    """
    bound = BoundRule(rule, tensors, constants)
    decide = bound if running is None else _before_its_update(bound, running)
    keywords = {"act": act, "skip": skip, "mask": mask, **modulation}
    return pool_and_apply(decide, x, keywords, running, out_dtype=out_dtype, floor=floor, in_turn=in_turn)


def _before_its_update(bound: BoundRule, running: Running) -> Decide:
    rule, tensors, constants = bound.rule, bound.tensors, bound.constants
    is_given = any(tensor is running.mean or tensor is running.variance for tensor in tensors)
    if not is_watched() and is_pure(rule):  # it reads only its arguments, and those before the update
        is_read = is_given or any(tensor is running.batches for tensor in tensors)
        if not (is_read and may_be_replayed()):
            return bound
    before = Snapshot(running)
    bound = BoundRule(rule, [before.of(tensor) for tensor in tensors], constants)

    def through_closure(planes: Moments) -> Pooling:
        with before:
            return bound(planes)

    return bound if is_given else through_closure
