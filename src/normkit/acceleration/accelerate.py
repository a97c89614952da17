"""Putting a model's norms on the fused kernels, and taking them off again."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from normkit import fallback
from normkit.acceleration.calls import (
    NormInterceptor,
    SequenceInterceptor,
    is_sequence,
    takes_activation,
    torchs_norms_in,
)
from normkit.acceleration.graph_norms import is_graph_norm
from normkit.acceleration.interception import install, interceptor_of, uninstall
from normkit.acceleration.outcomes import Outcome, described
from normkit.acceleration.trial import Trial
from normkit.analysis.checking import all_or_nothing
from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.functions import is_fusable
from normkit.analysis.recognize import Found, find_norms, recognize
from normkit.analysis.report import Report
from normkit.backends.triton.tuned import advice
from normkit.layers.running import TrackingLayer
from normkit.memory.hooks import remove_hooks
from normkit.ops.select import goes_by_tuning
from normkit.registry import method_of
from normkit.state import Example

_NOT_CALLED = "the example did not call it, or only in compiled code"


def accelerate(model: nn.Module, example_inputs: Any = None, *, kwargs: Mapping[str, Any] | None = None) -> Report:
    """Run the model's norms on normkit's kernels, fused with their own activations and those in an `nn.Sequential`.

    The model keeps its classes, results, parameters and state dict. A norm is recognized by what its forward computes,
    and whatever cannot be proved is left alone. `restore` undoes it. To fuse inside blocks that are written by hand,
    use `torch.compile(model, backend="normkit")`.

    Args:
        model: Changed in place.
        example_inputs: A tuple of arguments. The model runs on them before and after, outputs and gradients are
            compared, and the report says what served each norm in that run.
        kwargs: The example's keyword arguments.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> report = normkit.accelerate(model, (torch.randn(2, 3, 8, 8),))
    """
    report = Report("accelerated")
    if (cause := fallback.why_off("accelerate")) is not None:
        report.notes.append(f"The model was left as it was, since {cause}.")
        return report
    with all_or_nothing(model):
        norms = [_unless_patched(found) for found in find_norms(model)]
        skip_reasons = {found.module: _skip_reason(found) for found in norms}
        has_example = example_inputs is not None or kwargs is not None
        trial = Trial(model, Example.of(example_inputs, kwargs)) if has_example else None

        # torch differentiates a ReLU from its output, and so follows a change through `.data`. The kernels would not.
        fuses_rectifiers = not any("data" in names_in_methods(kind) for kind in {*map(type, model.modules())})
        accelerated = [module for module, skip_reason in skip_reasons.items() if skip_reason is None]
        for module in accelerated:
            install(module, NormInterceptor, fuses_rectifiers)
        activations: dict[nn.Module, nn.Module] = {}
        for sequence in filter(is_sequence, model.modules()):
            if pairs := dict(_neighbours(sequence)):
                install(sequence, SequenceInterceptor, fuses_rectifiers)
                activations |= pairs

        if trial is not None:
            report.notes += trial.repeat(accelerated)
        else:
            report.notes.append("This is what was recognized; with example inputs the report says what ran.")
        for found in norms:
            skip_reason = skip_reasons[found.module]
            if trial is None:
                report.add(found, *_expected(found, skip_reason, activations.get(found.module)))
            else:
                report.add(found, *trial.outcome(found.module) or (False, skip_reason or _NOT_CALLED))
        devices = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if goes_by_tuning(tensor)}
        report.notes += sorted({*map(advice, devices)})
    return report


def _unless_patched(found: Found) -> Found:
    """No plan serves a module that has a `forward` of its own."""
    is_patched = "forward" in vars(found.module)
    return found._replace(norm=None, reason="its forward was replaced on the instance") if is_patched else found


def _skip_reason(found: Found) -> str | None:
    module = found.module
    if found.norm is not None and found.norm.is_ours:
        return "it is normkit's already"
    if type(module).forward is nn.SyncBatchNorm.forward:
        return "normkit.sync converts torch's SyncBatchNorm"
    if found.norm is not None or (is_graph_norm(module) and "forward" not in vars(module)):
        return None
    # A norm whose forward is not understood still runs, with only its calls of torch's norm functions redirected.
    is_norm_itself = method_of(module) is not None or not any(module.children())
    is_python = not isinstance(module, torch.jit.ScriptModule)
    return None if is_norm_itself and is_python and torchs_norms_in(module) else found.reason


def _flattened(sequence: Any) -> Iterator[nn.Module]:
    for child in sequence:
        if is_sequence(child):
            yield from _flattened(child)
        elif child is not None and type(child) not in (nn.Identity, nn.Dropout):
            yield child


def _neighbours(sequence: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each norm with the activation after it."""
    pairs = itertools.pairwise(_flattened(sequence))
    return ((norm, act) for norm, act in pairs if is_fusable(act) and takes_activation(norm))


def _expected(found: Found, skip_reason: str | None, following: nn.Module | None) -> Outcome:
    norm = found.norm
    if skip_reason is not None and following is None:
        return Outcome(False, skip_reason)
    if is_graph_norm(found.module):
        return Outcome(True, described("graph"))
    if norm is None:
        return Outcome(True, f"only its calls of torch's norm functions, since {found.reason}")
    pieces = [found.module._modules[piece] if isinstance(piece, str) else piece for piece in norm.tail or ()]
    first = next((piece for piece in (*pieces, following) if type(piece) is not nn.Identity), None)
    is_fused = norm.tail is not None and norm.method != "lrn" and is_fusable(first)
    return Outcome(True, described(norm.method, first if is_fused else None))


def accelerate_alone(module: nn.Module) -> None:
    """Accelerate the module itself, if it is a norm or an `nn.Sequential`, but none of its children."""
    if is_sequence(module):
        install(module, SequenceInterceptor)
    elif _skip_reason(Found("", "", module, *recognize(module))) is None:
        install(module, NormInterceptor)


def restore(model: nn.Module) -> Report:
    """Undo `accelerate` and `save_memory`.

    Args:
        model: Changed in place. Its weights and statistics stay as they are.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        >>> report = normkit.accelerate(model)
        >>> normkit.restore(model).changed
        ['1']
    """
    report = Report("restored")
    with all_or_nothing(model):
        for found in find_norms(model):
            was_accelerated = interceptor_of(found.module) is not None
            report.add(found, was_accelerated, "" if was_accelerated else "it was not accelerated")
        decelerate(model)
        if remove_hooks(model):
            report.notes.append("The model no longer saves memory.")
    return report


def decelerate(model: nn.Module) -> None:
    for module in model.modules():
        if interceptor_of(module) is not None:
            uninstall(module)
            if not isinstance(module, TrackingLayer):
                vars(module).pop("skipped_updates", None)
