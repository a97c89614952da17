"""The norms as functions. Where torch has the function, the positional arguments are torch's.

Keyword arguments of the channelwise norms:

- `act` and `skip`: the result is `act(norm(input) + skip)`, in one pass. `act` is "relu", "relu6", "leaky_relu",
  "silu", "gelu", "gelu_tanh", "hardswish", or torch's module for one of them.
- `mask`: boolean, shaped like the input without its channel axis, True where valid. Other positions stay out of the
  statistics and get output 0 and gradient 0, whatever they hold.
- `num_batches_tracked`: counts the updates of the running statistics; `momentum=None` needs it.
- `skipped_updates`: two int64 values that count the updates skipped because the batch was empty or not finite, in
  all and since the last one that was made.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.ops import autocast, checks
from normkit.ops.across import CHANNEL_NORM, LOCAL_RESPONSE
from normkit.ops.channelwise import CHANNELWISE
from normkit.ops.engine import run
from normkit.ops.pooled import run_rule
from normkit.ops.rowwise import run_rowwise
from normkit.ops.running import split_buffers
from normkit.ops.style import can_stack_samples, style_affine, styled_as_one_sample
from normkit.ops.tracing import traceable
from normkit.reference import rules
from normkit.reference.across import AcrossChannels, LocalResponse
from normkit.reference.activation import Act, parse
from normkit.reference.channelwise import Channelwise
from normkit.reference.layout import channels_first, channels_last, is_interleaved

__all__ = [
    "adaptive_instance_norm",
    "batch_instance_norm",
    "batch_norm",
    "channel_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
    "switchable_norm",
    "sync_batch_norm",
]

Shape = int | Sequence[int]


@traceable
def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """Layer Norm over the trailing dimensions. Given a residual: `(norm(h), h)`, with `h = input + residual`."""
    return run_rowwise(True, input, normalized_shape, weight, bias, eps, residual)


@traceable
def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Any:
    """RMS Norm, with `residual` as in `layer_norm`. `eps=None` is the machine epsilon of the type computed in."""
    return run_rowwise(False, input, normalized_shape, weight, None, eps, residual)


@traceable
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
) -> Tensor:
    """Batch Norm: statistics over the batch and space, or the running ones unless `training`."""
    if autocast.is_any_enabled():
        input, weight, bias = autocast.as_for("batch_norm", input, weight, bias)
    given, running = split_buffers(running_mean, running_var, training, momentum, num_batches_tracked, skipped_updates)
    return run(CHANNELWISE, Channelwise(True, 0, eps, *parse(act)), (input, weight, bias, skip, mask, *given), running)


@traceable
def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    process_group: Any = None,
    *,
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
) -> Tensor:
    """`batch_norm` over the inputs of all ranks of `process_group`, by default the world. Each must call it."""
    counters: dict[str, Any] = {"num_batches_tracked": num_batches_tracked, "skipped_updates": skipped_updates}
    if not (training and dist.is_available() and dist.is_initialized() and dist.get_world_size(process_group) > 1):
        arguments = running_mean, running_var, weight, bias, training, momentum, eps
        return batch_norm(input, *arguments, act=act, skip=skip, mask=mask, **counters)
    checks.channelwise(input, eps, weight=weight, bias=bias)
    _, running = split_buffers(running_mean, running_var, True, momentum, num_batches_tracked, skipped_updates)
    name = (dist.group.WORLD if process_group is None else process_group).group_name  # type: ignore[union-attr]
    return run_rule(rules.synchronized, input, (weight, bias), (eps,), act, skip, mask, running, name)


@traceable
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
) -> Tensor:
    """Instance Norm: statistics over the space of each sample and channel, or the running ones."""
    counters = num_batches_tracked, skipped_updates
    given, running = split_buffers(running_mean, running_var, use_input_stats, momentum, *counters)
    options = Channelwise(not use_input_stats, 0, eps, *parse(act))
    return run(CHANNELWISE, options, (input, weight, bias, skip, mask, *given), running)


@traceable
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Group Norm: statistics over each sample's groups of consecutive channels, and space."""
    if type(num_groups) is not int or num_groups < 1:
        checks.integer("num_groups", num_groups)
    if autocast.is_any_enabled():
        input, weight, bias = autocast.as_for("group_norm", input, weight, bias)
    options = Channelwise(False, num_groups, eps, *parse(act))
    return run(CHANNELWISE, options, (input, weight, bias, skip, mask, None, None))


@traceable
def switchable_norm(
    input: Tensor,
    mean_weight: Tensor,
    var_weight: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    correction: int = 0,
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
) -> Tensor:
    """Switchable Norm. The gates are logits for instance, layer and batch statistics; two leave out the batch."""
    checks.channelwise(input, eps, weight=weight, bias=bias)
    checks.tensor("mean_weight", mean_weight)
    checks.tensor("var_weight", var_weight)
    uses_batch = mean_weight.shape != (2,)
    checks.parameters(input, (3 if uses_batch else 2,), mean_weight=mean_weight, var_weight=var_weight)
    if not isinstance(correction, int) or correction not in (0, 1):
        raise ArgumentError(f"correction must be 0 or 1, got {correction!r}")
    counters = num_batches_tracked, skipped_updates
    given, running = split_buffers(running_mean, running_var, training or not uses_batch, momentum, *counters)
    tensors = mean_weight, var_weight, weight, bias, *_snapshot(input, *given)
    constants = eps, correction, input.dim() > 2
    return run_rule(rules.switchable, input, tensors, constants, act, skip, mask, running if uses_batch else None)


@traceable
def batch_instance_norm(
    input: Tensor,
    gate: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
) -> Tensor:
    """Batch-Instance Norm: gate·batch_norm + (1 − gate)·instance_norm, with each channel's gate clamped to [0, 1]."""
    checks.tensor("gate", gate)
    checks.channelwise(input, eps, gate=gate, weight=weight, bias=bias)
    given, running = split_buffers(running_mean, running_var, training, momentum, num_batches_tracked, skipped_updates)
    tensors = gate, weight, bias, *_snapshot(input, *given)
    return run_rule(rules.batch_instance, input, tensors, (eps,), act, skip, mask, running)


def _snapshot(input: Tensor, mean: Tensor | None, variance: Tensor | None) -> list[Tensor | None]:
    """Copies, because a rule runs again in backward, by when a training call may have moved the statistics."""
    checks.statistics(input, mean, variance)
    return [None if buffer is None else buffer.clone() for buffer in (mean, variance)]


@traceable
def adaptive_instance_norm(
    input: Tensor,
    style: Tensor | Sequence[Tensor] | None = None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    strength: float = 1.0,
    style_weights: Sequence[float] | Tensor | None = None,
    eps: float = 1e-5,
    act: Act = None,
    skip: Tensor | None = None,
    mask: Tensor | None = None,
    style_mask: Tensor | Sequence[Tensor | None] | None = None,
) -> Tensor:
    """AdaIN: strength·(scale·instance_norm(input) + shift) + (1 − strength)·input.

    Give either `scale` and `shift`, each (N, C), or a `style` of any spatial size, whose planes' √(var + eps) and mean
    take their place. Several styles are averaged with `style_weights`. One sample of either serves the whole batch.
    """
    checks.channels_first("input", input, least_dims=3)
    checks.number("eps", eps)
    checks.number("strength", strength, 0, 1)
    if (style is None) == (scale is None) or (scale is None) != (shift is None):
        raise ArgumentError("give either a style, or both scale and shift")
    if style is None and (style_weights is not None or style_mask is not None):
        raise ArgumentError("style_weights and style_mask go with a style, not with scale and shift")
    if style is not None:
        scale, shift = style_affine(input, style, style_weights, style_mask, eps)
    else:
        scale, shift = checks.per_plane("scale", scale, input), checks.per_plane("shift", shift, input)
    if strength == 1 and mask is None and can_stack_samples(input, skip):
        return styled_as_one_sample(input, scale, shift, eps, act, skip)
    return run_rule(rules.adaptive_instance, input, (scale, shift), (strength, eps), act, skip, mask)


@traceable
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Local Response Norm. An even window reaches one channel further down than up, as torch's does."""
    checks.integer("size", size)
    if autocast.is_any_enabled():  # as the operators that torch's function is made of
        (input,) = autocast.as_for("pow.Tensor_Scalar", input)
        (input,) = autocast.as_for("avg_pool3d", input) if getattr(input, "ndim", 0) > 3 else (input,)
    return run(LOCAL_RESPONSE, LocalResponse(size, alpha, beta, k), (input,))


@traceable
def channel_norm(input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Layer Norm over the channels of each position of (N, C, *) input."""
    if autocast.is_any_enabled():
        input, weight, bias = autocast.as_for("layer_norm", input, weight, bias)
    checks.channelwise(input, eps, weight=weight, bias=bias)
    if is_interleaved(input) or math.prod(input.shape[2:]) == 1:  # each position's channels are a row already
        return channels_first(layer_norm(channels_last(input), (input.shape[1],), weight, bias, eps))
    return run(CHANNEL_NORM, AcrossChannels(eps), (input, weight, bias))
