"""Replacing one method with another, and Batch Norm with its synchronized form."""

from typing import Any

from torch import nn

from normkit.errors import ArgumentError
from normkit.internals import BatchNormBase, ConvolutionBase
from normkit.layers import batch_norm
from normkit.layers.encoder import leave_fast_path
from normkit.registry import METHODS, Site, names_with_weight_along
from normkit.spec import checks
from normkit.surgery.convert import convert, obstacle_to_converting
from normkit.surgery.freeze import Frozen, thaw
from normkit.surgery.recognize import Found
from normkit.surgery.rewrite import Only, Report, all_or_nothing, selected_norms

_PER_CHANNEL = (*names_with_weight_along("channels"), "layer")  # among these, "layer" is GroupNorm(1, C)
_PER_ELEMENT = names_with_weight_along("last axes")
_OVER_THE_BATCH = {name for name, method in METHODS.items() if method.uses_batch}
_RANK_SUFFIXES = ("1d", "2d", "3d")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def swap(
    model: nn.Module, source: str, target: str, only: Only = None, *, groups: int = 32, ghost_size: int = 32
) -> Report:
    """Replace the `source` norms with `target` norms, keeping their activations, weights and biases.

    Args:
        model: Changed in place.
        source: Either one of "batch", "instance", "group", "channel", "switchable", "batch-instance", "batch-renorm",
            "ghost-batch", "filter-response" and "layer", which among these is `GroupNorm(1, C)`; or one of "layer",
            "rms" and "dynamic-tanh", over the last axes.
        target: Another of the same list.
        only: Picks layers by name: a glob, several, or a function.
        groups: Group Norm gets the most groups, up to this, that divide the channels.
        ghost_size: That of Ghost Batch Norm.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64))
        >>> report = normkit.swap(model, "batch", "group")
    """
    for method in (source, target):
        if method not in (*_PER_CHANNEL, *_PER_ELEMENT):
            known = dict.fromkeys((*_PER_CHANNEL, *_PER_ELEMENT))
            raise ArgumentError(f"unknown method {method!r}; choose from {', '.join(known)}")
    is_rowwise = not {source, target} <= set(_PER_CHANNEL)
    if is_rowwise and (source == target or not {source, target} <= set(_PER_ELEMENT)):
        raise ArgumentError(
            f"cannot swap {source!r} for {target!r}: {', '.join(_PER_ELEMENT)} go over the last axes, "
            "and can only take each other's place"
        )
    checks.integer("groups", groups)
    checks.integer("ghost_size", ghost_size)

    report = Report("swapped")
    with all_or_nothing(model):
        ranks, before = _spatial_ranks(model), list(model.parameters())
        for found in selected_norms(model, only, report):
            obstacle = obstacle_to_converting(found) or _mismatch(found, source, is_rowwise)
            if obstacle is not None or found.norm is None:
                report.add(found, False, obstacle or "")
                continue
            reference = next(iter([*found.module.parameters(), *found.module.buffers(), *model.parameters()]), None)
            factory = {} if reference is None else {"device": reference.device, "dtype": reference.dtype}
            rank, width = ranks[found.module], found.norm.normalized_shape if is_rowwise else _channels(found)
            if is_rowwise or target != "layer":
                site = Site(width, rank, 1 if is_rowwise else _group_count(width, groups, rank), ghost_size)
                template = _template(found, target, site, factory)
            else:
                template = _template(found, "group", Site(width, groups=1), factory)
            if isinstance(found.module, Frozen) and target not in _OVER_THE_BATCH:
                vars(found.module)["frozen_parameters"] = ()  # the weight and bias stay as they are
                thaw(found.module)
            kept = {"weight": found.norm.weight, "bias": found.norm.bias}
            if found.norm.weight is None:  # a method that always has parameters gets new ones
                kept = {}
            if {found.norm.method, target} <= set(_OVER_THE_BATCH) and found.norm.running_mean is not None:
                kept |= {name: getattr(found.module, name) for name in _STATISTICS if hasattr(found.module, name)}
            convert(found.module, found.norm, template, kept)
            lost = "; its bias is dropped" if target == "rms" and found.norm.bias is not None else ""
            report.add(found, True, f"now {type(template).__name__}({template.extra_repr().split(', eps')[0]}){lost}")
    if report.changed and is_rowwise:
        _leave_fast_paths(model, {module for name, module in model.named_modules() if name in report.changed})
    if report.changed:
        report.notes.append("The model now computes another function and needs fine-tuning.")
        if not {*map(id, model.parameters())} <= {*map(id, before)}:
            report.notes.append("Add the new parameters to the optimizer.")
    return report


def _leave_fast_paths(model: nn.Module, swapped: set[nn.Module]) -> None:
    """In eval, torch's encoder skips its norms' forward, and computes a LayerNorm with a bias from their fields."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and swapped.intersection(module.modules()):
            leave_fast_path(module)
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
            return "it goes over the last axes, so it can only become rms or dynamic-tanh"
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
    convolutions = [module for module in model.modules() if isinstance(module, ConvolutionBase)]
    ranks, latest = {}, len(convolutions[0].kernel_size) if convolutions else 2
    for module in model.modules():
        latest = len(module.kernel_size) if isinstance(module, ConvolutionBase) else latest
        names = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith(("torch.", "normkit."))]
        ranks[module] = next((int(name[-2]) for name in names if name.endswith(_RANK_SUFFIXES)), latest)
    return ranks


def _group_count(channels: int, most: int, rank: int) -> int:
    """1-D input may have a single position, where a group of few channels would carry almost no information."""
    most = max(1, min(most, channels // (8 if rank == 1 else 2)))
    return next(count for count in range(most, 0, -1) if channels % count == 0)


def _template(found: Found, target: str, site: Site, factory: dict[str, Any]) -> nn.Module:
    norm, method = found.norm, METHODS[target]
    assert norm is not None
    is_affine, default_eps = norm.weight is not None, 2.0**-23 if norm.method == "rms" else 1e-5
    options = {"affine": is_affine, "elementwise_affine": is_affine, "momentum": getattr(found.module, "momentum", 0.1)}
    options["eps"] = default_eps if norm.eps is None or norm.method == "dynamic-tanh" else norm.eps
    template: Any = method.build(site, **{name: options[name] for name in method.options}, **factory)
    has_rank = any(kind.__name__.endswith(_RANK_SUFFIXES) for kind in type(found.module).__mro__)
    if target == "instance":  # or it would take a batch of lower rank for one unbatched sample
        template.dimensions = (site.rank + 2,)
    elif method.uses_batch and ("dimensions" in vars(found.module) or not has_rank):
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
            elif not isinstance(module, BatchNormBase):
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
