"""Putting a model's norms on the fused kernels, and taking them off again."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from normkit.layers.running import TrackingLayer
from normkit.state import Example
from normkit.surgery.fusion import RESIDUAL
from normkit.surgery.programs import Accelerated, FusesOnlyResiduals, program_for, signature_of
from normkit.surgery.recognize import Found, find_norms, likely_signatures
from normkit.surgery.rewrite import Report, all_or_nothing, outputs_of, verify
from normkit.surgery.sites import TORCH_LAYERS
from normkit.surgery.traits import add_trait, original_forward, remove_trait


def accelerate(model: nn.Module, example_inputs: Any = None, *, kwargs: Mapping[str, Any] | None = None) -> Report:
    """Run the model's norms on normkit's kernels, fused with the additions and activations beside them.

    The model changes in place and keeps its results, parameters and state dict. A norm is recognized by what its
    forward computes; whatever cannot be proved is left alone. With `example_inputs`, a tuple, the outputs before and
    after are compared. `restore` undoes it.
    """
    report = Report("accelerated")
    with all_or_nothing(model):
        norms, signatures = list(find_norms(model)), defaultdict(dict)  # type: ignore[var-annotated]
        recognized = {found.module for found in norms if found.norm is not None}
        blocks = [module for module in model.modules() if module not in recognized and _holds_one(module, recognized)]
        example = None if example_inputs is None and kwargs is None else Example.of(example_inputs, kwargs)
        if example is not None:
            with contextlib.ExitStack() as hooks:
                for block in blocks:
                    hooks.enter_context(block.register_forward_pre_hook(_noting(signatures[block]), with_kwargs=True))
                before = outputs_of(model, example)

        rewritten = [found.module for found in norms if _obstacle(found) is None]
        for module in rewritten:
            add_trait(module, Accelerated)
        partners: dict[nn.Module, dict[str, None]] = defaultdict(dict)
        for module in [*rewritten, *blocks]:
            fusions = _fusions(module, list(signatures[module]))
            for norm, partner in fusions:
                partners[norm][partner] = None
            if fusions and module not in recognized:
                add_trait(module, Accelerated)
                if all(partner == RESIDUAL for _, partner in fusions):
                    add_trait(module, FusesOnlyResiduals)

        for found in norms:
            obstacle, fused = _obstacle(found), " or ".join(partners[found.module])
            done = f"{found.norm.method} norm" + (f", fused with {fused}" if fused else "") if found.norm else ""
            report.add(found, obstacle is None or bool(fused), done if obstacle is None or fused else obstacle)
        if example is not None:
            report.notes.append(verify(model, example, before, recognized))
        if any(parameter.device.type != "cpu" for parameter in model.parameters()):
            report.notes.append("Off the CPU, the original code runs unless a backend is forced.")
    return report


def _obstacle(found: Found) -> str | None:
    if found.norm is None:
        return found.reason
    if found.norm.is_ours:
        return "it is normkit's already"
    if original_forward(found.module) is nn.SyncBatchNorm.forward:
        return "normkit.sync converts torch's SyncBatchNorm"
    return None


def _holds_one(module: nn.Module, norms: set[nn.Module]) -> bool:
    """Whether the module's own forward may call a norm: a child, or an item of a list among its children."""
    if (
        "forward" in vars(module)
        or isinstance(module, torch.jit.ScriptModule)
        or type(module).forward is nn.Module.forward
    ):
        return False
    lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
    return any(child in norms for owner in (module, *lists) for child in owner.children())


def _noting(seen: dict[Any, None]) -> Any:
    return lambda module, args, kwargs: seen.update({signature_of(args, kwargs): None})


def _fusions(module: nn.Module, observed: list[Any]) -> list[tuple[nn.Module, str]]:
    """What the module fuses in the calls observed, or else in likely ones. This also prepares those calls."""
    if original_forward(module) in TORCH_LAYERS:
        return []
    signatures = observed or [tuple(likely) for likely in likely_signatures(module)]
    programs = [program_for(module, signature) for signature in signatures if signature is not None]
    return [(norm_of(module), partner) for program in programs if program for norm_of, partner in program.fusions]


def restore(model: nn.Module) -> Report:
    """Undo `accelerate`."""
    report = Report("restored")
    with all_or_nothing(model):
        for found in find_norms(model):
            was_accelerated = isinstance(found.module, Accelerated)
            report.add(found, was_accelerated, "" if was_accelerated else "it was not accelerated")
        decelerate(model)
    return report


def decelerate(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Accelerated):
            remove_trait(module, Accelerated)
            remove_trait(module, FusesOnlyResiduals)
            if not isinstance(module, TrackingLayer):
                vars(module).pop("skipped_updates", None)
