"""The norms as functions. Where torch has the function, the positional arguments are torch's.

Keywords fuse the operations around a norm into it, here and in the call of a layer. One formula holds them all:

    h = residual + branch_scale · input
    y = act(norm(h) · scale + shift + skip) · gate_act(gate)

*Rowwise* means Layer and RMS Norm. *Channelwise* means Batch, Instance and Group Norm and their relatives. Local
Response Norm fuses nothing. The examples assume `import torch` and `from normkit.functional import *`.

| Keyword | Norms | Meaning |
|---|---|---|
| `scale`, `shift` | all | Tensors that broadcast against the input. |
| `skip` | all | A tensor of the input's shape. |
| `act` | all | "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish", torch's module for one of them, or an `nn.PReLU`. |
| `mask` | channelwise | Boolean, shaped like the input without its channel axis, True where valid. Other positions stay out of the statistics and get output 0 and gradient 0. |
| `segments`, `num_segments` | channelwise | For input of shape (rows, C): an integer for each row, which names its graph or sequence. Segments then take the place of samples. Giving their number spares a GPU a wait, and a compiled graph a break. |
| `residual` | rowwise | A tensor of the input's shape. The result is then `(y, h)`. |
| `branch_scale` | rowwise | A tensor that broadcasts against the input. |
| `gate`, `gate_act` | rowwise | A tensor of the input's shape, and "silu" (the default), "sigmoid" or "identity". |
| `gate_first` | rowwise | If True, the gate multiplies h before the norm, and not y. |
| `out_dtype` | rowwise | The dtype of y. By default it is what the input and these tensors promote to. |
"""  # noqa: E501

from collections.abc import Sequence
from typing import Any, Unpack, overload

import torch.distributed as dist
from torch import Tensor

from normkit.docstrings import with_common_arguments
from normkit.errors import ArgumentError
from normkit.internals import is_any_autocast_enabled
from normkit.ops import autocast, calls
from normkit.ops.engine import run
from normkit.ops.keywords import (
    ChannelwiseKeywords,
    Epilogue,
    RowwiseKeywords,
    WithResidual,
)
from normkit.ops.pooled import checked_call, pool_and_apply
from normkit.ops.privacy import refuse_mixing
from normkit.ops.ranks import pool_over_ranks
from normkit.ops.rules import BoundRule
from normkit.ops.running import has_buffers, momentum_of
from normkit.ops.segments import without_segments
from normkit.ops.select import select
from normkit.ops.style import per_plane, style_affine
from normkit.ops.synchronized import fused_batch_norm, has_fused_operators
from normkit.ops.tracing import traceable
from normkit.reference import rules
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.activations import Act
from normkit.spec.families import CHANNELWISE, LOCAL_RESPONSE
from normkit.spec.layout import per_channel
from normkit.spec.options import Channelwise, Divisor, LocalResponse
from normkit.spec.shapes import output_dtype

__all__ = [
    "adaptive_instance_norm",
    "batch_instance_norm",
    "batch_norm",
    "channel_norm",
    "group_norm",
    "instance_norm",
    "l2_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
    "switchable_norm",
    "sync_batch_norm",
]

Shape = int | Sequence[int]


@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Shape | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: None = None,
    **keywords: Unpack[RowwiseKeywords],
) -> Tensor: ...


@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Shape | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[WithResidual],
) -> tuple[Tensor, Tensor]: ...


@with_common_arguments
@traceable
def layer_norm(
    input: Tensor,
    normalized_shape: Shape | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Layer Norm over the trailing axes.

    Args:
        input: Of any shape that ends in `normalized_shape`.
        weight: A factor for each element of `normalized_shape`.
        bias: An offset for each element of `normalized_shape`.
        **keywords: What to fuse: any keyword but `mask` and `segments`. `normkit.functional` explains each. With a
            `residual`, the result is the pair `(y, h)`.

    Example:
        >>> x, h, s = torch.randn(2, 16, 64), torch.randn(2, 16, 64), torch.randn(2, 1, 64)
        >>> y, h = layer_norm(x, residual=h, branch_scale=s, scale=1 + s, shift=s)
    """
    return calls.normalize_rows("std", input, _row_shape(input, normalized_shape, weight), weight, bias, eps, keywords)


@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Shape | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    unit_offset: bool = False,
    groups: int = 1,
    residual: None = None,
    **keywords: Unpack[RowwiseKeywords],
) -> Tensor: ...


@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Shape | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    unit_offset: bool = False,
    groups: int = 1,
    **keywords: Unpack[WithResidual],
) -> tuple[Tensor, Tensor]: ...


@with_common_arguments
@traceable
def rms_norm(
    input: Tensor,
    normalized_shape: Shape | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    unit_offset: bool = False,
    groups: int = 1,
    **keywords: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """RMS Norm over the trailing axes.

    Args:
        input: Of any shape that ends in `normalized_shape`.
        weight: A factor for each element of `normalized_shape`.
        bias: An offset for each element of `normalized_shape`.
        eps: Added to the mean square. None is float32's machine epsilon, or float64's for float64 input.
        unit_offset: Multiply by 1 + weight, as Gemma does.
        groups: Divides the normalized values into this many runs of neighbours, each with its own mean square.
        **keywords: What to fuse: any keyword but `mask` and `segments`. `normkit.functional` explains each. With a
            `residual`, the result is the pair `(y, h)`.

    Example:
        >>> x, z = torch.randn(2, 16, 64), torch.randn(2, 16, 64)
        >>> y = rms_norm(x, weight=torch.ones(64), groups=4, gate=z, gate_first=True)
    """
    shape, eps = _row_shape(input, normalized_shape, weight), calls.machine_epsilon(input) if eps is None else eps
    return calls.normalize_rows("rms", input, shape, weight, bias, eps, keywords, groups, unit_offset)


def _row_shape(input: Tensor, normalized_shape: Shape | None, weight: Tensor | None) -> Shape:
    if normalized_shape is not None:
        return normalized_shape
    checks.tensor("input", input)
    return tuple(weight.shape) if isinstance(weight, Tensor) else [input.size(-1)] if input.dim() > 0 else ()


@traceable
def l2_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int = -1,
    clamp: bool = False,
    **keywords: Unpack[Epilogue],
) -> Tensor:
    """Scale each vector along one axis to length 1: x/√(Σx² + eps).

    Args:
        input: Of any rank.
        weight: One factor for each index along `dim`.
        eps: By default 1e-6, or 1e-12 with `clamp`.
        dim: The axis.
        clamp: Divide by max(√Σx², eps), as `torch.nn.functional.normalize` does.
        **keywords: What to fuse: `scale`, `shift`, `skip` and `act`. `normkit.functional` explains each.

    Example:
        >>> queries = l2_norm(torch.randn(2, 16, 8, 64))
    """
    checks.tensor("input", input)
    if type(dim) is not int or not -input.dim() <= dim < input.dim():
        raise ArgumentError(f"dim={dim!r} is no axis of input of shape {tuple(input.shape)}")
    divisor: Divisor = "clamped_length" if clamp else "length"
    eps = (1e-12 if clamp else 1e-6) if eps is None else eps
    if dim % input.dim() == input.dim() - 1:
        return calls.normalize_rows(divisor, input, (input.size(-1),), weight, None, eps, keywords)
    return calls.normalize_along(dim % input.dim(), divisor, input, weight, None, eps, keywords)


@with_common_arguments
@traceable
def channel_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    centred: bool = True,
    **keywords: Unpack[Epilogue],
) -> Tensor:
    """Layer Norm, or RMS Norm, over the channels of each position.

    Args:
        eps: Added to the variance, or to the mean square.
        centred: Whether to subtract the mean. False gives RMS Norm.
        **keywords: What to fuse: `scale`, `shift`, `skip` and `act`. `normkit.functional` explains each.

    Example:
        >>> y = channel_norm(torch.randn(1, 96, 4, 32, 32), centred=False, act="silu")
    """
    return calls.normalize_along(1, "std" if centred else "rms", input, weight, bias, eps, keywords)


@with_common_arguments
@traceable
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
    **keywords: Unpack[ChannelwiseKeywords],
) -> Tensor:
    """Batch Norm: each channel's statistics over the batch and space, or the running ones.

    Example:
        >>> x = torch.randn(8, 16, 12, 12)
        >>> y = batch_norm(x, torch.zeros(16), torch.ones(16), training=True, act="relu", skip=x)
    """
    running = running_mean, running_var, momentum, num_batches_tracked, skipped_updates
    return calls.normalize_planes(False, input, weight, bias, eps, keywords, training, *running)


@with_common_arguments
@traceable
def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor | None = 0.1,
    eps: float = 1e-5,
    process_group: "dist.ProcessGroup | None" = None,
    *,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
    **keywords: Unpack[ChannelwiseKeywords],
) -> Tensor:
    """`batch_norm` over the inputs of all ranks of `process_group`. In training, each of them must call it.

    Example:
        >>> y = sync_batch_norm(torch.randn(8, 16, 12, 12), None, None, training=True, act="relu")
    """
    buffers = running_mean, running_var, momentum, num_batches_tracked, skipped_updates
    if not (training and dist.is_available() and dist.is_initialized() and dist.get_world_size(process_group) > 1):
        return calls.normalize_planes(False, input, weight, bias, eps, keywords, training, *buffers)
    _check_channelwise(input, eps, weight=weight, bias=bias)
    refuse_mixing(weight, bias)
    keywords = without_segments(keywords)  # type: ignore[assignment]
    _, running = _statistics(input, True, *buffers)
    group = dist.group.WORLD if process_group is None else process_group
    if has_fused_operators(input, keywords, eps):
        return fused_batch_norm(input, weight, bias, eps, keywords, running, group)
    rule = BoundRule(rules.standardize, (weight, bias), (eps,))
    return pool_and_apply(lambda own: rule(pool_over_ranks(own, eps, group)), input, keywords, running, by_batch=True)


@with_common_arguments
@traceable
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float | Tensor | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
    **keywords: Unpack[ChannelwiseKeywords],
) -> Tensor:
    """Instance Norm: statistics over the space of each sample and channel, or the running ones.

    Args:
        use_input_stats: Whether to use the input's statistics, and not the running ones.

    Example:
        >>> y = instance_norm(torch.randn(8, 16, 12, 12), scale=torch.rand(8, 16, 1, 1), act="leaky_relu")
    """
    running = running_mean, running_var, momentum, num_batches_tracked, skipped_updates
    return calls.normalize_planes(True, input, weight, bias, eps, keywords, use_input_stats, *running)


@with_common_arguments
@traceable
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[ChannelwiseKeywords],
) -> Tensor:
    """Group Norm: statistics over each sample's groups of neighbouring channels, and space.

    Args:
        num_groups: A divisor of C.

    Example:
        >>> s, b = torch.randn(8, 128, 1, 1).chunk(2, 1)
        >>> y = group_norm(torch.randn(8, 64, 12, 12), 32, scale=1 + s, shift=b, act="silu")
    """
    return calls.normalize_groups(input, num_groups, weight, bias, eps, keywords)


def _check_channelwise(input: Tensor, eps: float, **per_channel: Tensor | None) -> None:
    checks.channels_first("input", input)
    checks.parameters(input, (input.shape[1],), **per_channel)
    checks.number("eps", eps)


def _statistics(
    input: Tensor, training: bool, mean: Any, variance: Any, momentum: Any, batches: Any, skipped: Any
) -> tuple[tuple[Tensor | None, Tensor | None], Running | None]:
    """The statistics to normalize with in place of the batch's, and those to update. At most one is present."""
    if not has_buffers(mean, variance, training):
        return (None, None), None
    if training:
        return (None, None), Running(mean, variance, batches, skipped, momentum_of(momentum, batches))
    checks.call(CHANNELWISE, Channelwise(False, fixed=True), {"x": input, "mean": mean, "variance": variance})
    return (mean, variance), None


@with_common_arguments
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
    momentum: float | Tensor | None = 0.1,
    eps: float = 1e-5,
    *,
    correction: int = 0,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
    **keywords: Unpack[ChannelwiseKeywords],
) -> Tensor:
    """Switchable Norm: a learned mix of instance, layer and batch statistics.

    Args:
        mean_weight: The logits of the instance, layer and batch means. Two logits leave out the batch.
        var_weight: The logits of the variances, in the same order.
        correction: 1 uses unbiased instance variances, as the authors do.

    Example:
        >>> y = switchable_norm(torch.randn(8, 16, 12, 12), torch.ones(3), torch.ones(3), training=True)
    """
    _check_channelwise(input, eps, weight=weight, bias=bias)
    if mean_weight is None or var_weight is None:
        raise TypeError("each of mean_weight and var_weight must be a tensor, got None")
    uses_batch = getattr(mean_weight, "shape", None) != (2,)
    checks.parameters(input, (3 if uses_batch else 2,), mean_weight=mean_weight, var_weight=var_weight)
    if not isinstance(correction, int) or correction not in (0, 1):
        raise ArgumentError(f"correction must be 0 or 1, got {correction!r}")
    buffers = running_mean, running_var, momentum, num_batches_tracked, skipped_updates
    fixed, running = _statistics(input, training or not uses_batch, *buffers)
    has_planes = input.dim() > 2 or keywords.get("segments") is not None
    tensors, constants = (mean_weight, var_weight, weight, bias, *fixed), (eps, correction, has_planes)
    decide = BoundRule(rules.switchable, tensors, constants)
    return pool_and_apply(decide, input, keywords, running if uses_batch else None)


@with_common_arguments
@traceable
def batch_instance_norm(
    input: Tensor,
    gate: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
    skipped_updates: Tensor | None = None,
    **keywords: Unpack[ChannelwiseKeywords],
) -> Tensor:
    """Batch-Instance Norm: gate·batch_norm(x) + (1 − gate)·instance_norm(x).

    Args:
        gate: Batch Norm's share for each channel, of shape (C,). It is clamped to [0, 1].

    Example:
        >>> y = batch_instance_norm(torch.randn(8, 16, 12, 12), torch.rand(16), training=True)
    """
    checks.tensor("gate", gate)
    _check_channelwise(input, eps, gate=gate, weight=weight, bias=bias)
    if training:
        refuse_mixing(gate)  # a gate of zero would mix nothing yet
    buffers = running_mean, running_var, momentum, num_batches_tracked, skipped_updates
    fixed, running = _statistics(input, training, *buffers)
    decide = BoundRule(rules.batch_instance, (gate, weight, bias, *fixed), (eps,))
    return pool_and_apply(decide, input, keywords, running)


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

    Args:
        input: The content, of shape (N, C, ...).
        style: One tensor or several, of any spatial size, with N samples or with one for the whole batch. Each
            channel's √(var + eps) and mean over space become the scale and the shift.
        scale: Of shape (N, C) or (1, C). Give it with `shift`, in place of a style.
        shift: Shaped like `scale`.
        strength: From 0, which gives the input unchanged, to 1.
        style_weights: One weight for each style. By default they count alike.
        eps: Added to the variances.
        act: The activation to fuse.
        skip: A tensor to add before the activation.
        mask: True where the content is valid, and shaped like it without its channel axis.
        style_mask: Such a mask for the style, or one for each style.

    Example:
        >>> y = adaptive_instance_norm(torch.randn(8, 16, 12, 12), torch.randn(1, 16, 20, 30), strength=0.8)
    """
    checks.channels_first("input", input, least_dims=3)
    checks.number("eps", eps)
    checks.number("strength", strength, 0, 1)
    if (style is None) == (scale is None) or (scale is None) != (shift is None):
        raise ArgumentError("give either a style, or both scale and shift")
    if style is None and (style_weights is not None or style_mask is not None):
        raise ArgumentError("style_weights and style_mask go with a style, not with scale and shift")
    if style is not None:
        tables = style_affine(input, style, style_weights, style_mask, eps)
    else:
        tables = per_plane("scale", scale, input), per_plane("shift", shift, input)
    keywords = {"act": act, "skip": skip, "mask": mask}
    options, operands = checked_call(input, keywords)
    # Group Norm with a group for each channel, which finishes each plane in the cache and allows a single position.
    options = options._replace(eps=eps, groups=max(1, input.shape[1]))
    if strength != 1 or select(CHANNELWISE, options, operands).backend.implementation != "kernel":
        return pool_and_apply(BoundRule(rules.adaptive_instance, tables, (strength, eps)), input, keywords)
    options = options._replace(out_dtype=output_dtype(CHANNELWISE, options, operands))
    operands["scale"], operands["shift"] = (per_channel(table.float(), input) for table in tables)
    return run(CHANNELWISE, options, operands)["y"]


@traceable
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Local Response Norm: x/(k + alpha/size·Σx²)^beta, summed over neighbouring channels.

    Args:
        input: Of shape (N, C, ...), with at least three dimensions.
        size: The channels in a window. An even one reaches one channel further down than up, as torch's does.
        alpha: The factor on the mean of the squares.
        beta: The exponent of the divisor.
        k: The constant in the divisor.

    Example:
        >>> y = local_response_norm(torch.randn(8, 16, 12, 12), 5)
    """
    if is_any_autocast_enabled():  # as the operators that torch's function is made of
        (input,) = autocast.as_for("pow.Tensor_Scalar", input)
        (input,) = autocast.as_for("avg_pool3d", input) if getattr(input, "ndim", 0) > 3 else (input,)
    return run(LOCAL_RESPONSE, LocalResponse(size, alpha, beta, k), {"x": input})["y"]
