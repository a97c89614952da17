"""Holding running statistics still."""

from typing import Any, Self

from torch import nn

from normkit.surgery.recognize import Found
from normkit.surgery.rewrite import Only, Report, all_or_nothing, selected_norms
from normkit.surgery.traits import Trait, add_trait, remove_trait


class Frozen(Trait):
    """Stays in eval mode, and remembers the mode that it was last asked for."""

    training: bool

    def train(self, mode: bool = True) -> Self:
        super().train(mode)  # type: ignore[misc]
        self.training, self.training_when_unfrozen = False, mode
        return self

    def reset_running_stats(self) -> None:
        """Ignored. Tools such as torch's `update_bn` would wipe the statistics and never refill them."""


def tracks_statistics(found: Found) -> bool:
    """Whether a training call would move running statistics. For this, the forward need not be understood."""
    if found.norm is not None:
        return found.norm.running_mean is not None and not found.norm.is_fixed
    return getattr(found.module, "running_mean", None) is not None


def freeze(model: nn.Module, only: Only = None, *, affine: bool = False) -> Report:
    """Make norms use their running statistics and never update them, even after `model.train()`.

    `only` picks layers by name: a glob, several, or a function. `affine=True` stops the training of their weight and
    bias too.
    """
    report = Report("frozen")
    fixed: list[nn.Parameter] = []
    with all_or_nothing(model):
        for found in selected_norms(model, only, report):
            module: Any = found.module
            if not tracks_statistics(found):
                report.add(found, False, "it updates no running statistics")
                continue
            if not isinstance(module, Frozen):
                add_trait(module, Frozen)
                vars(module).update(training=False, training_when_unfrozen=module.training, frozen_parameters=())
            if affine:
                trained = {name: p for name, p in found.module.named_parameters() if p.requires_grad}
                vars(module)["frozen_parameters"] += tuple(trained)
                fixed += trained.values()
            report.add(found, True, "statistics, weight and bias" if affine else "statistics")
    for parameter in fixed:
        parameter.requires_grad_(False)
    return report


def thaw(module: nn.Module) -> None:
    remove_trait(module, Frozen)
    module.training = vars(module).pop("training_when_unfrozen")
    for name in vars(module).pop("frozen_parameters"):
        module.get_parameter(name).requires_grad_()


def unfreeze(model: nn.Module, only: Only = None) -> Report:
    """Undo `freeze`. Each layer takes the mode that it was last given."""
    report = Report("unfrozen")
    with all_or_nothing(model):
        for found in list(selected_norms(model, only, report)):
            was_frozen = isinstance(found.module, Frozen)
            if was_frozen:
                thaw(found.module)
            report.add(found, was_frozen, "" if was_frozen else "it was not frozen")
    return report
