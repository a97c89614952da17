"""Merging eval-mode Batch Norm into the layer before it, and weight and spectral norm into their weights."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit.acceleration.accelerate import decelerate
from normkit.analysis.checking import all_or_nothing, outputs_of, require_values, verify
from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.recognize import Found, Norm, instance_forward
from normkit.analysis.report import Only, Report, selected_norms
from normkit.analysis.source.closing import close, is_any_held
from normkit.analysis.source.settings import pin, switches_of
from normkit.errors import ArgumentError
from normkit.ops.select import backend
from normkit.registry import METHODS
from normkit.rewrites.baking import HOOKED_NORMS, bake, computations, current_value, is_weight_norm
from normkit.rewrites.convert import OFFLOADED, ensure_bias, loading_note, remove, why_not_convertible
from normkit.rewrites.dataflow import Dataflow
from normkit.rewrites.guards import hold_places, hold_ranks
from normkit.rewrites.pairing import Members, Pairs, check_other_paths
from normkit.state import LINEAR_LAYERS, Example, offloaded_modules, uncompiled, untouched, with_gradients_if_needed
from normkit.weights.parametrization import Units

_FOLDABLE = [name for name, method in METHODS.items() if method.is_affine_in_eval]
_IN_TRAINING = "it is in training mode; call model.eval() first"


def fold(
    model: nn.Module,
    example_inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    only: Only = None,
    trust_example: bool = False,
) -> Report:
    """Merge each eval-mode Batch Norm into the convolution or linear layer that feeds it, where that is exact.

    Weights under weight norm, spectral norm or weight standardization become plain parameters. The example shows which
    layer feeds which norm, and the model's source must show that this holds on its other paths too.

    Args:
        model: Changed in place.
        example_inputs: A tuple of arguments. The outputs before and after are compared.
        kwargs: The example's keyword arguments.
        only: Picks norms, and layers with a weight norm, by name: a glob, several, or a function.
        trust_example: Do not read the source, and guard nothing. Paths that the example does not take may then give
            wrong results.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).eval()
        >>> normkit.fold(model, (torch.randn(1, 3, 8, 8),)).changed
        ['1']
    """
    report, example = Report("folded"), Example.of(example_inputs, kwargs)
    with all_or_nothing(model) as assign, uncompiled():
        require_values(model)
        weight_norms = list(_weight_norms(model))
        selected = list(selected_norms(model, only, report, weight_norms))
        norms = [found for found in selected if found not in weight_norms]
        before, offloaded = outputs_of(model, example), offloaded_modules(model)
        flow = with_gradients_if_needed(functools.partial(_observe, model, example, {found.module for found in norms}))
        owners = Counter(p.data_ptr() for module in model.modules() for p in module.parameters(recurse=False))
        skip_reasons = {
            found.module: _skip_reason_in_norm(found, offloaded)
            or _skip_reason_in_flow(found.module, flow, owners, offloaded)
            for found in norms
        }
        sources: Any = {
            norm: flow.sources[norm][0] for norm, skip_reason in skip_reasons.items() if skip_reason is None
        }
        settings: Members = []
        if sources and not trust_example:
            pairs = {norm: source.output.layer for norm, source in sources.items()}
            on_other_paths, settings, closed = check_other_paths(
                model, pairs, functools.partial(_can_do_without, model, example)
            )
            skip_reasons |= on_other_paths
            report.notes += _close(closed)

        names, touched = {module: name for name, module in model.named_modules()}, []
        folded: dict[nn.Module, nn.Module] = {}  # each norm's layer
        for found in norms:
            skip_reason, source = skip_reasons[found.module], sources.get(found.module)
            if skip_reason is None and found.norm is not None:
                skip_reason = _merge(source.output.layer, found.norm, source.channels, assign)
                if skip_reason is None:
                    settings += [] if trust_example else [(found.module, name) for name in switches_of(found.module)]
                    remove(found.module, found.norm)
                    touched.append(source.output.layer)
                    folded[found.module] = source.output.layer
            report.add(found, skip_reason is None, skip_reason or f"into {names[touched[-1]] or 'the model'}")
        if not trust_example:
            _guard(model, folded, flow)
        for found in selected:
            if found in weight_norms and found.module not in touched:
                if (skip_reason := _why_not_bakeable(model, found, offloaded)) is None:
                    bake(found.module)
                    touched.append(found.module)
                report.add(found, skip_reason is None, skip_reason or "into a plain weight")
        report.notes += [*_pin(settings), verify(model, example, before, touched), *loading_note(model, report)]
    return report


def _observe(model: nn.Module, example: Example, norms: set[nn.Module]) -> Dataflow:
    flow, offloaded = Dataflow(), offloaded_modules(model)
    # The kernels would read a tensor without any call that can be watched.
    with untouched(model), parametrize.cached(), backend("reference"):
        decelerate(model)
        for module in model.modules():
            # A stand-in shows whether the layer's forward would use the bias that folding gives it.
            if isinstance(module, LINEAR_LAYERS) and module not in offloaded:
                ensure_bias(module)
        with flow.watching(model, norms):
            _result = example.run(model)  # held, so that an output of the model counts as a use
    return flow


def _guard(model: nn.Module, folded: Pairs, flow: Dataflow) -> None:
    for norm, layer in folded.items():
        if isinstance(layer, (nn.Linear, nn.Conv1d)):  # BatchNorm1d takes their output at two ranks
            hold_ranks(norm, {source.rank for source in flow.sources[norm] if source is not None})
    hold_places(model, folded)


def _pin(settings: Members) -> list[str]:
    """Gives the note for the report."""
    for module, name in settings:
        pin(module, name)
    return [f"The fold relies on {_listed(settings)}, which can no longer be changed."] * bool(settings)


def _close(methods: Members) -> list[str]:
    """Gives the note for the report."""
    for module, name in methods:
        close(module, name)
    return [f"{_listed(methods)} would part a folded pair, and can no longer be called."] * bool(methods)


def _listed(members: Members) -> str:
    return ", ".join(dict.fromkeys(f"{type(module).__name__}.{name}" for module, name in members))


def _can_do_without(model: nn.Module, example: Example, methods: Members) -> bool:
    """The source shows neither a method that the user holds, nor one that is called by a computed name."""
    if is_any_held(methods):
        return False
    with untouched(model):
        _close(methods)
        try:
            outputs_of(model, example)
        except ArgumentError:
            return False
    return True


def _has_hooks(module: nn.Module) -> bool:
    before = [hook for hook in module._forward_pre_hooks.values() if not isinstance(hook, HOOKED_NORMS)]
    return bool(before or module._forward_hooks or module._backward_hooks or instance_forward(module))


def _skip_reason_in_norm(found: Found, offloaded: set[nn.Module]) -> str | None:
    norm, module = found.norm, found.module
    if norm is None:
        return found.reason
    is_untracked = norm.method == "instance" and not getattr(module, "track_running_stats", True)
    if norm.method not in _FOLDABLE or norm.running_mean is None or norm.ignores_mode or is_untracked:
        return "it takes its statistics from its input"
    if (skip_reason := why_not_convertible(found, offloaded)) is not None:
        return skip_reason
    if module.training and not norm.is_fixed:
        return _IN_TRAINING
    variance: Any = norm.running_var
    if not (norm.running_mean.isfinite().all() and variance.isfinite().all()):
        return "its statistics are not finite; normkit.recalibrate mends them"
    if (variance < 0).any() or (variance.cpu().double() + norm.eps <= 0).any():
        return "its running variance is negative, or zero without an eps; normkit.recalibrate mends it"
    return "it has hooks" if _has_hooks(module) else None


def _skip_reason_in_flow(
    norm: nn.Module, flow: Dataflow, owners: Counter[int], offloaded: set[nn.Module]
) -> str | None:
    sources = [source for source in flow.sources[norm] if source is not None]
    if not flow.sources[norm]:
        return "the example did not run it"
    if len(sources) < len(flow.sources[norm]):
        return "its input does not come straight from a convolution or linear layer"
    layer, channels = sources[0].output.layer, sources[0].channels
    if not offloaded.isdisjoint(layer.modules()):
        return f"the layer before {OFFLOADED}"
    if norm in flow.read_elsewhere or norm in flow.given_more:
        return "other code uses its tensors, or passes it more than its input"
    if any(source.output.layer is not layer for source in sources):
        return "several layers feed it"
    outputs = flow.outputs[layer]
    if len(outputs) != flow.calls[layer] or any(output.readers != [norm] for output in outputs):
        return "the output of the layer before it is also used elsewhere"
    if channels is None or any(each.channels is None or not torch.equal(each.channels, channels) for each in sources):
        return "it normalizes another axis than the one that the layer before it computes"
    own = [p for p in layer.parameters() if all(p is not theirs for theirs in norm.parameters())]
    if layer in flow.read_elsewhere or any(owners[parameter.data_ptr()] > 1 for parameter in own):
        return "the layer before it shares its weights"
    if layer.training and any(computations(layer)):
        return "the layer before it computes its weight, and is in training mode; call model.eval() first"
    return "the layer before it has hooks" if _has_hooks(layer) else None


def _merge(layer: Any, norm: Norm, channels: Tensor, assign: Callable[[Tensor, Tensor], None]) -> str | None:
    """`channels` holds the norm's channel for each unit of the layer. Gives the skip reason, if there is one."""

    def of_units(tensor: Tensor | None, absent: float = 0.0) -> Any:
        return absent if tensor is None else tensor.detach().cpu().double().flatten()[channels]

    weight, old_bias = current_value(layer, "weight"), current_value(layer, "bias")
    old_bias = 0.0 if old_bias is None else old_bias.cpu().double()
    scale = of_units(norm.weight, 1.0) / (of_units(norm.running_var) + norm.eps).sqrt()
    bias = ((old_bias - of_units(norm.running_mean)) * scale + of_units(norm.bias)).to(weight.dtype)
    weight = Units.of(layer).scaled(weight.cpu().double(), scale).to(weight.dtype)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return f"the merged weights would not be finite in {str(weight.dtype).removeprefix('torch.')}"
    bake(layer)
    assign(layer.weight, weight)
    if layer.bias is None:
        layer.bias = nn.Parameter(bias.to(layer.weight), layer.weight.requires_grad)
    else:
        assign(layer.bias, bias)
    return None


def _weight_norms(model: nn.Module) -> Iterator[Found]:
    for name, layer in model.named_modules():
        if kinds := [type(step).__name__.lstrip("_") for _, step in computations(layer) if is_weight_norm(step)]:
            yield Found(name, " and ".join(dict.fromkeys(kinds)), layer, None, "")


def _why_not_bakeable(model: nn.Module, found: Found, offloaded: set[nn.Module]) -> str | None:
    layer, path = found.module, found.name.split(".")
    steps, ancestors = (
        list(computations(layer)),
        [model.get_submodule(".".join(path[:end])) for end in range(len(path))],
    )
    if not offloaded.isdisjoint(layer.modules()):
        return OFFLOADED
    if layer.training:
        return _IN_TRAINING
    if not all(is_weight_norm(step) for _, step in steps):
        return "the layer has other parametrizations too"
    parts = {"parametrizations", *[f"{name}_{part}" for name, _ in steps for part in ("g", "u", "v", "orig")]}
    for module in (*ancestors, layer):
        for name in parts & names_in_methods(type(module)):
            return f"the forward of {type(module).__name__} uses {name}"
    is_finite = all(current_value(layer, name).isfinite().all() for name, _ in steps)
    return None if is_finite else "its weight is not finite"
