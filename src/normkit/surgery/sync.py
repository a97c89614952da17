"""Replacing Batch Norm with its synchronized form."""

from typing import Any

import torch.distributed as dist
from torch import nn

from normkit.internals import BatchNormBase
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.state import offloaded_modules
from normkit.surgery.convert import STATISTICS, convert, obstacle_to_converting
from normkit.surgery.demands import Demands
from normkit.surgery.recognize import Found
from normkit.surgery.rewrite import Only, Report, all_or_nothing, selected_norms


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
        obstacles = {found.module: _mismatch(found) or obstacle_to_converting(found, offloaded) for found in norms}
        demands = Demands(model, [module for module, obstacle in obstacles.items() if obstacle is None])
        for found in norms:
            obstacle = obstacles[found.module] or _synchronize(found, process_group, demands)
            report.add(found, obstacle is None, obstacle or "")
    return report


def _mismatch(found: Found) -> str | None:
    if found.norm is None:
        return found.reason
    if found.norm.method != "batch":
        return f"it is a {found.norm.method} norm"
    if found.norm.is_fixed:
        return "its statistics are fixed"
    return None if isinstance(found.module, BatchNormBase) else "it lacks the fields of torch's BatchNorm"


def _synchronize(found: Found, process_group: Any, demands: Demands) -> str | None:
    """Gives the obstacle, if there is one."""
    module, norm = found.module, found.norm
    assert norm is not None and isinstance(module, BatchNormBase)
    group: Any = getattr(module, "process_group", None) if process_group is None else process_group
    options = norm.eps, module.momentum, module.affine, module.track_running_stats, group
    device = "cpu" if norm.running_mean is None else norm.running_mean.device
    template = SyncBatchNorm(module.num_features, *options, device=device)
    obstacle = demands.unmet_by(found, template)
    if obstacle is None:
        convert(module, norm, template, {name: getattr(module, name) for name in ("weight", "bias", *STATISTICS)})
    return obstacle
