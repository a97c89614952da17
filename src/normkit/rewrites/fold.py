"""Merging eval-mode Batch Norm into the layers next to it, and weight and spectral norm into their weights."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit.acceleration.accelerate import decelerate
from normkit.analysis.checking import all_or_nothing, outputs_of, require_values, verify
from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.recognize import Found
from normkit.analysis.report import Only, Report, selected_norms
from normkit.errors import ArgumentError
from normkit.ops.select import backend
from normkit.rewrites import merging
from normkit.rewrites.baking import Recipe, bake, computations, current_value, is_weight_norm
from normkit.rewrites.candidates import IN_TRAINING, Candidates
from normkit.rewrites.closing import close, forbid, is_any_held
from normkit.rewrites.convert import OFFLOADED, ensure_bias, remove
from normkit.rewrites.dataflow import Dataflow, is_layer
from normkit.rewrites.folded import ROLES
from normkit.rewrites.guards import hold_places, hold_ranks
from normkit.rewrites.merging import Merge
from normkit.rewrites.pairing import Conditions, Link, Members, check_other_paths
from normkit.rewrites.settings import pin, switches_of
from normkit.state import Example, offloaded_modules, uncompiled, untouched, with_gradients_if_needed


def fold(
    model: nn.Module,
    example_inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    only: Only = None,
    trust_example: bool = False,
) -> Report:
    """Merge each eval-mode Batch Norm into the layers that feed it, or the one that it feeds, where that is exact.

    Weights under weight norm, spectral norm or weight standardization become plain parameters. The example shows which
    layer feeds which norm, and the model's source must show that this holds on its other paths too. The state dict
    still fits the model as it was built.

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
        candidates = Candidates(model, flow, offloaded)
        plans = {found.module: candidates.merges_for(found) for found in norms}
        links = {norm: _link(plan) for norm, plan in plans.items() if not isinstance(plan, str)}
        conditions = Conditions({}, [], [], [])
        if links and not trust_example:
            conditions = check_other_paths(model, links, functools.partial(_can_do_without, model, example))
            plans |= conditions.skip_reasons

        names, folder = {module: name or "the model" for name, module in model.named_modules()}, _Folder(assign)
        for found in norms:
            plan, switches = plans[found.module], switches_of(found.module)
            if (skip_reason := plan if isinstance(plan, str) else folder.merge(found, plan)) is not None:
                report.add(found, False, skip_reason)
            else:
                report.add(found, True, f"into {' and '.join(names[layer] for layer in links[found.module].layers)}")
                conditions.settings.extend((found.module, name) for name in switches if not trust_example)
        for found in selected:
            if found in weight_norms and found.module not in folder.originals:
                if (skip_reason := _why_not_bakeable(model, found, offloaded)) is None:
                    folder.bake(found.module)
                report.add(found, skip_reason is None, skip_reason or "into a plain weight")
        if not trust_example:
            report.notes += _guard(model, folder.merges, flow, conditions)
        merging.record(model, folder.merges, folder.originals, folder.keys, folder.recipes)
        report.notes.append(verify(model, example, before, folder.originals.keys() - folder.keys.keys()))
    return report


def _link(merges: list[Merge]) -> Link:
    return Link(tuple(merge.layer for merge in merges), merges[0].norm_is_first)


class _Folder:
    """Changes the modules, and keeps what they held before."""

    def __init__(self, assign: Callable[[Tensor, Tensor], None]) -> None:
        self._assign = assign
        self.merges: list[Merge] = []
        self.originals: dict[nn.Module, dict[str, Tensor]] = {}
        self.keys: dict[nn.Module, dict[str, str]] = {}
        self.recipes: dict[nn.Module, Recipe] = {}

    def bake(self, layer: nn.Module) -> None:
        self.originals.setdefault(layer, dict(layer.state_dict()))
        if any(computations(layer)):
            self.recipes[layer] = Recipe(layer)
            bake(layer)

    def merge(self, found: Found, merges: list[Merge]) -> str | None:
        """Gives the skip reason, if there is one."""
        module, norm, results = found.module, found.norm, []
        assert norm is not None
        tensors = {role: getattr(norm, role) for role in ROLES}
        for merge in merges:
            old = current_value(merge.layer, "weight"), current_value(merge.layer, "bias")
            results.append([values.to(old[0].dtype) for values in merge.applied(*old, tensors, norm.eps)])
            if not all(values.isfinite().all() for values in results[-1]):
                return f"the merged weights would not be finite in {str(old[0].dtype).removeprefix('torch.')}"
        for (_, layer, _, _), (weight, bias) in zip(merges, results, strict=True):
            self.bake(layer)
            self._assign(layer.weight, weight)
            if layer.bias is None:
                layer.bias = nn.Parameter(bias.to(layer.weight), layer.weight.requires_grad)
            else:
                self._assign(layer.bias, bias)
        own = {key: value for key, value in module.state_dict(keep_vars=True).items() if "." not in key}
        self.keys[module] = {role: key for role in ROLES for key, value in own.items() if value is tensors[role]}
        self.originals[module], self.merges = own, self.merges + merges
        remove(module, norm)
        return None


def _observe(model: nn.Module, example: Example, norms: set[nn.Module]) -> Dataflow:
    flow, offloaded = Dataflow(), offloaded_modules(model)
    # The kernels would read a tensor without any call that can be watched.
    with untouched(model), parametrize.cached(), backend("reference"):
        decelerate(model)
        for module in model.modules():
            # A stand-in shows whether the layer's forward would use the bias that folding gives it.
            if is_layer(module) and module not in offloaded:
                ensure_bias(module)
        with flow.watching(model, norms):
            _result = example.run(model)  # held, so that an output of the model counts as a use
    return flow


def _guard(model: nn.Module, merges: list[Merge], flow: Dataflow, conditions: Conditions) -> Iterator[str]:
    """Gives the notes for the report."""
    layers = {merge.norm: merge.layer for merge in merges}
    for norm, layer in layers.items():
        if layer.weight.dim() <= 3:  # BatchNorm1d takes the output of these at two ranks
            ranks = {output.rank for output in flow.outputs[norm]}
            hold_ranks(norm, ranks)
    hold_places(model, layers)
    for module, name in conditions.settings:
        pin(module, name)
    if conditions.settings:
        yield f"The fold relies on {_listed(conditions.settings)}, which can no longer be changed."
    for method in conditions.closed:
        close(*method, fuses=method in conditions.fusing)
    if closed := [method for method in conditions.closed if method not in conditions.fusing]:
        yield f"{_listed(closed)} would part a folded pair, and can no longer be called."


def _listed(members: Members) -> str:
    return ", ".join(dict.fromkeys(f"{type(module).__name__}.{name}" for module, name in members))


def _can_do_without(model: nn.Module, example: Example, methods: Members) -> bool:
    """The source shows neither a method that the user holds, nor one that is called by a computed name."""
    if is_any_held(methods):
        return False
    with untouched(model):
        for module, name in methods:
            forbid(module, name)
        try:
            outputs_of(model, example)
        except ArgumentError:
            return False
    return True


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
        return IN_TRAINING
    if not all(is_weight_norm(step) for _, step in steps):
        return "the layer has other parametrizations too"
    parts = {"parametrizations", *[f"{name}_{part}" for name, _ in steps for part in ("g", "u", "v", "orig")]}
    for module in (*ancestors, layer):
        for name in parts & names_in_methods(type(module)):
            return f"the forward of {type(module).__name__} uses {name}"
    is_finite = all(current_value(layer, name).isfinite().all() for name, _ in steps)
    return None if is_finite else "its weight is not finite"
