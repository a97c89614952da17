"""Rebuilding the output of a norm, from the statistics that it saved wherever that gives the same numbers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.backends.cpu import CPU
from normkit.internals import saved_on, unsafe_view
from normkit.memory.recipes import repeating
from normkit.memory.values import Recipe
from normkit.ops.launch import launch
from normkit.ops.saving import Saving
from normkit.spec.families import CHANNELWISE, LOCAL_RESPONSE, PLANE_MOMENTS, RECORDED
from normkit.spec.layout import is_channels_last
from normkit.spec.operands import RUNNING, Operands, Results

Recipes = Iterator[tuple[Tensor, Recipe]]  # for a norm's output, and before it for anything that it saves on the way

_NOT_FOR_Y = frozenset(("moments", *(row.name for row in RUNNING)))
_SAVES_INVERSE_SPREAD = ("cpu", "cuda", "meta")  # Batch Norm on other devices may save the variance in its place


def _launch(saving: Saving, options: Any, names: tuple[str, ...], small: Operands, *tensors: Tensor) -> Tensor:
    return launch(saving.backend, saving.family, options, {**dict(zip(names, tensors, strict=True)), **small}, ())["y"]


def of_kernel(saving: Saving, operands: Operands, results: Results) -> Recipes:
    """The same kernel gives the same bits. A row is in the cache, so finding its statistics again costs no pass."""
    if saving.family in (PLANE_MOMENTS, LOCAL_RESPONSE):
        return
    options: Any = saving.options
    given = {name: tensor for name, tensor in operands.items() if tensor is not None and name not in _NOT_FOR_Y}
    small = {}
    if "h" in results:
        given = {name: t for name, t in given.items() if name not in ("residual", "branch_scale")} | {"x": results["h"]}
        options = options._replace(out_dtype=results["y"].dtype, sum_dtype=None)
    if saving.family is CHANNELWISE:
        options = options._replace(x_is_output=False)
        if saving.backend is CPU and not options.fixed:
            options, small = options._replace(fixed=True), {"statistics": results["statistics"]}
    if saving.family is RECORDED:  # the values of the rule's tensors are among its statistics
        small = {name: given.pop(name) for name in saving.held} | {"statistics": results["statistics"]}
        options = options._replace(fixed=True)
    yield results["y"], Recipe(functools.partial(_launch, saving, options, tuple(given), small), list(given.values()))


def _from_channel_statistics(mean: Tensor, inverse_spread: Tensor, x: Tensor, weight: Any, bias: Any) -> Tensor:
    """The operator for inference, with a variance of one, does the arithmetic of the one for training."""
    dtype, copies = torch.promote_types(mean.dtype, torch.float32), len(mean)
    gain = inverse_spread.to(dtype)
    if weight is not None:  # Instance Norm has made a channel of each plane
        gain = (gain.view(-1, len(weight)) * weight).view(-1)
    if bias is not None:
        bias = bias.to(dtype).expand(copies // len(bias), -1).reshape(-1)
    return torch.native_batch_norm(x, gain, bias, mean.to(dtype), torch.ones_like(gain), False, 0.0, 0.0)[0]


def _from_batch(eps: float, dtype: torch.dtype, x: Tensor, weight: Any, bias: Any) -> Tensor:
    """`dtype` is that of the statistics. Given no tensor of it, torch would round them to that of x."""
    weight = x.new_ones(1, dtype=dtype) if weight is None else weight
    weight, bias = (t if t is None else t.repeat(x.shape[1] // len(t)) for t in (weight, bias))
    return F.batch_norm(x, None, None, weight, bias, True, 0.0, eps)


def _of_planes(y: Tensor, node: Any, weight: Any, bias: Any, eps: float) -> Recipes:
    x, mean, inverse_spread = (saved_on(node, name) for name in ("input", "result1", "result2"))
    if x is None or "BatchNorm" not in node.name():
        return
    is_dense = x.is_contiguous() or (x.dim() > 3 and is_channels_last(x) and x.stride() == y.stride())
    if is_dense and inverse_spread is not None and x.device.type in _SAVES_INVERSE_SPREAD:
        function = functools.partial(_from_channel_statistics, mean.detach(), inverse_spread.detach())
    else:
        function = functools.partial(_from_batch, eps, x.dtype if mean is None else mean.dtype)
    yield y, Recipe(function, [x, weight, bias])


def _batch_norm(
    y: Tensor,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    eps: float,
    **_: Any,
) -> Recipes:
    if training:
        yield from _of_planes(y, y.grad_fn, weight, bias, eps)
    else:  # running statistics change without torch's counting it
        fixed = running_mean.detach().clone(), running_var.detach().clone()
        yield y, Recipe(lambda x, w, b: F.batch_norm(x, *fixed, w, b, False, 0.0, eps), [input, weight, bias])


def _instance_norm(
    y: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, use_input_stats: bool, eps: float, **_: Any
) -> Recipes:
    """torch computes it as a view of a Batch Norm."""
    if y.grad_fn is None or y.grad_fn.name() != "ViewBackward0":
        return
    node = y.grad_fn.next_functions[0][0]
    if use_input_stats:
        yield from _of_planes(y, node, weight, bias, eps)
    elif (planes := saved_on(node, "input")) is not None:
        shape, fixed = y.shape, (running_mean.detach().clone(), running_var.detach().clone())
        inputs = [planes, weight, bias]
        yield y, Recipe(lambda x, w, b: F.instance_norm(x.view(shape), *fixed, w, b, False, 0.0, eps), inputs)


def apart_from_its_base(y: Tensor) -> Tensor:
    """Instance Norm's output in the same memory, but not as a view.

    To differentiate an activation that overwrites a view, autograd makes three more tensors of its size. Going through
    one axis keeps the gradient contiguous, as that would, and as torch's operator needs it.
    """
    return unsafe_view(unsafe_view(y, [-1]), y.shape) if y.is_contiguous() and y.numel() > 0 else y


def _from_group_statistics(mean: Tensor, inverse_spread: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x·gain + offset for each plane. On the CPU, Batch Norm's operator does that several times as fast as addcmul."""
    groups = mean.shape[1]
    gain = inverse_spread[..., None] * weight.reshape(groups, -1)
    offset = torch.addcmul(bias.reshape(groups, -1), gain, -mean[..., None]).view(-1)
    planes = x.view(1, len(offset), -1)
    return _from_channel_statistics(torch.zeros_like(offset), gain.view(-1), planes, None, offset)


def _saved_input(y: Tensor, input: Tensor) -> Tensor:
    """The operator may have saved a copy, in another layout or in autocast's dtype."""
    saved = saved_on(y.grad_fn, "input")
    return saved if saved is not None and saved.shape == input.shape else input


def _group_norm(y: Tensor, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float, **_: Any) -> Recipes:
    x, mean, inverse_spread = _saved_input(y, input), saved_on(y.grad_fn, "result1"), saved_on(y.grad_fn, "result2")
    is_wide = x.dtype.itemsize >= 4 and all(t is not None and t.dtype is x.dtype for t in (weight, bias, mean))
    if is_wide and x.is_contiguous() and x.device.type in _SAVES_INVERSE_SPREAD:
        yield (
            y,
            Recipe(
                functools.partial(_from_group_statistics, mean.detach(), inverse_spread.detach()), [x, weight, bias]
            ),
        )
    else:  # the saved statistics are rounded, or the operator's arithmetic is another
        yield y, repeating(torch.group_norm, (x, num_groups, weight, bias, eps), {})


def _layer_norm(
    y: Tensor, input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float, **_: Any
) -> Recipes:
    """The operator's one pass is cheaper than the two that applying saved statistics takes."""
    yield y, repeating(F.layer_norm, (_saved_input(y, input), normalized_shape, weight, bias, eps), {})


def _rms_norm(y: Tensor, input: Tensor, normalized_shape: Any, weight: Any, eps: Any) -> Recipes:
    """Where torch has no fused operator, it multiplies by the inverse root and then by the weight, in float32."""
    node: Any = y.grad_fn
    node = node.next_functions[0][0] if node.name() == "ToCopyBackward0" else node
    if node.name() != "MulBackward0":
        yield y, repeating(F.rms_norm, (_saved_input(y, input), normalized_shape, weight, eps), {})
        return
    inner = node if weight is None else node.next_functions[0][0]
    factors = [saved_on(inner, "self"), saved_on(inner, "other")]
    if any(factor is None for factor in factors) or inner.name() != "MulBackward0":
        return
    if weight is None:
        yield y, Recipe(torch.mul, factors)
        return
    if (normalized := saved_on(node, "self")) is not None:
        yield normalized, Recipe(torch.mul, factors)
    yield y, Recipe(lambda x, inverse_root, weight: x * inverse_root * weight, [*factors, weight])


# Each takes the result, and then the arguments of torch's function by name.
BY_METHOD: dict[str, Callable[..., Recipes]] = {
    "batch": _batch_norm,
    "instance": _instance_norm,
    "group": _group_norm,
    "layer": _layer_norm,
    "rms": _rms_norm,
}
