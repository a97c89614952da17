"""Estimating running statistics afresh for fixed weights. Wu and Johnson, 2021."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.reference.moments import Moments
from normkit.state import Example, offloaded_in_groups, uncompiled, untouched, unwrapped, with_gradients_if_needed
from normkit.surgery.accelerate import decelerate
from normkit.surgery.batches import Feeder
from normkit.surgery.freeze import Frozen, tracks_statistics
from normkit.surgery.observe import Statistics, batch_moments, watching_statistics
from normkit.surgery.recognize import Found
from normkit.surgery.rewrite import Only, Report, all_or_nothing, require_values, selected_norms
from normkit.table import progress
from normkit.weights.spectral_vectors import refitting_stale_vectors


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    only: Only = None,
    *,
    inputs: Callable[[Any], Any] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    show_progress: bool = True,
) -> Report:
    """Set the running statistics to those of all the batches pooled, with dropout off.

    Without `only`, it first refits the vectors of each spectral norm that no longer fit its weight.

    Args:
        model: Its buffers are written in place.
        batches: Each is a tensor, a tuple or list of positional arguments, or a dict of keyword arguments. What the
            forward has no place for, such as labels, is left out.
        only: Picks layers by name: a glob, several, or a function.
        inputs: A function from a batch to the model's arguments: a tensor, a tuple or a dict. It is needed where an
            item could be either a label or an optional argument.
        process_group: Under `torch.distributed`, each of its ranks must call this, and all get the statistics of all
            ranks' batches.
        show_progress: Whether to draw a progress bar.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        >>> batches = [{"image": torch.randn(4, 3, 8, 8), "label": torch.arange(4)}]
        >>> report = normkit.recalibrate(model, batches, inputs=lambda batch: batch["image"])
    """
    if isinstance(batches, (Tensor, Mapping)):
        raise ArgumentError("batches must be an iterable of batches; put a single batch in a list")
    if inputs is not None and not callable(inputs):
        raise ArgumentError(f"inputs must be a function from a batch to the model's arguments, got {inputs!r:.40}")
    report = Report("recalibrated")
    with all_or_nothing(model), refitting_stale_vectors(model if only is None else nn.Module()) as refitted:
        require_values(model)
        report.notes += [f"Refitted the stale vectors of {len(refitted)} spectral norms."] * bool(refitted)
        norms = list(selected_norms(model, only, report))
        in_groups, is_training = offloaded_in_groups(model), _is_training(model)
        obstacles = {found.name: _obstacle(found, is_training, in_groups) for found in norms}
        active = [found for found in norms if obstacles[found.name] is None]
        tally = _measure(model, active, batches, inputs, show_progress)
        if dist.is_available() and dist.is_initialized():
            tally = _pool_over_ranks(tally, process_group)
        if tally.batches == 0:
            raise ArgumentError("batches is empty")
        writes: list[tuple[Tensor, Tensor]] = []
        for found in norms:
            new, detail = ([], obstacles[found.name]) if obstacles[found.name] else _new_values(found, tally)
            writes += new
            report.add(found, bool(new), detail or "")
    for buffer, values in writes:  # into the same memory, which a state dict or another process may share
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            buffer.copy_(values)
    return report


def _is_training(model: nn.Module) -> bool:
    """A new wrapper, such as `AveragedModel` or PEFT's, is in training mode whatever the model inside it is."""
    children = list(model.children())
    is_wrapper = len(children) == 1 and bool(children[0]._modules)
    return model.training and (not is_wrapper or _is_training(children[0]))


def _obstacle(found: Found, is_training: bool, in_groups: set[nn.Module]) -> str | None:
    if not tracks_statistics(found):
        return "it updates no running statistics"
    if found.module in in_groups or any(buffer.is_meta for buffer in found.module.buffers(recurse=False)):
        return "its statistics are offloaded; offload the model without its buffers, or afterwards"
    if isinstance(found.module, Frozen):
        return "it is frozen"
    return "it is held in eval mode inside a training model" if is_training and not found.module.training else None


class _Key(NamedTuple):
    layer: str
    buffers: tuple[str, str]
    is_within: bool = False  # Instance Norm stores the mean variance inside an instance


@dataclasses.dataclass
class _Tally:
    moments: dict[_Key, Moments] = dataclasses.field(default_factory=dict)  # (1, the size of the buffers)
    nonfinite: Counter[str] = dataclasses.field(default_factory=Counter)  # the batches that each layer left out
    batches: int = 0

    def add(self, key: _Key, moments: Moments) -> None:
        if key in self.moments:
            moments = Moments(*map(torch.cat, zip(self.moments[key], moments, strict=True))).pool(0)
        self.moments[key] = moments

    def join(self, other: "_Tally") -> None:
        for key, moments in other.moments.items():
            self.add(key, moments)
        self.nonfinite += other.nonfinite
        self.batches += other.batches

    def observe(self, statistics: Statistics, x: Tensor, mask: Tensor | None, per_instance: bool) -> None:
        found, buffers, positions = statistics
        planes = batch_moments(x, mask, per_instance)
        if not (planes.mean + planes.variance).isfinite().all():
            self.nonfinite[found.name] = 1
            return
        seen = {_Key(found.name, buffers): planes}
        if per_instance:
            inside = Moments(planes.count, torch.zeros_like(planes.mean), planes.unbiased_variance())
            seen[_Key(found.name, buffers, is_within=True)] = inside
        size = found.module.get_buffer(buffers[0]).numel()
        for key, moments in seen.items():
            self.add(
                key, Moments(*[part.new_zeros(1, size).index_copy(1, positions, part) for part in moments.pool(0)])
            )


def _tally_of_one(model: nn.Module, active: list[Found], example: Example, is_first: bool) -> _Tally:
    tally = _Tally(batches=1)
    try:
        with watching_statistics(active, tally.observe):
            example.run(model)
    except ValueError as error:  # a loader's last batch may be a single sample, which has no spread
        if is_first or "Expected more than 1 value per channel" not in str(error):
            raise
    return tally


def _measure(model: nn.Module, active: list[Found], batches: Iterable[Any], inputs: Any, show_progress: bool) -> _Tally:
    tally, inner = _Tally(), unwrapped(model)
    feeder, total = Feeder(inner, inputs), operator.length_hint(batches) or None
    with untouched(model), uncompiled(), progress("recalibrate", total, show_progress) as begin:
        decelerate(model)
        for module in model.modules():
            module.training = False
        for found in active:
            found.module.training = True
        for batch in batches:
            begin("")
            if not active:
                return _Tally(batches=1)
            example, is_first = feeder.example(batch), tally.batches == 0
            try:
                tally.join(with_gradients_if_needed(functools.partial(_tally_of_one, inner, active, example, is_first)))
            except Exception as error:
                if is_first:
                    feeder.explain(batch, error)
                raise
    return tally


def _pool_over_ranks(local: _Tally, group: Any) -> _Tally:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, local, group=group)
    pooled = _Tally()
    for theirs in everyone:
        pooled.join(theirs)
    return pooled


def _new_values(found: Found, tally: _Tally) -> tuple[list[tuple[Tensor, Tensor]], str]:
    """Each buffer to write with its values, and the detail for the report."""
    module, nonfinite = found.module, tally.nonfinite[found.name]
    keys = [key for key in tally.moments if key.layer == found.name and not key.is_within]
    counts = [tally.moments[key].count for key in keys if tally.moments[key].count.any()]
    if not counts and nonfinite:
        return [], "its input was not finite in any batch"
    if not counts and not getattr(module, "track_running_stats", True):
        return [], "its track_running_stats is off"
    if not counts:
        return [], "no batch reached it, or it passes its statistics to none of torch's norms"
    writes = []
    for key in keys:
        count, mean, _ = tally.moments[key]
        variance = tally.moments.get(key._replace(is_within=True), tally.moments[key]).variance
        for buffer, values in zip(map(module.get_buffer, key.buffers), (mean, variance), strict=True):
            values, is_seen = values.view_as(buffer).to(buffer.dtype), count.view_as(buffer) > 0
            if not values.isfinite().all():
                return [], f"its statistics would overflow {str(buffer.dtype).removeprefix('torch.')}"
            writes.append((buffer, torch.where(is_seen, values, buffer.cpu())))
    if "skipped_updates" in vars(module):
        writes.append((vars(module)["skipped_updates"], torch.tensor(0)))
    counter = module._buffers.get("num_batches_tracked")
    if counter is not None and not counter.any():  # or momentum=None would forget all this in its next step
        writes.append((counter, torch.tensor(tally.batches)))

    count = torch.cat(counts, 1)
    details = [f"from {int(count.max()):,} values per channel"]
    details += [f"{int((count == 0).sum())} channels were not used and keep theirs"] * (not count.all())
    details += [f"{nonfinite} non-finite batches left out"] * bool(nonfinite)
    return writes, "; ".join(details)
