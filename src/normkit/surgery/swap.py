"""Replacing one method with another, and Batch Norm with its synchronized form."""

from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd

from normkit.errors import ArgumentError
from normkit.layers import across, batch_instance_norm, batch_norm, instance_norm, rowwise, switchable_norm
from normkit.layers.group_norm import GroupNorm
from normkit.ops import checks
from normkit.surgery.convert import convert, obstacle_to_converting
from normkit.surgery.freeze import Frozen, thaw
from normkit.surgery.recognize import Found, Norm
from normkit.surgery.rewrite import Only, Report, all_or_nothing, selected_norms

_RANKED = {
    "batch": (batch_norm, "BatchNorm"),
    "instance": (instance_norm, "InstanceNorm"),
    "switchable": (switchable_norm, "SwitchableNorm"),
    "batch-instance": (batch_instance_norm, "BatchInstanceNorm"),
}
_PER_CHANNEL = (*_RANKED, "group", "layer", "channel")
_PER_ELEMENT = ("layer", "rms")
_OVER_THE_BATCH = ("batch", "switchable", "batch-instance")
_RANK_SUFFIXES = ("1d", "2d", "3d")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def swap(model: nn.Module, source: str, target: str, only: Only = None, *, groups: int = 32) -> Report:
    """Replace the `source` norms with `target` norms, keeping their activations, weights and biases.

    Methods are "batch", "instance", "group", "layer", "channel", "switchable" and "batch-instance", among which "layer"
    is `GroupNorm(1, C)`; or "layer" and "rms", over the last axes. `only` picks layers by name: a glob, several, or a
    function. Group Norm gets the most groups, up to `groups`, that divide the channels.
    """
    for method in (source, target):
        if method not in (*_PER_CHANNEL, "rms"):
            raise ArgumentError(f"unknown method {method!r}; choose from {', '.join(_PER_CHANNEL)}, rms")
    is_rowwise = "rms" in (source, target)
    if is_rowwise and {source, target} != set(_PER_ELEMENT):
        raise ArgumentError(f"cannot swap {source!r} for {target!r}: rms goes over the last axes, like layer alone")
    checks.integer("groups", groups)

    report = Report("swapped")
    with all_or_nothing(model):
        ranks = _spatial_ranks(model)
        for found in selected_norms(model, only, report):
            obstacle = obstacle_to_converting(found) or _mismatch(found, source, is_rowwise)
            if obstacle is not None or found.norm is None:
                report.add(found, False, obstacle or "")
                continue
            reference = next(iter([*found.module.parameters(), *found.module.buffers(), *model.parameters()]), None)
            factory = {} if reference is None else {"device": reference.device, "dtype": reference.dtype}
            if is_rowwise:
                template = _rowwise_template(found.norm, target, factory)
            else:
                template = _channelwise_template(found, target, ranks[found.module], groups, factory)
            if isinstance(found.module, Frozen) and target not in _OVER_THE_BATCH:
                vars(found.module)["frozen_parameters"] = ()  # the weight and bias stay as they are
                thaw(found.module)
            kept = {"weight": found.norm.weight, "bias": found.norm.bias}
            if {found.norm.method, target} <= set(_OVER_THE_BATCH) and found.norm.running_mean is not None:
                kept |= {name: getattr(found.module, name) for name in _STATISTICS if hasattr(found.module, name)}
            convert(found.module, found.norm, template, kept)
            lost = "; its bias is dropped" if target == "rms" and found.norm.bias is not None else ""
            report.add(found, True, f"now {type(template).__name__}({template.extra_repr().split(', eps')[0]}){lost}")
    if report.changed and is_rowwise:
        _leave_fast_paths(model, {module for name, module in model.named_modules() if name in report.changed})
    if report.changed:
        report.notes.append("The model now computes another function and needs fine-tuning.")
        if target in ("switchable", "batch-instance"):
            report.notes.append("Add the new gates to the optimizer.")
    return report


def _leave_fast_paths(model: nn.Module, swapped: set[nn.Module]) -> None:
    """In eval, torch's encoder skips its norms' forward, and computes a LayerNorm with a bias from their fields."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and swapped.intersection(module.modules()):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and swapped.intersection(module.modules()):
            module.use_nested_tensor = False


def _channels(found: Found) -> Any:
    assert found.norm is not None
    sizes = [tensor.numel() for tensor in (found.norm.weight, found.norm.running_mean) if tensor is not None]
    return sizes[0] if sizes else getattr(found.module, "num_features", getattr(found.module, "num_channels", None))


def _mismatch(found: Found, source: str, is_rowwise: bool) -> str | None:
    norm = found.norm
    assert norm is not None
    if source == "layer" and not is_rowwise:
        if norm.method == "layer":
            return "it goes over the last axes, so it can only become rms"
        source = "group" if norm.num_groups == 1 else source
    if norm.method != source:
        return f"it is a {norm.method} norm"
    if (norm.normalized_shape if is_rowwise else _channels(found)) is None:
        return "its width is unknown"
    parameters = [tensor for tensor in (norm.weight, norm.bias) if tensor is not None]
    if norm.is_fixed or not all(isinstance(p, nn.Parameter) and (is_rowwise or p.dim() == 1) for p in parameters):
        return "its weight and bias are not parameters of the usual shape"
    return None


def _spatial_ranks(model: nn.Module) -> dict[nn.Module, int]:
    """A norm's rank is that of its class or, for Group Norm, which has none, of the convolution nearest before it."""
    convolutions = [module for module in model.modules() if isinstance(module, _ConvNd)]
    ranks, latest = {}, len(convolutions[0].kernel_size) if convolutions else 2
    for module in model.modules():
        latest = len(module.kernel_size) if isinstance(module, _ConvNd) else latest
        names = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith(("torch.", "normkit."))]
        ranks[module] = next((int(name[-2]) for name in names if name.endswith(_RANK_SUFFIXES)), latest)
    return ranks


def _group_count(channels: int, most: int, rank: int) -> int:
    """1-D input may have a single position, where a group of few channels would carry almost no information."""
    most = max(1, min(most, channels // (8 if rank == 1 else 2)))
    return next(count for count in range(most, 0, -1) if channels % count == 0)


def _rowwise_template(norm: Norm, target: str, factory: dict[str, Any]) -> nn.Module:
    kind = rowwise.RMSNorm if target == "rms" else rowwise.LayerNorm
    return kind(norm.normalized_shape, 2.0**-23 if norm.eps is None else norm.eps, norm.weight is not None, **factory)


def _channelwise_template(found: Found, target: str, rank: int, groups: int, factory: dict[str, Any]) -> nn.Module:
    assert found.norm is not None
    channels, options = _channels(found), {"eps": found.norm.eps, "affine": found.norm.weight is not None, **factory}
    if target == "channel":
        return across.ChannelNorm(channels, **options)
    if target in ("group", "layer"):
        return GroupNorm(1 if target == "layer" else _group_count(channels, groups, rank), channels, **options)
    package, name = _RANKED[target]
    template = getattr(package, f"{name}{rank}d")(channels, momentum=getattr(found.module, "momentum", 0.1), **options)
    if target == "instance":  # or it would take a batch of lower rank for one unbatched sample
        template.dimensions = (rank + 2,)
    elif "dimensions" in vars(found.module) or not any(
        kind.__name__.endswith(_RANK_SUFFIXES) for kind in type(found.module).__mro__
    ):
        template.dimensions = (2, 3, 4, 5)  # the rank was only a guess
    return template


def sync(model: nn.Module, process_group: Any = None, only: Only = None) -> Report:
    """Convert Batch Norm to `normkit.SyncBatchNorm`, keeping parameters, statistics and activations."""
    report = Report("synchronized")
    with all_or_nothing(model):
        for found in selected_norms(model, only, report):
            module: Any = found.module
            norm, obstacle = found.norm, obstacle_to_converting(found)
            if norm is None or obstacle is not None:
                report.add(found, False, obstacle or "")
            elif norm.method != "batch" or norm.is_fixed:
                report.add(found, False, "its statistics are fixed" if norm.is_fixed else f"it is a {norm.method} norm")
            elif not isinstance(module, nn.modules.batchnorm._BatchNorm):
                report.add(found, False, "it lacks the fields of torch's BatchNorm")
            else:
                group = getattr(module, "process_group", None) if process_group is None else process_group
                options = norm.eps, module.momentum, module.affine, module.track_running_stats, group
                device = "cpu" if norm.running_mean is None else norm.running_mean.device
                template = batch_norm.SyncBatchNorm(module.num_features, *options, device=device)
                convert(
                    module, norm, template, {name: getattr(module, name) for name in ("weight", "bias", *_STATISTICS)}
                )
                report.add(found, True, "")
    return report
