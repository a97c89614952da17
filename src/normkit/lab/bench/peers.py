"""Each case twice: with normkit's layer, and as a user would write it with torch alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normkit
from normkit.lab.bench.cases import CHANNELWISE, ROWWISE, Case
from normkit.reference.activation import activate
from normkit.reference.moments import widened
from normkit.spec.activations import parse
from normkit.spec.layout import per_channel

EPS = 1e-5

Contestant = Callable[..., Any]  # of x, the addend, the mask and the style; each but x may be None


def _layer(case: Case, library: Any) -> nn.Module | None:
    """The case's layer from `normkit` or `torch.nn`, if that has it."""
    width, rank = case.shape[-1 if case.method in ROWWISE else 1], f"{max(1, len(case.shape) - 2)}d"
    constructors: dict[str, tuple[str, list[Any]]] = {
        "layer": ("LayerNorm", [width]),
        "rms": ("RMSNorm", [width, EPS]),
        "batch": ("BatchNorm" + rank, [width]),
        "instance": ("InstanceNorm" + rank, [width]),
        "group": ("GroupNorm", [case.groups, width]),
        "switchable": ("SwitchableNorm" + rank, [width]),
        "batch-instance": ("BatchInstanceNorm" + rank, [width]),
        "adain": ("AdaptiveInstanceNorm", []),
        "lrn": ("LocalResponseNorm", [5]),
        "channel": ("ChannelNorm", [width]),
    }
    name, arguments = constructors[case.method]
    return getattr(library, name)(*arguments) if hasattr(library, name) else None


def _placed(layer: nn.Module, case: Case, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Layers with running statistics stay in float32, as in mixed-precision training. The others follow the input."""
    return layer.to(device, torch.promote_types(dtype, torch.float32) if hasattr(layer, "running_mean") else dtype)


def with_normkit(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Contestant, list[nn.Parameter]]:
    layer = _placed(_layer(case, normkit), case, dtype, device)  # type: ignore[arg-type]

    def rowwise(x: Tensor, addend: Tensor | None, mask: None, style: None) -> Any:
        return layer(x) if addend is None else layer(x, residual=addend)

    def channelwise(x: Tensor, addend: Tensor | None, mask: Tensor | None, style: Tensor | None) -> Any:
        inputs = (x,) if style is None else (x, style)
        return layer(*inputs, act=case.act, skip=addend, mask=mask)

    return channelwise if case.method in CHANNELWISE else rowwise, list(layer.parameters())


def with_torch(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Contestant, list[nn.Parameter]]:
    own = None if case.masked else _layer(case, nn)
    layer = _placed(own or _layer(case, normkit), case, dtype, device)  # type: ignore[arg-type]

    def rowwise(x: Tensor, addend: Tensor | None, mask: None, style: None) -> Any:
        if addend is None:
            return layer(x)
        total = x + addend
        return layer(total), total

    def channelwise(x: Tensor, addend: Tensor | None, mask: Tensor | None, style: Tensor | None) -> Any:
        if case.method == "lrn":  # torch's has no half-precision kernel on the CPU
            return layer(widened(x)).to(x.dtype)
        y = layer(x) if own is not None else _by_hand(case, layer, x, mask, style)
        if addend is not None:
            y = y + addend
        if case.act is not None:
            y = activate(y, *parse(case.act))
        return y if mask is None else y * mask.unsqueeze(1)

    return rowwise if case.method in ROWWISE else channelwise, list(layer.parameters())


def _moments(x: Tensor, valid: Tensor | None, dims: list[int]) -> tuple[Tensor, Tensor]:
    if valid is None:
        mean = x.mean(dims, keepdim=True)
        return mean, (x - mean).square().mean(dims, keepdim=True)
    count = valid.expand_as(x).sum(dims, keepdim=True)
    mean = (x * valid).sum(dims, keepdim=True) / count
    return mean, ((x - mean) * valid).square().sum(dims, keepdim=True) / count


def _by_hand(case: Case, layer: Any, x: Tensor, mask: Tensor | None, style: Any) -> Tensor:
    """The methods that torch lacks, in torch's operators. `layer` only lends its parameters."""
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
