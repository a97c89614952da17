"""Holding running statistics still."""

import ast
import functools
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from normkit.analysis.checking import all_or_nothing
from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.functions import TORCH_NORMS
from normkit.analysis.mixins import Mixin, add_mixin, remove_mixin
from normkit.analysis.recognize import Found, has_running_statistics
from normkit.analysis.report import Only, Report, selected_norms
from normkit.analysis.source.sources import definitions_of, methods_of
from normkit.internals import BatchNormBase
from normkit.state import offloaded_modules

_FUNCTIONS = {norm.name for norm in TORCH_NORMS.values() if "running_mean" in norm.parameters}


class Frozen(Mixin):
    """Stays in eval mode, and remembers the mode that it was last asked for."""

    training: bool

    @torch.jit.ignore  # which also gives this method to the module that torch.jit.script makes
    def train(self, mode: bool = True) -> Self:
        if isinstance(self, Frozen):
            super().train(mode)  # type: ignore[misc]
        else:
            nn.Module.train(self, mode)
        self.training, self.training_when_unfrozen = False, mode
        return self

    def reset_running_stats(self) -> None:
        """Ignored. Tools such as torch's `update_bn` would wipe the statistics and never refill them."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        _frozen_modules().add(self)


@functools.cache
def _frozen_modules() -> "weakref.WeakSet[Any]":
    """The sync converters of torch, timm and Lightning build a new layer, and give it the buffers of the old one."""
    modules: weakref.WeakSet[Any] = weakref.WeakSet()

    def inherit_freeze(new: nn.Module, name: str, buffer: Tensor | None) -> None:
        if name == "running_mean" and buffer is not None and isinstance(new, BatchNormBase):
            for old in list(modules):
                is_conversion = isinstance(new, nn.SyncBatchNorm) or isinstance(old, nn.SyncBatchNorm)
                if is_conversion and isinstance(old, Frozen) and old._buffers.get(name) is buffer:  # type: ignore[attr-defined]
                    _hold(new, vars(old)["training_when_unfrozen"], vars(old)["frozen_parameters"])

    nn.modules.module.register_module_buffer_registration_hook(inherit_freeze)
    return modules


def _hold(module: nn.Module, mode: bool, parameters: tuple[str, ...]) -> None:
    if not isinstance(module, Frozen):
        add_mixin(module, Frozen)
        vars(module).update(training=False, training_when_unfrozen=mode, frozen_parameters=parameters)
        _frozen_modules().add(module)


def release_statistics(module: nn.Module) -> None:
    """Its weight and bias stay frozen, if they are."""
    if isinstance(module, Frozen):
        remove_mixin(module, Frozen)
        module.training = vars(module).pop("training_when_unfrozen")
        if not vars(module)["frozen_parameters"]:
            del vars(module)["frozen_parameters"]


def tracks_statistics(found: Found) -> bool:
    """Whether a training call would move running statistics. For this, the forward need not be understood."""
    norm = found.norm
    if norm is not None and (norm.is_fixed or norm.running_mean is not None):
        return not norm.is_fixed
    return isinstance(getattr(found.module, "running_mean", None), Tensor) or has_running_statistics(found.module)


def _normalizes_by_its_own_mode(kind: type) -> bool:
    if not ({"running_mean", "training"} <= (names := names_in_methods(kind)) and names & _FUNCTIONS):
        return False
    callers = [function for _, function in methods_of(kind) if _FUNCTIONS.intersection(function.__code__.co_names)]
    sources = [ast.unparse(tree) for function in callers for tree in definitions_of(function)]
    return not sources or any("self.training" in source for source in sources)


def _borrowers(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that pass their children's statistics to torch's function, as the norms of supernets do."""
    for module in model.modules():
        is_lent = any("running_mean" in child._buffers for child in module.modules() if child is not module)
        if is_lent and _normalizes_by_its_own_mode(type(module)):
            yield module


def freeze(model: nn.Module, only: Only = None, *, affine: bool = False) -> Report:
    """Make norms use their running statistics and never update them, even after `model.train()`.

    Args:
        model: Changed in place.
        only: Picks layers by name: a glob, several, or a function.
        affine: Whether to stop the training of their weight and bias too.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        >>> report = normkit.freeze(model)
        >>> model.train()[1].training
        False
    """
    report = Report("frozen")
    fixed: list[nn.Parameter] = []
    with all_or_nothing(model):
        norms, offloaded = list(selected_norms(model, only, report)), offloaded_modules(model)
        chosen, borrowers = {found.module for found in norms}, list(_borrowers(model))
        for found in norms:
            module = found.module
            parents = [parent for parent in borrowers if parent is not module and module in parent.modules()]
            skip_reason = _skip_reason(found, parents, chosen)
            if skip_reason is None and affine and module in offloaded:
                skip_reason = "its weight and bias are offloaded; freeze the model before offloading it"
            if skip_reason is None:
                for each in (module, *parents):
                    _hold(each, each.training, vars(each).get("frozen_parameters", ()))
                trained = {name: p for name, p in module.named_parameters() if affine and p.requires_grad}
                vars(module)["frozen_parameters"] += tuple(trained)
                fixed += trained.values()
            report.add(
                found, skip_reason is None, skip_reason or ("statistics, weight and bias" if affine else "statistics")
            )
    for parameter in fixed:
        parameter.requires_grad_(False)
    return report


def _skip_reason(found: Found, borrowers: list[nn.Module], chosen: set[nn.Module]) -> str | None:
    if not tracks_statistics(found):
        return "it updates no running statistics"
    if found.norm is not None and found.norm.ignores_mode:
        return "its forward updates them in eval mode too"
    if type(found.module).forward is nn.Module.forward and not borrowers:
        return "it only holds the tensors, and other code decides whether to update them"
    for parent in borrowers:
        # Holding the parent in eval mode must affect nothing else.
        if not all(each in chosen for each in parent.modules() if not each._modules):
            return f"{type(parent).__name__} updates its statistics by its own mode, and holds other layers too"
    return None


def unfreeze(model: nn.Module, only: Only = None) -> Report:
    """Undo `freeze`, also after a `swap`. Each layer takes the mode that it was last given.

    Args:
        model: Changed in place.
        only: Picks layers by name: a glob, several, or a function.

    Example:
        >>> norm = torch.nn.BatchNorm2d(8)
        >>> report = normkit.freeze(norm, affine=True)
        >>> report = normkit.unfreeze(norm)
    """
    report = Report("unfrozen")
    with all_or_nothing(model):
        borrowers = list(_borrowers(model))
        for found in list(selected_norms(model, only, report)):
            was_frozen = isinstance(found.module, Frozen) or "frozen_parameters" in vars(found.module)
            parents = [parent for parent in borrowers if found.module in parent.modules()]
            for module in (found.module, *parents) if was_frozen else ():
                release_statistics(module)
                names = vars(module).pop("frozen_parameters", ())
                for name, parameter in module.named_parameters():
                    parameter.requires_grad_(parameter.requires_grad or name in names)
            report.add(found, was_frozen, "" if was_frozen else "it was not frozen")
    return report
