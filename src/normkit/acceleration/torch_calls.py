"""torch's norm layers and functions, computed by normkit with torch's layouts and no more of its memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from normkit import functional
from normkit.analysis.graph.layouts import unpermuted
from normkit.analysis.graph.match import slowest_first
from normkit.analysis.watcher import NormCall
from normkit.backends.backend import forced
from normkit.backends.triton.tuned import may_be_faster
from normkit.errors import ArgumentError, BackendError
from normkit.internals import (
    affine_of,
    is_any_autocast_enabled,
    is_transformed,
    parameter,
    suggested_memory_format,
    unbatched_rank,
    unwatched,
)
from normkit.layers.instance_norm import instance_norm as instance_norm_of_layer
from normkit.layers.running import skipped_updates, statistics_of
from normkit.ops.calls import machine_epsilon, normalize_along, normalize_groups, normalize_planes, normalize_rows
from normkit.ops.select import KERNELS_ONLY, backend, forcing, goes_by_tuning, why_no_kernels

# The result, or None if the call is left to torch and nothing has changed; and why no kernel served it, if none did.
Attempt = tuple[Tensor | None, str | None]


def _has_torchs_layout(x: Tensor) -> bool:
    """normkit returns the layout that it is given, and torch's Batch and Group Norm one of these."""
    if x.is_contiguous() or is_transformed():  # vmap knows no memory formats
        return True
    return x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)


def _in_torchs_layout(y: Tensor, x: Tensor) -> Tensor:
    return y.contiguous(memory_format=suggested_memory_format(x))


def _with_spare_output(y: Tensor, act: Any, weight: Tensor | None) -> Tensor:
    """With fixed statistics and weight the kernels save a leaky ReLU's output. torch does so only in place."""
    is_saved = type(act) is nn.LeakyReLU and y.requires_grad and (weight is None or not weight.requires_grad)
    return y.clone() if is_saved and not act.inplace else y


def _require_torchs_mix(x: Tensor, weight: Tensor) -> None:
    """normkit would take any two dtypes. Where torch raises, it must go on raising."""
    if weight.dtype is not torch.float32 or x.dtype.itemsize != 2:
        raise ArgumentError(f"its weight is of {weight.dtype}, and its input of {x.dtype}")


def _batch_norm(act: Any, x: Tensor, weight: Any, bias: Any, eps: float, training: bool, *running: Any) -> Tensor:
    if weight is not None and weight.dtype is not x.dtype:
        _require_torchs_mix(x, weight)
    if eps == 0:
        raise ArgumentError("torch may refuse eps=0")
    y = normalize_planes(False, x, weight, bias, eps, {} if act is None else {"act": act}, training, *running)
    if not _has_torchs_layout(x):  # the result is copied and not x, since torch saves x as it is
        y = _in_torchs_layout(y, x)
    return y if training or act is None else _with_spare_output(y, act, weight)


def _group_norm(act: Any, x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    if weight is not None and weight.dtype is not x.dtype:
        _require_torchs_mix(x, weight)
    if x.numel() == groups:
        raise ArgumentError("torch refuses a single value in each group")
    dense = x if not x.is_cpu or _has_torchs_layout(x) else _in_torchs_layout(x, x)
    y = normalize_groups(dense, groups, weight, bias, eps, {} if act is None else {"act": act})
    return y if x.is_cpu else y.contiguous()


def _layer_norm(act: Any, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    if weight is not None and weight.dtype is not x.dtype:
        _require_torchs_mix(x, weight)
    return normalize_rows("std", x, shape, weight, bias, eps, act and {"act": act})


@functools.lru_cache(maxsize=256)
def _order_of_torchs_rms_norm(sizes: tuple[int, ...], order: tuple[int, ...], dims: int) -> list[int]:
    """It differs between releases, so torch is asked."""
    with unwatched():
        return slowest_first(
            torch.rms_norm(torch.empty_permuted(sizes, order, dtype=torch.float32, device="cpu"), sizes[-dims:])
        )


def _rms_norm(act: Any, x: Tensor, shape: Any, weight: Any, eps: float | None) -> Tensor:
    if not x.is_cpu and not x.is_contiguous():
        raise ArgumentError("the layout of torch's result depends on the device")
    eps, keywords, kept = machine_epsilon(x) if eps is None else eps, {} if act is None else {"act": act}, x
    is_differentiated = is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad))
    if is_differentiated and not (x.requires_grad and x.dtype.itemsize > 2):
        kept = x.clone()  # the kernels save x. torch saves a copy or nothing, so the model may go on to change it
    if x.is_contiguous() or is_transformed() or not 0 < len(shape) <= x.dim():
        return normalize_rows("rms", kept, shape, weight, None, eps, keywords)
    if 0 in x.stride() or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise ArgumentError("its input is expanded, or of another width")
    sizes, row = tuple(min(size, 2) for size in x.shape), [*range(x.dim() - len(shape), x.dim())]
    order = _order_of_torchs_rms_norm(sizes, tuple(slowest_first(x)), len(shape))
    if order[-len(row) :] == row:
        return unpermuted(normalize_rows("rms", kept.permute(order), shape, weight, None, eps, keywords), order)
    if len(row) > 1:
        raise ArgumentError("the axes that it normalizes are not adjacent in memory")
    dense, axis = kept.permute(order).contiguous(), order.index(row[0])
    planes = dense.view(dense.shape[:axis].numel(), dense.shape[axis], dense.shape[axis + 1 :].numel())
    return unpermuted(normalize_along(1, "rms", planes, weight, None, eps, keywords).view(dense.shape), order)


def _batch_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    layer._check_input_dim(x)
    return _batch_norm(act, x, *affine_of(layer), layer.eps, *statistics_of(layer))


def _instance_norm_layer(act: Any, x: Tensor, layer: Any, keeps_layout: bool = False) -> Tensor:
    layer._check_input_dim(x)
    if layer.running_mean is not None and not layer.track_running_stats:
        raise ArgumentError("torch goes on updating its statistics, though it no longer tracks them")
    if layer.track_running_stats and layer.momentum is None:
        raise ArgumentError("torch never updates these statistics")
    if type(act) is nn.PReLU and x.dim() == unbatched_rank(layer):
        raise ArgumentError("the PReLU would take another axis for the channels")
    y = instance_norm_of_layer(layer, x if keeps_layout else x.contiguous(), {"act": act})
    return _with_spare_output(y, act, layer.weight) if layer.track_running_stats and not layer.training else y


def _group_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    return _group_norm(act, x, layer.num_groups, *affine_of(layer), layer.eps)


def _layer_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    weight, bias = affine_of(layer)
    return _layer_norm(act, x, layer.normalized_shape, weight, bias, layer.eps)


def _rms_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    return _rms_norm(act, x, layer.normalized_shape, parameter(layer, "weight"), layer.eps)


def _local_response_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    return functional.local_response_norm(x, layer.size, layer.alpha, layer.beta, layer.k)


OF_LAYER: dict[str, Callable[..., Tensor]] = {  # each takes the activation, x and torch's layer
    "batch": _batch_norm_layer,
    "instance": _instance_norm_layer,
    "group": _group_norm_layer,
    "layer": _layer_norm_layer,
    "rms": _rms_norm_layer,
    "lrn": _local_response_layer,
}


def of_call(act: None, x: Tensor, norm: nn.Module, call: NormCall) -> Tensor:
    """One of torch's functions, which the module's forward has called."""
    given = call.arguments
    weight, bias, eps = given["weight"], given.get("bias"), given["eps"]
    if call.method == "group":
        return _group_norm(act, x, given["num_groups"], weight, bias, eps)
    if call.method in ("layer", "rms"):
        rest = (weight, bias, eps) if call.method == "layer" else (weight, eps)
        return (_layer_norm if call.method == "layer" else _rms_norm)(act, x, given["normalized_shape"], *rest)
    mean, uses_input = given["running_mean"], call.uses_input
    skipped = skipped_updates(norm, mean) if uses_input and mean is not None else None
    running = mean, given["running_var"], given["momentum"], call.counter, skipped
    if call.method == "batch":
        return _batch_norm(act, x, weight, bias, eps, uses_input, *running)
    return normalize_planes(True, x.contiguous(), weight, bias, eps, {}, uses_input, *running)


def has_rules_at_stake(norm: nn.Module, x: Tensor) -> bool:
    """Whether a call may be differentiated or update statistics, where torch's operators can be silently wrong.

    A GPU would wait for the host's added work, so there only running statistics are worth it.
    """
    tracks = norm._buffers.get("running_mean") is not None
    is_differentiated = is_grad_enabled() and (x.is_cpu or tracks)
    return not x.is_meta and (is_differentiated or (norm.training and tracks) or is_transformed())


def is_left_to_torch(module: nn.Module, x: Any) -> bool:
    """On a device with no kernel of ours, and with no rule at stake. Asking this first spares the host all the rest."""
    is_off_cpu = type(x) is Tensor and not x.is_cpu and forced.name == "auto"
    return is_off_cpu and not may_be_faster(x) and not has_rules_at_stake(module, x)


def on_kernels(x: Tensor, function: Callable[..., Tensor], *arguments: Any) -> Attempt:
    """`function` makes normkit's calls on x. It runs if kernels serve them, or if the user has forced a backend."""
    reason = why_no_kernels(x)
    if reason is not None and (forced.name == "auto" or is_transformed()):
        return None, reason
    if not goes_by_tuning(x):
        return function(*arguments), reason
    try:
        with forcing(KERNELS_ONLY):
            return function(*arguments), None
    except BackendError as error:
        return None, str(error)


def attempt(norm: nn.Module, method: str, ours: Any, act: Any, x: Tensor, *operands: Any) -> Attempt:
    """`ours(act, x, *operands)`: on the kernels, or else where normkit's rules are at stake."""
    try:
        y, reason = on_kernels(x, ours, act, x, *operands)
        if y is not None or act is not None or not has_rules_at_stake(norm, x):
            return y, reason
        if is_transformed():
            y = ours(act, x, *operands)
            return y.contiguous() if method == "layer" else y, reason  # the formula follows the layout of its input
        if method in ("rms", "lrn"):
            return None, reason  # torch's derivatives of these are right, and its own call is the cheapest
        with backend("native"):  # the formulas, which float64 would get, keep more for backward than torch
            return ours(act, x, *operands), reason
    except ArgumentError as error:
        return None, str(error)


def prelu_fits(act: Any, method: str, x: Tensor) -> bool:
    """Whether the kernels would give it the dtype and the axis that torch does."""
    is_channelwise = method in ("batch", "instance", "group")
    return is_channelwise and act.weight.dtype is x.dtype and not is_any_autocast_enabled()
