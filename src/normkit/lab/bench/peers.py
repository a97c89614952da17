"""Each case twice: with normkit's layer, and as a user would write it with torch alone."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normkit
from normkit.lab.bench.cases import Case
from normkit.lab.bench.operands import ROWS_PER_SEGMENT
from normkit.reference.activation import activate
from normkit.reference.moments import widened
from normkit.registry import METHODS, Site
from normkit.spec.activations import parse
from normkit.spec.layout import per_channel

EPS = 1e-5

Contestant = Callable[[Tensor, Mapping[str, Tensor]], Any]  # of x, and the other tensors by their keywords


def _our_layer(case: Case) -> nn.Module:
    width = case.shape[-1 if case.is_rowwise else 1]
    if case.method == "rms":
        return normkit.RMSNorm(width, EPS, groups=case.groups)
    if case.method == "layer" and "modulation" in case.parts:  # as in DiT
        return normkit.LayerNorm(width, elementwise_affine=False)
    options = {"centred": False, "bias": False} if "rms" in case.parts else {}
    return METHODS[case.method].build(Site(width, max(1, len(case.shape) - 2), case.groups), **options)


def _placed(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Layers with running statistics stay in float32, as in mixed-precision training. The others follow the input."""
    return layer.to(device, torch.promote_types(dtype, torch.float32) if hasattr(layer, "running_mean") else dtype)


def with_normkit(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Contestant, list[nn.Parameter]]:
    layer = _placed(_our_layer(case), dtype, device)
    options: dict[str, Any] = {"act": case.act} if case.act else {}
    options |= {"gate_first": True} if "gate_first" in case.parts else {}

    def call(x: Tensor, others: Mapping[str, Tensor]) -> Any:
        if case.method == "graph":
            return layer(x, others["segments"], skip=others.get("skip"), **options)
        return layer(x, **others, **options)

    return call, list(layer.parameters())


def with_torch(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Contestant, list[nn.Parameter]]:
    layer = _our_layer(case)
    theirs = next((kind for kind in type(layer).__mro__ if getattr(nn, kind.__name__, None) is kind), nn.Module)
    is_theirs = theirs is not nn.Module and case.parts.isdisjoint(("mask", "segments"))
    is_theirs = is_theirs and (case.method != "rms" or case.groups == 1)
    if is_theirs:
        layer.__class__ = theirs  # a drop-in layer has all of its base's fields
    layer = _placed(layer, dtype, device)

    def norm(x: Tensor, others: Mapping[str, Tensor]) -> Any:
        if case.method == "lrn":  # torch's has no half-precision kernel on the CPU
            return layer(widened(x)).to(x.dtype)
        if "segments" in case.parts:
            return _by_scatter(case, layer, x, others["segments"])
        return layer(x) if is_theirs else _by_hand(case, layer, x, others.get("mask"), others.get("style"))

    def fused(x: Tensor, others: Mapping[str, Tensor]) -> Any:
        h = x * others["branch_scale"] if "branch_scale" in others else x
        h = h + others["residual"] if "residual" in others else h
        y = norm(h * F.silu(others["gate"]) if "gate_first" in case.parts else h, others)
        if "scale" in others:
            y = y * others["scale"] + others["shift"]
        if "skip" in others:
            y = y + others["skip"]
        if case.act is not None:
            y = activate(y, *parse(case.act))
        if "gate" in others and "gate_first" not in case.parts:
            y = y * F.silu(others["gate"])
        if "mask" in others:
            y = y * others["mask"].unsqueeze(1)
        return (y, h) if "residual" in others else y

    return fused if case.parts or not is_theirs or case.method == "lrn" else lambda x, _: layer(x), list(
        layer.parameters()
    )


def _moments(x: Tensor, valid: Tensor | None, dims: list[int]) -> tuple[Tensor, Tensor]:
    if valid is None:
        mean = x.mean(dims, keepdim=True)
        return mean, (x - mean).square().mean(dims, keepdim=True)
    count = valid.expand_as(x).sum(dims, keepdim=True)
    mean = (x * valid).sum(dims, keepdim=True) / count
    return mean, ((x - mean) * valid).square().sum(dims, keepdim=True) / count


def _by_scatter(case: Case, layer: Any, x: Tensor, index: Tensor) -> Tensor:
    """As PyG computes them."""
    groups, segments = case.groups if case.method == "group" else x.shape[1], len(x) // ROWS_PER_SEGMENT + 1
    values = widened(x).unflatten(1, (groups, -1))
    count = values.new_zeros(segments).index_add(0, index, values.new_ones(len(x))).clamp_min(1).view(-1, 1, 1)

    def average(rows: Tensor) -> Tensor:
        sums = rows.new_zeros(segments, *rows.shape[1:]).scatter_add(0, index.view(-1, 1, 1).expand_as(rows), rows)
        return sums.mean(2, keepdim=True) / count

    mean = average(values) * layer.mean_scale.unsqueeze(1) if case.method == "graph" else average(values)
    centred = values - mean.index_select(0, index)
    y = (centred / (average(centred.square()) + EPS).sqrt().index_select(0, index)).flatten(1)
    return (y if layer.weight is None else y * layer.weight + layer.bias).to(x.dtype)


def _by_cumsum(layer: Any, x: Tensor) -> Tensor:
    values = widened(x)
    count = torch.arange(1, x.shape[2] + 1, device=x.device) * x.shape[1]
    mean, square = (part.sum(1, keepdim=True).cumsum(2) / count for part in (values, values.square()))
    y = (values - mean) / (square - mean.square() + layer.eps).sqrt()
    return (y * per_channel(layer.gamma, x) + per_channel(layer.beta, x)).to(x.dtype)


def _by_running_moments(layer: Any, x: Tensor) -> Tensor:
    """As Gymnasium's wrapper computes them, though in float32."""
    rows = widened(x.detach()).flatten(0, -2)
    share, step = len(rows) / (layer.count + len(rows)), rows.mean(0) - layer.mean
    layer.var += share * (rows.var(0, correction=0) + (1 - share) * step.square() - layer.var)
    layer.mean += share * step
    layer.count += len(rows)
    return ((x - layer.mean) / (layer.var + layer.eps).sqrt()).to(x.dtype)


def _by_hand(case: Case, layer: Any, x: Tensor, mask: Tensor | None, style: Any) -> Tensor:
    """The methods that torch lacks, in torch's operators. `layer` only lends its parameters."""
    if case.method == "rms":
        grouped = x.unflatten(-1, (case.groups, -1))
        return F.rms_norm(grouped, grouped.shape[-1:], eps=EPS).flatten(-2) * layer.weight
    if case.method in ("cumulative", "running"):
        return (_by_cumsum if case.method == "cumulative" else _by_running_moments)(layer, x)
    if "rms" in case.parts:
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + EPS) * per_channel(layer.weight, x)
    if case.method == "global-response":
        length = (x if mask is None else x * mask.unsqueeze(1)).norm(dim=list(range(2, x.dim())), keepdim=True)
        response = length / (length.mean(1, keepdim=True) + layer.eps)
        return x + torch.addcmul(per_channel(layer.bias, x), per_channel(layer.weight, x), x * response)
    if case.method == "channel":
        return F.layer_norm(x.movedim(1, -1), x.shape[1:2], layer.weight, layer.bias, EPS).movedim(-1, 1)
    values, space = widened(x), list(range(2, x.dim()))
    valid = None if mask is None else mask.unsqueeze(1)

    def standardized(tensor: Tensor, valid: Tensor | None, dims: list[int]) -> Tensor:
        mean, variance = _moments(tensor, valid, dims)
        return (tensor - mean) * torch.rsqrt(variance + EPS)

    if case.method == "adain":
        mean, variance = _moments(widened(style), None, space)
        return (standardized(values, valid, space) * (variance + EPS).sqrt() + mean).to(x.dtype)
    if case.method == "group":
        grouped = values.unflatten(1, (case.groups, -1))
        y = standardized(grouped, None if valid is None else valid.unsqueeze(1), [*space, x.dim()]).flatten(1, 2)
    elif case.method == "batch-instance":
        gate = per_channel(layer.gate, x)
        y = gate * standardized(values, valid, [0, *space]) + (1 - gate) * standardized(values, valid, space)
    elif case.method == "switchable":
        mean, variance = _moments(values, valid, space)
        means = [mean, mean.mean(1, keepdim=True), mean.mean(0, keepdim=True)]
        variances = [
            variance,
            *[(variance + (mean - means[2 - dim]).square()).mean(dim, keepdim=True) for dim in (1, 0)],
        ]
        mixed_mean = sum(share * term for share, term in zip(layer.mean_weight.softmax(0), means, strict=True))
        mixed: Any = sum(share * term for share, term in zip(layer.var_weight.softmax(0), variances, strict=True))
        y = (values - mixed_mean) * torch.rsqrt(mixed + EPS)
    else:
        y = standardized(values, valid, [0, *space] if case.method == "batch" else space)
    if layer.weight is not None:
        y = y * per_channel(layer.weight, x) + per_channel(layer.bias, x)
    return y.to(x.dtype)
