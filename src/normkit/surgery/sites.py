"""torch's norm layers and functions, computed by normkit with torch's layouts and no more of its memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn

from normkit import functional
from normkit.backends.backend import forced
from normkit.backends.cpu import CPU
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
from normkit.ops.calls import machine_epsilon, normalize_groups, normalize_planes, normalize_rows
from normkit.ops.engine import run
from normkit.ops.select import KERNELS_ONLY, backend, forcing, may_get_kernels
from normkit.ops.shortcuts import Guards
from normkit.spec.activations import parse
from normkit.spec.families import CHANNEL_NORM, ROWWISE
from normkit.spec.operands import KERNEL_DTYPES
from normkit.spec.options import Rowwise
from normkit.surgery import journal
from normkit.surgery.journal import journals

Order = tuple[int, ...]  # a tensor's dimensions in memory, from the outermost to the innermost


def order_of(x: Tensor) -> Order:
    return tuple(sorted(range(x.dim()), key=x.stride, reverse=True))


def spared(x: Tensor, is_saved_by_original: bool, *others: Tensor | None) -> Tensor:
    """What the kernels may save for backward. Where the original does not save x, the model may change it later."""
    if not is_grad_enabled() or (is_saved_by_original and x.requires_grad):
        return x
    return x.clone() if any(tensor is not None and tensor.requires_grad for tensor in (x, *others)) else x


def normalize_in_order(options: Rowwise, operands: dict[str, Any], axis: int, order: Order | None) -> Tensor:
    """A norm whose statistics begin at `axis`. The result is dense in that order, or else contiguous."""
    rank, end = operands["x"].dim(), axis + len(options.normalized_shape)
    if order is not None:
        moved = {name: operands[name].permute(order) for name in ("x", "gate") if name in operands}
        start = order.index(axis)
        if order[start : start + end - axis] != tuple(range(axis, end)):
            raise ArgumentError("the axes that it normalizes are not adjacent in memory")
        return normalize_in_order(options, operands | moved, start, None).permute([*map(order.index, range(rank))])
    if end == rank:
        return run(ROWWISE, options, operands)["y"]
    if "gate" in operands or options.groups != 1 or end != axis + 1:
        raise ArgumentError("a gate, groups and several axes need the normalized values adjacent in memory")
    shape = operands["x"].shape
    outer, inner = math.prod(shape[:axis]), math.prod(shape[end:])
    family, sizes = (ROWWISE, (outer, shape[axis])) if inner == 1 else (CHANNEL_NORM, (outer, shape[axis], inner))
    return run(family, options, operands | {"x": operands["x"].contiguous().view(sizes)})["y"].view(shape)


def _has_torchs_layout(x: Tensor) -> bool:
    """normkit returns the layout that it is given, and torch's Batch and Group Norm one of these."""
    if x.is_contiguous() or is_transformed():  # vmap knows no memory formats
        return True
    return x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)


def _in_torchs_layout(y: Tensor, x: Tensor) -> Tensor:
    return y.contiguous(memory_format=suggested_memory_format(x))


def with_spare_output(y: Tensor, act: Any, weight: Tensor | None) -> Tensor:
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
    return y if training or act is None else with_spare_output(y, act, weight)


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
def _order_of_torchs_rms_norm(sizes: tuple[int, ...], order: Order, dims: int) -> Order | None:
    """It differs between releases, so torch is asked."""
    with unwatched():
        y = torch.rms_norm(torch.empty_permuted(sizes, order, dtype=torch.float32, device="cpu"), sizes[-dims:])
    return None if y.is_contiguous() else order_of(y)


def _rms_norm(act: Any, x: Tensor, shape: Any, weight: Any, eps: float | None) -> Tensor:
    if not x.is_cpu and not x.is_contiguous():
        raise ArgumentError("the layout of torch's result depends on the device")
    eps = machine_epsilon(x) if eps is None else eps
    kept = spared(x, x.dtype.itemsize > 2, weight)  # in half precision torch saves a widened copy
    if x.is_contiguous() or is_transformed() or not 0 < len(shape) <= x.dim():
        return normalize_rows("rms", kept, shape, weight, None, eps, act and {"act": act})
    if 0 in x.stride() or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise ArgumentError("its input is expanded, or of another width")
    order = _order_of_torchs_rms_norm(tuple(min(size, 2) for size in x.shape), order_of(x), len(shape))
    name, slope = parse(act)
    options = Rowwise(tuple(shape), eps, "rms", act=name, negative_slope=slope)
    return normalize_in_order(options, {"x": kept, "weight": weight}, x.dim() - len(shape), order)


def _batch_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    layer._check_input_dim(x)
    return _batch_norm(act, x, *affine_of(layer), layer.eps, *statistics_of(layer))


def _instance_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    layer._check_input_dim(x)
    if layer.running_mean is not None and not layer.track_running_stats:
        raise ArgumentError("torch goes on updating its statistics, though it no longer tracks them")
    if layer.track_running_stats and layer.momentum is None:
        raise ArgumentError("torch never updates these statistics")
    if type(act) is nn.PReLU and x.dim() == unbatched_rank(layer):
        raise ArgumentError("the PReLU would take another axis for the channels")
    y = instance_norm_of_layer(layer, x.contiguous(), {"act": act})
    return with_spare_output(y, act, layer.weight) if layer.track_running_stats and not layer.training else y


def _group_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    return _group_norm(act, x, layer.num_groups, *affine_of(layer), layer.eps)


def _layer_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    weight, bias = affine_of(layer)
    return _layer_norm(act, x, layer.normalized_shape, weight, bias, layer.eps)


def _rms_norm_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    return _rms_norm(act, x, layer.normalized_shape, parameter(layer, "weight"), layer.eps)


def _local_response_layer(act: Any, x: Tensor, layer: Any) -> Tensor:
    return functional.local_response_norm(x, layer.size, layer.alpha, layer.beta, layer.k)


def _batch_norm_call(act: Any, x: Tensor, mean: Any, variance: Any, *rest: Any) -> Tensor:
    weight, bias, training, momentum, eps, *counters = rest
    return _batch_norm(act, x, weight, bias, eps, training, mean, variance, momentum, *counters)


def _instance_norm_call(act: Any, x: Tensor, mean: Any, variance: Any, *rest: Any) -> Tensor:
    weight, bias, use_input, momentum, eps, *counters = rest
    running = mean, variance, momentum, *counters
    y = normalize_planes(True, x.contiguous(), weight, bias, eps, {"act": act}, use_input, *running)
    return y if use_input else with_spare_output(y, act, weight)


def is_torchs(function: Any) -> bool:
    """As against a patch, which may have copied the original's name and module."""
    names = getattr(function, "__globals__", None)
    module = names.get("__name__") if names else getattr(function, "__module__", None)
    return str(module).partition(".")[0] == "torch" and not isinstance(function, functools.partial)


class Site(NamedTuple):
    method: str
    name: str  # in `torch.nn.functional`
    theirs: Any  # that function. None if it had been patched
    of_layer: Callable[..., Tensor]  # of the activation, x and torch's layer
    of_call: Callable[..., Tensor] | None  # of the activation and the function's arguments


def _site(method: str, name: str, *ours: Any) -> Site:
    return Site(method, name, getattr(F, name) if is_torchs(getattr(F, name)) else None, *ours)


_SITES: dict[Any, Site] = {
    nn.BatchNorm2d: _site("batch", "batch_norm", _batch_norm_layer, _batch_norm_call),
    nn.InstanceNorm2d: _site("instance", "instance_norm", _instance_norm_layer, _instance_norm_call),
    nn.GroupNorm: _site("group", "group_norm", _group_norm_layer, _group_norm),
    nn.LayerNorm: _site("layer", "layer_norm", _layer_norm_layer, _layer_norm),
    nn.RMSNorm: _site("rms", "rms_norm", _rms_norm_layer, _rms_norm),
    nn.LocalResponseNorm: _site("lrn", "local_response_norm", _local_response_layer, None),
}
# By the forward itself: a subclass that overrides it may compute anything.
TORCH_LAYERS = {kind.forward: site for kind, site in _SITES.items() if is_torchs(kind.forward)}
TORCH_FUNCTIONS = {site.name: site for site in _SITES.values() if site.of_call is not None}


def site_of(function: Any) -> Site | None:
    site = TORCH_FUNCTIONS.get(getattr(function, "__name__", ""))
    return site if site is not None and site.theirs is function else None


def has_rules_at_stake(norm: nn.Module, x: Tensor) -> bool:
    """Whether a call may be differentiated or update statistics, where torch's operators can be silently wrong.

    A GPU would wait for the host's added work, so there only running statistics are worth it.
    """
    tracks = norm._buffers.get("running_mean") is not None
    is_differentiated = is_grad_enabled() and (x.is_cpu or tracks)
    return not x.is_meta and (is_differentiated or (norm.training and tracks) or is_transformed())


def runs_on_kernels(x: object) -> bool:
    """Whether a norm of x may go to a kernel, or to a backend that is forced."""
    return type(x) is Tensor and x.dtype in KERNEL_DTYPES and (forced.name != "auto" or may_get_kernels(x))


def goes_by_tuning(x: Tensor) -> bool:
    return forced.name == "auto" and (not x.is_cpu or CPU.why_unavailable() is not None)


def only_where_faster(x: Tensor, function: Callable[..., Any], *arguments: Any) -> Any:
    """A norm of x that no kernel would serve raises `BackendError`."""
    if not goes_by_tuning(x):
        return function(*arguments)
    with forcing(KERNELS_ONLY):
        return function(*arguments)


def why_off_kernels(x: Tensor) -> str | None:
    if is_transformed():
        return "it ran inside torch.func or forward-mode differentiation"
    if forced.name in ("native", "reference"):
        return f"the {forced.name} backend is forced"
    if runs_on_kernels(x):
        return None
    if x.is_cpu and x.dtype in KERNEL_DTYPES:
        return f"the CPU kernels are off ({CPU.why_unavailable()})"
    if x.is_cuda and x.dtype is not torch.float64:
        return "`normkit tune` has found no kernel faster than torch's operator at this size"
    return f"the kernels do not serve {str(x.dtype).removeprefix('torch.')} on the {x.device.type} device here"


def attempt(norm: nn.Module, method: str, ours: Any, act: Any, x: Tensor, *operands: Any) -> Tensor | None:
    """normkit's result. None if the call is left to torch, and then nothing has changed."""
    reason = None
    try:
        if runs_on_kernels(x) and not is_transformed():
            try:
                y = only_where_faster(x, ours, act, x, *operands)
            except BackendError as error:
                if not goes_by_tuning(x):
                    raise
                y, reason = _off_kernels(norm, method, ours, act, x, *operands), str(error) if journals else None
        else:
            y = _off_kernels(norm, method, ours, act, x, *operands)
    except ArgumentError as error:
        journal.note(norm, False, str(error))
        return None
    if journals:
        reason = reason or why_off_kernels(x)
        journal.note(norm, reason is None, reason or journal.described(method, act))
    return y


def _off_kernels(norm: nn.Module, method: str, ours: Any, act: Any, x: Tensor, *operands: Any) -> Tensor | None:
    if act is not None or not has_rules_at_stake(norm, x):
        return None
    if is_transformed() or forced.name != "auto":
        y = ours(act, x, *operands)
        return y.contiguous() if method == "layer" else y  # the formula follows the layout of its input
    if method in ("rms", "lrn"):
        return None  # torch's derivatives of these are right, and its own call is the cheapest
    with backend("native"):  # the formulas, which float64 would get, keep more for backward than torch
        return ours(act, x, *operands)


def call_function(norm: nn.Module, name: str, arguments: Any, act: Any = None, batches: Any = None) -> Tensor:
    """One of torch's norm functions, on all its arguments, and then `act`. `batches` counts the updates."""
    site, x = TORCH_FUNCTIONS[name], arguments[0]
    updates = len(arguments) == 8 and arguments[1] is not None and arguments[5]  # Batch and Instance Norm
    counters = (batches, skipped_updates(norm, arguments[1])) if updates else ()
    y = attempt(norm, site.method, site.of_call, act, *arguments, *counters)
    if y is not None:
        return y
    if act is not None and goes_by_tuning(x):  # alone it may be faster, and has its rules to keep
        return act.forward(call_function(norm, name, arguments, None, batches))
    if batches is not None and arguments[6] is None:  # the cumulative average
        arguments = *arguments[:6], 1 / float(batches + 1), arguments[7]
    y = site.theirs(x, *arguments[1:])
    if batches is not None:  # only now, so that a refused batch is not counted
        batches.add_(1)
    return y if act is None else act.forward(y)


# Each of torch's modules, and the function of `torch.nn.functional` that it calls.
_FUNCTION_NAMES: dict[Any, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "hardtanh",
    nn.LeakyReLU: "leaky_relu",
    nn.PReLU: "prelu",
    nn.SiLU: "silu",
    nn.GELU: "gelu",
    nn.Hardswish: "hardswish",
}
_ACTIVATIONS = {
    kind: (kind.forward, name, getattr(F, name))
    for kind, name in _FUNCTION_NAMES.items()
    if is_torchs(kind.forward) and is_torchs(getattr(F, name))
}
RECTIFIERS = nn.ReLU, nn.LeakyReLU  # torch may differentiate these from their output


def is_fusable(act: Any) -> bool:
    """Whether the module computes an activation that the kernels have."""
    kind = type(act)
    if kind not in _ACTIVATIONS:
        return False
    forward, name, function = _ACTIVATIONS[kind]
    is_as_built = kind is not nn.ReLU6 or (act.min_val, act.max_val) == (0, 6)
    return kind.forward is forward and getattr(F, name) is function and is_as_built


def keep_activation(act: nn.Module, guards: Guards) -> None:
    """What `is_fusable` and the fused call read of it."""
    guards.keep_neighbour(act)
    guards.keep_attributes(F, _FUNCTION_NAMES[type(act)])


def prelu_fits(act: Any, method: str, x: Tensor) -> bool:
    """Whether the kernels would give it the dtype and the axis that torch does."""
    is_channelwise = method in ("batch", "instance", "group")
    return is_channelwise and act.weight.dtype is x.dtype and not is_any_autocast_enabled()
