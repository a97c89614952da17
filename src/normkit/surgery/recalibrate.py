"""Estimating running statistics afresh for fixed weights. Wu and Johnson, 2021."""

import inspect
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.internals import tree_map_only
from normkit.reference.moments import Moments
from normkit.state import Example, untouched, unwrapped
from normkit.surgery.accelerate import decelerate
from normkit.surgery.freeze import Frozen, tracks_statistics
from normkit.surgery.observe import batch_moments, watching_statistics
from normkit.surgery.recognize import Found
from normkit.surgery.rewrite import Only, Report, all_or_nothing, selected_norms
from normkit.table import progress


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    only: Only = None,
    *,
    process_group: Any = None,
    show_progress: bool = True,
) -> Report:
    """Set the running statistics to those of all the batches pooled, with dropout off.

    A batch is a tensor, a tuple of positional arguments or a dict of keyword arguments; labels, and items that the
    forward has no place for, are left out. Under `torch.distributed` every rank must call this, and all get
    the statistics of all ranks' batches.
    """
    if isinstance(batches, (Tensor, Mapping)):
        raise ArgumentError("batches must be an iterable of batches; put a single batch in a list")
    report = Report("recalibrated")
    with all_or_nothing(model) as assign:
        norms = list(selected_norms(model, only, report))
        active = [found for found in norms if _obstacle(found, model) is None]
        pooled, count, skipped = _measure(model, active, batches, show_progress)
        if dist.is_available() and dist.is_initialized():
            pooled, count = _pool_over_ranks(pooled, count, process_group)
        if count == 0:
            raise ArgumentError("batches is empty")
        for found in norms:
            moments, obstacle = pooled.get(found.name), _obstacle(found, model)
            if obstacle is not None or moments is None:
                report.add(found, False, obstacle or "no batch gave it finite statistics that could be observed")
                continue
            for buffer, values in zip(_buffers(found), (moments.mean, moments.variance), strict=True):
                assign(buffer, values.view_as(buffer))
            if "skipped_updates" in vars(found.module):
                assign(vars(found.module)["skipped_updates"], torch.zeros(2))
            left_out = f"; {skipped[found.name]} non-finite batches left out" if found.name in skipped else ""
            report.add(found, True, f"from {int(moments.count.max()):,} values per channel{left_out}")
    return report


def _buffers(found: Found) -> tuple[Any, Any]:
    source: Any = found.norm or found.module
    return source.running_mean, source.running_var


def _obstacle(found: Found, model: nn.Module) -> str | None:
    if not tracks_statistics(found):
        return "it updates no running statistics"
    is_held = model.training and not found.module.training  # in eval inside a training model: frozen by hand
    return "it is frozen" if isinstance(found.module, Frozen) or is_held else None


def _are_classes(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.int64 and item.dim() == 1


def _as_example(model: nn.Module, batch: Any) -> Example:
    parameters = inspect.signature(model.forward).parameters.values()
    kinds, (args, kwargs) = [parameter.kind for parameter in parameters], Example.of(batch)
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        positional = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        required = max(1, sum(parameter.default is parameter.empty for parameter in positional))
        has_labels = isinstance(batch, list) or _are_classes(args[-1] if args else None)  # a DataLoader gives lists
        args = args[: required if has_labels else len(positional)]
    if kwargs and inspect.Parameter.VAR_KEYWORD not in kinds:
        accepted = {parameter.name: kwargs[parameter.name] for parameter in parameters if parameter.name in kwargs}
        args, kwargs = ((), accepted) if accepted else ((batch,), {})  # or the forward takes the dict itself
    device = next(iter([*model.parameters(), *model.buffers()])).device
    return Example(*tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs)))


def _joined(first: Moments | None, second: Moments) -> Moments:
    return second if first is None else Moments(*map(torch.cat, zip(first, second, strict=True))).pool(0)


def _measure(
    model: nn.Module, active: list[Found], batches: Iterable[Any], show_progress: bool
) -> tuple[dict[str, Moments], int, dict[str, int]]:
    pooled: dict[str, Moments] = {}
    skipped: dict[str, int] = {}
    within: dict[str, Moments] = {}  # for Instance Norm, which stores the mean variance inside an instance

    def add(found: Found, x: Tensor, mask: Tensor | None, per_instance: bool) -> None:
        planes = batch_moments(x, mask, per_instance)
        if not (planes.mean + planes.variance).isfinite().all():
            skipped[found.name] = skipped.get(found.name, 0) + 1
        elif planes.count.sum() > 0:
            pooled[found.name] = _joined(pooled.get(found.name), planes.pool(0))
            if per_instance:
                inside = Moments(planes.count, torch.zeros_like(planes.mean), planes.unbiased_variance())
                within[found.name] = _joined(within.get(found.name), inside.pool(0))

    inner = unwrapped(model)
    count, total = 0, len(batches) if isinstance(batches, Sized) else None
    with untouched(model), torch.no_grad(), progress("recalibrate", total, show_progress) as begin:
        decelerate(model)
        for module in model.modules():
            module.training = False
        for found in active:
            found.module.training = True
        with watching_statistics(active, add):
            for batch in batches:
                begin("")
                count += 1
                try:
                    if active:
                        _as_example(inner, batch).run(inner)
                except ValueError as error:  # a loader's last batch may be a single sample, which has no spread
                    if count == 1 or "Expected more than 1 value per channel" not in str(error):
                        raise
    pooled |= {name: pooled[name]._replace(variance=inside.variance) for name, inside in within.items()}
    return pooled, count, skipped


def _pool_over_ranks(local: dict[str, Moments], count: int, group: Any) -> tuple[dict[str, Moments], int]:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, (local, count), group=group)
    pooled: dict[str, Moments] = {}
    for theirs, _ in everyone:
        for name, moments in theirs.items():
            pooled[name] = _joined(pooled.get(name), moments)
    return pooled, sum(count for _, count in everyone)
