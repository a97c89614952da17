"""Holding running statistics still."""

import ast
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from normkit.analysis.checking import all_or_nothing
from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.functions import TORCH_NORMS
from normkit.analysis.mixins import Mixin, add_mixin, original_forward, remove_mixin
from normkit.analysis.recognize import Found, has_running_statistics
from normkit.analysis.report import Only, Report, selected_norms
from normkit.analysis.source.sources import definitions_of, methods_of
from normkit.errors import ArgumentError
from normkit.layers.averaging import is_walked_by_averaging
from normkit.rewrites import converters
from normkit.state import offloaded_modules

_FUNCTIONS = {norm.name for norm in TORCH_NORMS.values() if "running_mean" in norm.parameters}


class Freeze:
    """Holds a module in eval mode. Pickles name this class.

    Its methods stand on the instance, in front of the module's own, because quantization fuses by the exact class.
    """

    METHODS = "train", "reset_running_stats", "named_modules", "__prepare_scriptable__"

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module
        converters.on_conversion(module, _inherit_freeze)

    def __reduce__(self) -> Any:
        return Freeze, (self._module,)

    def train(self, mode: bool = True) -> nn.Module:
        module = self._module
        _drop_scripted_form(module)
        type(module).train(module, mode)
        module.training, module.training_when_unfrozen = False, mode
        return module

    def reset_running_stats(self) -> None:
        """Ignored, since nothing would refill them."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Weight averaging would replace the statistics of every Batch Norm that it finds."""
        module = self._module
        for name, each in type(module).named_modules(module, *args, **kwargs):
            if not (vars(each) is vars(module) and is_walked_by_averaging()):
                yield name, each

    def __prepare_scriptable__(self) -> nn.Module:
        module = self._module
        if original_forward(module) is not nn.BatchNorm2d.forward or "tail_names" in vars(module):
            raise ArgumentError(
                f"TorchScript would lose the freeze of a {type(module).__name__}; script normkit.to_torch(model), or "
                "unfreeze the model first"
            )
        add_mixin(module, _ForScripting)
        return module


class _ForScripting(Mixin):
    """A scripted module keeps nothing but its forward, so there that must ignore the mode."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)  # type: ignore[attr-defined]
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps)  # type: ignore[attr-defined]


def _drop_scripted_form(module: nn.Module) -> None:
    if isinstance(module, _ForScripting):
        remove_mixin(module, _ForScripting)


def is_frozen(module: nn.Module) -> bool:
    return "training_when_unfrozen" in vars(module)


def _inherit_freeze(old: nn.Module, new: nn.Module) -> None:
    if is_frozen(old) and not is_frozen(new):
        hold(new, vars(old)["training_when_unfrozen"], vars(old)["frozen_parameters"])


def hold(module: nn.Module, mode: bool, parameters: tuple[str, ...]) -> None:
    freeze = Freeze(module)
    vars(module).update({name: getattr(freeze, name) for name in Freeze.METHODS})
    vars(module).update(training=False, training_when_unfrozen=mode, frozen_parameters=parameters)


def release_statistics(module: nn.Module) -> None:
    """Its weight and bias stay frozen, if they are."""
    if is_frozen(module):
        _drop_scripted_form(module)
        for name in Freeze.METHODS:
            del vars(module)[name]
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
                    mode = vars(each).get("training_when_unfrozen", each.training)
                    hold(each, mode, vars(each).get("frozen_parameters", ()))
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
            was_frozen = is_frozen(found.module) or "frozen_parameters" in vars(found.module)
            parents = [parent for parent in borrowers if found.module in parent.modules()]
            for module in (found.module, *parents) if was_frozen else ():
                release_statistics(module)
                names = vars(module).pop("frozen_parameters", ())
                for name, parameter in module.named_parameters():
                    parameter.requires_grad_(parameter.requires_grad or name in names)
            report.add(found, was_frozen, "" if was_frozen else "it was not frozen")
    return report
