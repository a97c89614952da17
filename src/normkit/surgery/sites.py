"""The places in a graph where torch computes a norm or an activation, and how normkit computes the same."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normkit import functional
from normkit.errors import ArgumentError
from normkit.internals import affine_of, parameter, suggested_memory_format
from normkit.layers.instance_norm import instance_norm
from normkit.layers.running import batch_norm, skipped_updates
from normkit.ops.backend import runs_on_kernels
from normkit.ops.calls import normalize_rows
from normkit.surgery.graph import Graph, Step, Symbol, Value, is_constant

ROWWISE = ("layer", "rms")


class Site:
    """One norm, called as `site(x, *operands)`. `ours` also takes `act` and `skip`, or `residual`."""

    def __init__(self, method: str, theirs: Callable[..., Any], ours: Callable[..., Any], fields: Any = ()) -> None:
        self.method, self.theirs, self.ours = method, theirs, ours
        self.fields: tuple[str, ...] = tuple(fields)  # the operands' names
        self.formula: Any = None  # for a norm written by hand, what `identify` proved it to be

    def fused(self, x: Any, *operands: Any, **fusion: Any) -> Any:
        """None where the kernels would not serve the call. What it then does or raises is for the original to say."""
        if not runs_on_kernels(x):
            return None
        try:
            return self.ours(x, *operands, **fusion)
        except ArgumentError:  # raised before anything changes
            return None

    def __call__(self, x: Any, *operands: Any) -> Any:
        y = self.fused(x, *operands)
        return self.theirs(x, *operands) if y is None else y


def _in_torchs_layout(x: Tensor) -> Tensor:
    """normkit returns the layout it is given, so it is given the one that torch's BatchNorm returns."""
    if x.is_contiguous() or (x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)):
        return x
    return x.contiguous(memory_format=suggested_memory_format(x))


def _batch_norm_layer(x: Tensor, layer: Any, **fusion: Any) -> Tensor:
    layer._check_input_dim(x)
    return batch_norm(layer, _in_torchs_layout(x), fusion)


def _instance_norm_layer(x: Tensor, layer: Any, **fusion: Any) -> Tensor:
    layer._check_input_dim(x)
    if layer.track_running_stats and layer.momentum is None:
        raise ArgumentError("torch never updates these statistics")
    return instance_norm(layer, x.contiguous(), fusion)


def _group_norm(x: Tensor, *operands: Any, **fusion: Any) -> Tensor:
    return functional.group_norm(_in_torchs_layout(x) if x.is_cpu else x.contiguous(), *operands, **fusion)


def _group_norm_layer(x: Tensor, layer: Any, **fusion: Any) -> Tensor:
    return _group_norm(x, layer.num_groups, *affine_of(layer), layer.eps, **fusion)


def _layer_norm_layer(x: Tensor, layer: Any, **fusion: Any) -> Any:
    weight, bias = affine_of(layer)
    return normalize_rows("std", x, layer.normalized_shape, weight, bias, layer.eps, fusion)


def spared(x: Tensor, *parameters: Any, residual: Any = None) -> Tensor:
    """A copy for the kernels to save. Where the original saves none of its input, the model may change that later."""
    if not torch.is_grad_enabled() or not any(getattr(t, "requires_grad", False) for t in (x, residual, *parameters)):
        return x
    if residual is not None:
        raise ArgumentError("the kernels would save the sum itself")
    return x.clone()


def _rms_norm(x: Tensor, *operands: Any, residual: Any = None) -> Any:
    if not x.is_contiguous():
        raise ArgumentError("the layout of torch's result depends on the device and the release")
    if x.dtype is not torch.float32:  # torch saves a widened copy
        x = spared(x, *operands, residual=residual)
    return functional.rms_norm(x, *operands, residual=residual)


def _rms_norm_layer(x: Tensor, layer: Any, residual: Any = None) -> Any:
    return _rms_norm(x, layer.normalized_shape, parameter(layer, "weight"), layer.eps, residual=residual)


def _local_response_layer(x: Tensor, layer: Any) -> Tensor:
    return functional.local_response_norm(x, layer.size, layer.alpha, layer.beta, layer.k)


def _layer_site(method: str, kind: type[nn.Module], ours: Callable[..., Any]) -> tuple[Any, Site]:
    return kind.forward, Site(method, lambda x, layer: kind.forward(layer, x), ours, ["layer"])


# By the function itself: a subclass that overrides it may compute anything.
TORCH_LAYERS = dict(
    [
        _layer_site("batch", nn.BatchNorm2d, _batch_norm_layer),
        _layer_site("instance", nn.InstanceNorm2d, _instance_norm_layer),
        _layer_site("group", nn.GroupNorm, _group_norm_layer),
        _layer_site("layer", nn.LayerNorm, _layer_norm_layer),
        _layer_site("rms", nn.RMSNorm, _rms_norm_layer),
        _layer_site("lrn", nn.LocalResponseNorm, _local_response_layer),
    ]
)

_FUNCTIONS: dict[Any, tuple[str, Callable[..., Any]]] = {
    F.batch_norm: ("batch", lambda x, *rest, **fusion: functional.batch_norm(_in_torchs_layout(x), *rest, **fusion)),
    F.instance_norm: ("instance", lambda x, *rest, **fusion: functional.instance_norm(x.contiguous(), *rest, **fusion)),
    F.group_norm: ("group", _group_norm),
    F.layer_norm: ("layer", functional.layer_norm),
    F.rms_norm: ("rms", _rms_norm),
}


def _count_then_normalize(x: Tensor, *operands: Any) -> Tensor:
    operands[-2].add_(1)
    return F.batch_norm(x, *operands[:-2])


def _normalize_and_count(x: Tensor, *operands: Any, **fusion: Any) -> Tensor:
    counters: Any = {"num_batches_tracked": operands[-2], "skipped_updates": skipped_updates(operands[-1], operands[0])}
    return _FUNCTIONS[F.batch_norm][1](x, *operands[:-2], **fusion, **counters)


def mark_functions(graph: Graph) -> None:
    """Turn each call of one of torch's norm functions into a site."""
    for step in list(graph.steps):
        if not inspect.isfunction(step.target) or step.target not in _FUNCTIONS:
            continue
        method, ours = _FUNCTIONS[step.target]
        bound = inspect.signature(step.target).bind(*step.args, **step.kwargs)
        bound.apply_defaults()
        fields = list(bound.arguments)[1:]
        step.target, step.args, step.kwargs = Site(method, step.target, ours, fields), bound.args, {}

        # BatchNorm's forward, copied into a subclass, counts the batch just before. The update's rules cover that too.
        before = graph.steps[graph.steps.index(step) - 1]
        counts = before.name == "add_" and is_constant(before.args[1:]) and before.args[1:] == (1,)
        updates = bound.arguments.get("training") is True and type(bound.arguments["running_mean"]) is Value
        if counts and updates and before.args[0].code_.startswith("self._buffers") and not graph.is_used(before.result):
            graph.steps.remove(before)
            step.target = Site(method, _count_then_normalize, _normalize_and_count, [*fields, "batches", "owner"])
            step.args = (*step.args, before.args[0], Symbol(graph, "self"))


def activation_of(step: Step) -> nn.Module | None:
    """torch's module for a step that applies a fusable activation to its first argument."""
    if not step.args or not is_constant((*step.args[1:], *step.kwargs.values())):
        return None
    name = step.name.removesuffix("_")
    if name == "leaky_relu":
        return nn.LeakyReLU(step.args[1] if len(step.args) > 1 else step.kwargs.get("negative_slope", 0.01))
    if name == "gelu":
        return nn.GELU(step.kwargs.get("approximate", "none"))
    if name == "hardtanh":
        return nn.ReLU6() if step.args[1:3] == (0, 6) else None
    kind = {"relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "hardswish": nn.Hardswish}.get(name)
    return None if kind is None else kind()
