"""Replacing Batch Norm with its synchronized form."""

from typing import Any

import torch.distributed as dist
from torch import nn

from normkit.analysis.checking import all_or_nothing
from normkit.analysis.recognize import Found
from normkit.analysis.report import Only, Report, selected_norms
from normkit.internals import BatchNormBase
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.rewrites.convert import STATISTICS, convert, why_not_convertible
from normkit.rewrites.requirements import Requirements, rank_of_class
from normkit.state import offloaded_modules


def sync(model: nn.Module, process_group: "dist.ProcessGroup | None" = None, only: Only = None) -> Report:
    """Convert Batch Norm to `normkit.SyncBatchNorm`, keeping parameters, statistics and activations.

    Args:
        model: Changed in place.
        process_group: The ranks that share their statistics. By default, all.
        only: Picks layers by name: a glob, several, or a function.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        >>> normkit.sync(model).changed
        ['1']
    """
    report = Report("synchronized")
    with all_or_nothing(model):
        norms, offloaded = list(selected_norms(model, only, report)), offloaded_modules(model)
        skip_reasons = {found.module: _mismatch(found) or why_not_convertible(found, offloaded) for found in norms}
        requirements = Requirements(
            model, [module for module, skip_reason in skip_reasons.items() if skip_reason is None]
        )
        for found in norms:
            skip_reason = skip_reasons[found.module] or _synchronize(found, process_group, requirements)
            report.add(found, skip_reason is None, skip_reason or "")
    return report


def _mismatch(found: Found) -> str | None:
    if found.norm is None:
        return found.reason
    if found.norm.method != "batch":
        return f"it is a {found.norm.method} norm"
    if found.norm.is_fixed:
        return "its statistics are fixed"
    return None if isinstance(found.module, BatchNormBase) else "it lacks the fields of torch's BatchNorm"


def _synchronize(found: Found, process_group: Any, requirements: Requirements) -> str | None:
    """Gives the skip reason, if there is one."""
    module, norm = found.module, found.norm
    assert norm is not None and isinstance(module, BatchNormBase)
    group: Any = getattr(module, "process_group", None) if process_group is None else process_group
    options = norm.eps, module.momentum, module.affine, module.track_running_stats, group
    device = "cpu" if norm.running_mean is None else norm.running_mean.device
    template = SyncBatchNorm(module.num_features, *options, device=device)
    skip_reason = requirements.unmet_by(found, template)
    if skip_reason is None:
        vars(module)["rank_before_sync"] = rank_of_class(module)  # for `to_torch`
        convert(module, norm, template, {name: getattr(module, name) for name in ("weight", "bias", *STATISTICS)})
    return skip_reason
