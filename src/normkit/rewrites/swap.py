"""Replacing one method with another."""

import dataclasses
import functools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normkit.analysis.checking import all_or_nothing, outputs_of, require_values
from normkit.analysis.mixins import Mixin, add_mixin
from normkit.analysis.recognize import Found, Norm, find_norms, output_dtype
from normkit.analysis.report import Only, Report, selected_norms
from normkit.errors import ArgumentError, RewriteError
from normkit.layers.encoder import leave_fast_path
from normkit.layers.rowwise import RMSNorm
from normkit.registry import METHODS, Site, method_of, names_with_weight_along
from normkit.rewrites import labels
from normkit.rewrites.checkpoints import load_whole, read_state_dict
from normkit.rewrites.convert import STATISTICS, InWeightDtype, convert, why_not_convertible
from normkit.rewrites.freeze import release_statistics
from normkit.rewrites.requirements import Requirements, rank_of_class
from normkit.spec import checks
from normkit.state import Example, offloaded_modules, uncompiled

_PER_CHANNEL = (*names_with_weight_along("channels"), "layer")  # among these, "layer" is GroupNorm(1, C)
_PER_ELEMENT = names_with_weight_along("last axes")
_OVER_THE_BATCH = {name for name, method in METHODS.items() if method.uses_batch}
_OVER_THE_POSITIONS = {"instance", "batch-instance"}


def swap(
    model: nn.Module,
    source: str,
    target: str,
    only: Only = None,
    *,
    groups: int = 32,
    ghost_size: int = 32,
    example_inputs: Any = None,
    kwargs: Mapping[str, Any] | None = None,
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
        example_inputs: A tuple of arguments, which shows the shape of each norm's input. Instance Norm may need it.
        kwargs: The example's keyword arguments.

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

    example = None if example_inputs is None and kwargs is None else Example.of(example_inputs, kwargs)
    return _swap(model, source, target, only, groups, ghost_size, example)


def _swap(
    model: nn.Module,
    source: str,
    target: str,
    only: Only,
    groups: int = 32,
    ghost_size: int = 32,
    example: Example | None = None,
    is_known_to_fit: bool = False,
) -> Report:
    report, is_rowwise = Report("swapped"), not {source, target} <= set(_PER_CHANNEL)
    with all_or_nothing(model) as assign, uncompiled():
        if example is not None:
            require_values(model)
        norms, offloaded = [*map(_as_rms, selected_norms(model, only, report))], offloaded_modules(model)
        skip_reasons = {
            found.module: _mismatch(found, source, target, is_rowwise) or why_not_convertible(found, offloaded)
            for found in norms
        }
        requirements = Requirements(
            model, [module for module, skip_reason in skip_reasons.items() if skip_reason is None], example
        )
        swapper, before = (
            _Swapper(model, requirements, assign, groups, ghost_size, is_known_to_fit),
            list(model.parameters()),
        )
        for found in norms:
            was_layer_norm = isinstance(found.module, nn.LayerNorm)
            skip_reason = skip_reasons[found.module] or swapper.swap(found, target, is_rowwise)
            if was_layer_norm and not isinstance(found.module, nn.LayerNorm):
                report.notes += _exempt_from_decay(model, found, report)
            now = f"now {type(found.module).__name__}({found.module.extra_repr().split(', eps')[0]})"
            report.add(found, skip_reason is None, skip_reason or now)
        swapped = {*map(model.get_submodule, report.changed)}
        if is_rowwise:
            _leave_fast_paths(model, swapped)
        _stop_fusing(model, swapper.had_statistics)
        _refuse_unsafe_saving(model, swapped, swapper.with_weights)
        if example is not None:
            try:
                outputs_of(model, example)
            except Exception as error:
                raise RewriteError(
                    f"the swapped model fails on the example, so it was left as it was: {error}"
                ) from error
    if report.changed:
        report.notes.append("The model now computes another function and needs fine-tuning.")
        report.notes.append("What it saves from now on loads with normkit.load_swapped, and not with from_pretrained.")
        if not {*map(id, model.parameters())} <= {*map(id, before)}:
            report.notes.append("Add the new parameters to the optimizer.")
    return report


def load_swapped(model: nn.Module, state_dict: Mapping[str, Tensor] | str | os.PathLike[str]) -> Report:
    """Repeat the swaps that a checkpoint was saved after, and load it.

    Args:
        model: As it was built, or swapped already. It is changed in place.
        state_dict: Or the path of a file that `torch.save` or safetensors wrote, or of a folder from `save_pretrained`.
            One that an older normkit saved does not name its swaps, so the model must have had them.

    Example:
        >>> trained, fresh = torch.nn.LayerNorm(8), torch.nn.LayerNorm(8)
        >>> report = normkit.swap(trained, "layer", "rms")
        >>> normkit.load_swapped(fresh, trained.state_dict()).changed
        ['']
    """
    state, report = read_state_dict(state_dict), Report("swapped")
    with all_or_nothing(model):
        wanted: dict[tuple[str, str], set[str]] = defaultdict(set)
        for found in map(_as_rms, find_norms(model)):
            key, own = f"{found.name}.{labels.LABEL}".lstrip("."), vars(found.module).get(labels.LABEL)
            if (
                own is not None
                and key not in state
                and any(name.startswith(key.removesuffix(labels.LABEL)) for name in state)
            ):
                state[key] = own
            if (
                key in state
                and found.norm is not None
                and (own is None or labels.decoded(own) != labels.decoded(state[key]))
            ):
                wanted[found.norm.method, labels.decoded(state[key])].add(found.name)
        for (source, text), names in wanted.items():
            target, _, size = text.partition(" ")
            source, target = ("rms", "layer") if source == target == "channel" else (source, target)
            sizes: Any = {"groups" if target == "group" else "ghost_size": int(size)} if size else {}
            done = _swap(model, source, target, names.__contains__, is_known_to_fit=True, **sizes)
            report.entries += [entry for entry in done if entry.layer in names]
        load_whole(model, state)
    return report


def _refuse_unsafe_saving(model: nn.Module, swapped: set[nn.Module], with_weights: set[nn.Module]) -> None:
    """`from_pretrained` notices a swap only by the shape of a weight that it knows."""
    for holder in (module for module in model.modules() if hasattr(type(module), "save_pretrained")):
        inside = set(holder.modules())
        earlier = {each for each in inside - swapped if labels.LABEL in vars(each) and each.weight is not None}
        if inside & swapped and not (inside & with_weights or earlier):
            vars(holder)["save_pretrained"] = labels.refuse_saving


class InPlaceOfLayerNorm(Mixin, nn.LayerNorm):
    """Trainer exempts a norm from weight decay by this class, unless its name says "norm". Pickles name it."""

    comes_last = True


def _exempt_from_decay(model: nn.Module, found: Found, report: Report) -> list[str]:
    if re.search(r"(?i)(layer|rms|_|\b)norm\b", found.name) is None and any(
        hasattr(each, "save_pretrained") for each in model.modules()
    ):
        add_mixin(found.module, InPlaceOfLayerNorm)
        return []
    note = "Code that exempts nn.LayerNorm from weight decay must now name the new class too."
    return [note] * (note not in report.notes and not hasattr(model, "save_pretrained"))


def _stop_fusing(model: nn.Module, had_statistics: set[nn.Module]) -> None:
    """A library's `fuse()`, which YOLO calls before it predicts, would ask the new norms for running statistics."""
    unfusable = {
        norm
        for norm in had_statistics
        if not getattr(method_of(norm), "is_affine_in_eval", False) or norm.running_mean is None
    }
    holder = next(
        (m for m in model.modules() if hasattr(type(m), "fuse") and not unfusable.isdisjoint(m.modules())), None
    )
    if holder is not None and hasattr(type(holder), "is_fused"):
        vars(holder)["fuse"] = functools.partial(_unchanged, holder)


def _unchanged(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Pickles name this function."""
    return model


def _leave_fast_paths(model: nn.Module, swapped: set[nn.Module]) -> None:
    """In eval, torch's encoder skips its norms' forward, and computes a LayerNorm with a bias from their fields."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and swapped.intersection(module.modules()):
            leave_fast_path(module)
        elif isinstance(module, nn.TransformerEncoder) and swapped.intersection(module.modules()):
            module.use_nested_tensor = False


def _as_rms(found: Found) -> Found:
    """An L2 norm times √width, as in video autoencoders, is an RMS norm. Its eps bounds the length, and is dropped."""
    norm = found.norm
    if norm is None or norm.axis is None or norm.weight is None:
        return found
    if not math.isclose(norm.factor, math.sqrt(norm.weight.numel())):
        return found
    method = "rms" if norm.axis == -1 else "channel"
    return found._replace(norm=dataclasses.replace(norm, method=method, factor=1.0, eps=None))


def _mismatch(found: Found, source: str, target: str, is_rowwise: bool) -> str | None:
    norm = found.norm
    if norm is None:
        return found.reason
    if source == "layer" and not is_rowwise:
        if norm.method == "layer":
            return "it goes over the last axes, so it can only become rms or dynamic-tanh"
        source = "group" if norm.num_groups == 1 else source
    is_centring = (source, target, norm.method) == ("rms", "layer", "channel") and not norm.is_centred
    return None if norm.method == source or is_centring else f"it is a {norm.method} norm"


def _group_count(channels: int, most: int, rank: int) -> int:
    """1-D input may have a single position, where a group of few channels would carry almost no information."""
    most = max(1, min(most, channels // (8 if rank == 1 else 2)))
    return next(count for count in range(most, 0, -1) if channels % count == 0)


class _Swapper:
    def __init__(
        self,
        model: nn.Module,
        requirements: Requirements,
        assign: Callable[[Tensor, Tensor], None],
        groups: int,
        ghost_size: int,
        is_known_to_fit: bool,
    ) -> None:
        self.is_known_to_fit = is_known_to_fit
        self._requirements, self._assign, self._groups, self._ghost_size = requirements, assign, groups, ghost_size
        self._owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
        floats = (tensor for tensor in model.parameters() if tensor.is_floating_point())
        self._reference = next(floats, None)
        self.had_statistics: set[nn.Module] = set()
        self.with_weights: set[nn.Module] = set()  # those that had a tensor named "weight" before, and have one now

    def swap(self, found: Found, target: str, is_rowwise: bool) -> str | None:
        """Gives the skip reason, if there is one."""
        module, norm = found.module, found.norm
        assert norm is not None
        if is_rowwise and norm.method == "channel":
            target, is_rowwise = "channel", False
        width = self._row(found) if is_rowwise else _channels(found)
        if width is None:
            return "its width is unknown" + "; example_inputs= would tell" * is_rowwise
        if (
            target in _OVER_THE_POSITIONS
            and not self.is_known_to_fit
            and (skip_reason := self._requirements.lack_of_space(module))
        ):
            return skip_reason
        template = self._template(found, target, width, is_rowwise)
        if skip_reason := self._requirements.unmet_by(found, template):
            return skip_reason
        follows_weight = is_rowwise and norm.weight is not None and not norm.is_ours
        follows_weight = follows_weight and output_dtype(module, torch.float32, torch.bfloat16) is torch.bfloat16

        old_names = {id(tensor): name for name, tensor in module.named_parameters(recurse=False)}
        kept = self._kept(found, target, template)
        if "running_mean" not in kept:
            release_statistics(module)
        if "frozen_parameters" in vars(module):
            roles = {old_names.get(id(norm.weight)): "weight", old_names.get(id(norm.bias)): "bias"}
            vars(module)["frozen_parameters"] = tuple(
                roles.get(name, name) for name in vars(module)["frozen_parameters"]
            )
        source, version = _described(norm.method, module, norm.num_groups), module._version
        if "weight" in kept and getattr(module, "weight", None) is norm.weight:
            self.with_weights.add(module)
        if norm.running_mean is not None:
            self.had_statistics.add(module)
        convert(module, norm, template, kept, [InWeightDtype] * follows_weight)
        text = _described(method_of(template).name, template, getattr(template, "num_groups", None))  # type: ignore[union-attr]
        labels.label(
            module,
            text,
            source + "*" * (norm.method == "channel" and not norm.is_centred),
            norm.unit_offset or norm.factor != 1,
            version,
        )
        return None

    def _row(self, found: Found) -> Any:
        assert found.norm is not None
        shape = found.norm.normalized_shape
        if shape is None:  # it has no weight
            size = getattr(found.module, "dim", None)
            return self._requirements.last_size(found.module) or (size[-1] if isinstance(size, torch.Size) else None)
        # Axes of size 1 in front only make a weight broadcast.
        shape = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
        return shape[-1:] if math.prod(shape) == shape[-1] and not hasattr(found.module, "normalized_shape") else shape

    def _template(self, found: Found, target: str, width: Any, is_rowwise: bool) -> nn.Module:
        module, norm, rank = found.module, found.norm, self._requirements.rank(found.module)
        assert norm is not None
        groups = 1 if is_rowwise or target == "layer" else _group_count(width, self._groups, rank)
        method = METHODS["group" if target == "layer" and not is_rowwise else target]
        is_affine = norm.weight is not None or norm.bias is not None
        default_eps = 2.0**-23 if not norm.is_centred else 1e-5
        options: dict[str, Any] = {"affine": is_affine, "elementwise_affine": is_affine}
        options["momentum"] = getattr(module, "momentum", 0.1)
        options["eps"] = default_eps if norm.eps is None or norm.method == "dynamic-tanh" else norm.eps
        options = {name: options[name] for name in method.options}
        tensors = norm.weight, norm.bias, norm.running_mean, self._reference
        if (like := next((tensor for tensor in tensors if tensor is not None), None)) is not None:
            options |= {"device": like.device, "dtype": like.dtype}
        if RMSNorm in method.classes:
            options["bias"] = norm.bias is not None
        template: Any = method.build(Site(width, rank, groups, self._ghost_size), **options)

        is_any_rank = "dimensions" in vars(module) or rank_of_class(module) is None
        if target in _OVER_THE_POSITIONS:
            template.dimensions = (3, 4, 5) if is_any_rank else (rank + 2,)
            template.takes_only_batches = True  # or it would take a batch of lower rank for one sample
        elif method.uses_batch and is_any_rank:
            template.dimensions = (2, 3, 4, 5)
        return template

    def _kept(self, found: Found, target: str, template: nn.Module) -> dict[str, Tensor | None]:
        """The tensors of the norm, as the template would hold them."""
        module, norm = found.module, found.norm
        assert norm is not None
        kept: dict[str, Tensor | None] = {}
        if norm.method == target and norm.is_ours:
            kept |= module.named_parameters(recurse=False)
        if norm.weight is not None:  # otherwise a method that always has parameters gets new ones
            kept["weight"] = self._weight(norm, template.weight.shape)
            if target != "filter-response":  # which cannot do without a bias
                kept["bias"] = None
        if norm.bias is not None:
            kept["bias"] = _as_parameter(norm.bias, template.weight.shape)
        if {norm.method, target} <= _OVER_THE_BATCH and norm.running_mean is not None and norm.running_var is not None:
            statistics = norm.running_mean, norm.running_var, module._buffers.get("num_batches_tracked")
            for name, tensor in zip(STATISTICS, statistics, strict=True):
                if tensor is not None:
                    kept[name] = (
                        tensor if tensor.dim() < 2 and not isinstance(tensor, nn.Parameter) else tensor.data.flatten()
                    )
        return kept

    def _weight(self, norm: Norm, shape: Any) -> Tensor:
        assert norm.weight is not None
        weight = _as_parameter(norm.weight, shape)
        if norm.unit_offset or norm.factor != 1:
            if self._owners[id(weight)] > 1:  # the others go on reading it in the old way
                weight = nn.Parameter(weight.data, weight.requires_grad)
            self._assign(weight, (weight + norm.unit_offset) * norm.factor)
        return weight


def _described(method: str, module: nn.Module, groups: int | None) -> str:
    size = groups if method == "group" else getattr(module, "ghost_size", None) if method == "ghost-batch" else None
    return method if size is None else f"{method} {size}"


def _channels(found: Found) -> Any:
    assert found.norm is not None
    sizes = [t.numel() for t in (found.norm.weight, found.norm.bias, found.norm.running_mean) if t is not None]
    return sizes[0] if sizes else getattr(found.module, "num_features", getattr(found.module, "num_channels", None))


def _as_parameter(tensor: Tensor, shape: Any) -> nn.Parameter:
    """The very object where it can be. A frozen Batch Norm's buffer begins to train."""
    if isinstance(tensor, nn.Parameter) and tensor.shape == shape:
        return tensor
    return nn.Parameter(tensor.reshape(shape).clone(), tensor.requires_grad or not isinstance(tensor, nn.Parameter))
