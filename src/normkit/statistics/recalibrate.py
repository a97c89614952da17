"""Estimating running statistics afresh for fixed weights. Wu and Johnson, 2021."""

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normkit.acceleration.accelerate import decelerate
from normkit.analysis.checking import all_or_nothing, require_values
from normkit.analysis.recognize import Found
from normkit.analysis.report import Only, Report, selected_norms
from normkit.errors import ArgumentError
from normkit.rewrites.freeze import is_frozen, tracks_statistics
from normkit.spec import checks
from normkit.state import offloaded_in_groups, uncompiled, untouched, unwrapped
from normkit.statistics.batches import Feeder, Replay
from normkit.statistics.observe import choosing_statistics, own_buffers
from normkit.statistics.pooling import SETTLED, run_as_needed
from normkit.statistics.tally import Sweep, Tally, gathered
from normkit.table import progress
from normkit.weights.spectral_vectors import refitting_stale_vectors

_FEWEST_SAMPLES = 32  # below which the estimate is too noisy to replace trained statistics without a word


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    only: Only = None,
    *,
    sweeps: int = 6,
    prior: float = 0,
    inputs: Callable[[Any], Any] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    show_progress: bool = True,
) -> Report:
    """Set the running statistics to those of all the batches pooled, with dropout off.

    Each norm sees what the earlier ones make of the pooled statistics, so the result does not depend on the size of the
    batches. Without `only`, it first refits the vectors of each spectral norm that no longer fit its weight.

    Args:
        model: Its buffers are written in place.
        batches: Each is a tensor, a tuple or list of positional arguments, or a dict of keyword arguments. What the
            forward has no place for, such as labels, is left out.
        only: Picks layers by name: a glob, several, or a function.
        sweeps: The most times to read the batches. It stops as soon as the statistics have settled.
        prior: How many samples the old statistics count for. With few samples, this keeps them from being lost.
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
    checks.integer("sweeps", sweeps)
    checks.number("prior", prior)
    report = Report("recalibrated")
    with all_or_nothing(model), refitting_stale_vectors(model if only is None else nn.Module()) as refitted:
        require_values(model)
        report.notes += [f"Refitted the stale vectors of {len(refitted)} spectral norms."] * bool(refitted)
        norms = list(selected_norms(model, only, report))
        in_groups, is_training = offloaded_in_groups(model), _is_training(model)
        skip_reasons = {found.name: _skip_reason(found, is_training, in_groups) for found in norms}
        active = [found for found in norms if skip_reasons[found.name] is None]
        tally = Tally(prior)
        sweep = _sweep_until_settled(
            model, active, tally, Replay(batches), inputs, sweeps, process_group, show_progress, report
        )
        writes: list[tuple[Tensor, Tensor]] = []
        for found in norms:
            reason = skip_reasons[found.name]
            new, detail = ([], reason) if reason else _new_values(found, tally, sweep)
            writes += new
            report.add(found, bool(new), detail)
        samples = max(sweep.samples.values(), default=0)
        if prior == 0 and 0 < samples < _FEWEST_SAMPLES and any(map(_was_trained, active)):
            report.notes.append(
                f"The statistics now rest on {samples} samples alone, which can cost accuracy; pass more, or keep some "
                "of the old ones with prior=16."
            )
            warnings.warn(report.notes[-1], stacklevel=2)
    for buffer, values in writes:  # into the same memory, which a state dict or another process may share
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            buffer.copy_(values)
    return report


def _is_training(model: nn.Module) -> bool:
    """A new wrapper, such as `AveragedModel` or PEFT's, is in training mode whatever the model inside it is."""
    children = list(model.children())
    is_wrapper = len(children) == 1 and bool(children[0]._modules)
    return model.training and (not is_wrapper or _is_training(children[0]))


def _skip_reason(found: Found, is_training: bool, in_groups: set[nn.Module]) -> str | None:
    if not tracks_statistics(found):
        return "it updates no running statistics"
    if not getattr(found.module, "track_running_stats", True):
        return "its track_running_stats is off"
    if found.module in in_groups or any(buffer.is_meta for buffer in found.module.buffers(recurse=False)):
        return "its statistics are offloaded; offload the model without its buffers, or afterwards"
    if is_frozen(found.module):
        return "it is frozen"
    return "it is held in eval mode inside a training model" if is_training and not found.module.training else None


def _was_trained(found: Found) -> bool:
    return any(buffer.any() for name, buffer in found.module.named_buffers(recurse=False) if "mean" in name)


def _sweep_until_settled(
    model: nn.Module,
    active: list[Found],
    tally: Tally,
    batches: Replay,
    inputs: Any,
    sweeps: int,
    group: Any,
    show_progress: bool,
    report: Report,
) -> Sweep:
    inner, norms = unwrapped(model), [(found, own_buffers(found)) for found in active]
    feeder, size = Feeder(inner, inputs), operator.length_hint(batches.source) or None
    needs_grad = None
    with untouched(model), uncompiled():
        decelerate(model)
        for module in model.modules():
            module.training = False
        for number in range(1, sweeps + 1):
            count = 0
            with progress(f"recalibrate, sweep {number}", size, show_progress) as begin:
                for batch in batches.read(again=number < sweeps):
                    count += 1
                    begin("")
                    if not active:
                        return Sweep({}, Counter(), Counter(), Counter([None]))
                    run = partial(feeder.example(batch).run, inner)
                    with feeder.explaining(batch, needs_grad is None), choosing_statistics(norms, tally.choose):
                        needs_grad = run_as_needed(run, needs_grad, tally.restart)
                    tally.end_batch()
            if number > 1 and any(gathered(size != 0 and count == 0, group)):
                raise ArgumentError(
                    "the statistics have not settled, and batches can be read only once; pass a list or a loader that "
                    "starts afresh, use larger batches, or accept an approximate result with sweeps=1"
                )
            (sweep, distance), size = tally.end_sweep(group), count
            if not sweep.batches:
                raise ArgumentError("batches is empty")
            if distance < SETTLED:
                return sweep
    report.notes.append(f"After {sweeps} sweeps the statistics may still be {distance:.2f} standard deviations off.")
    return sweep


def _new_values(found: Found, tally: Tally, sweep: Sweep) -> tuple[list[tuple[Tensor, Tensor]], str]:
    """Each buffer to write with its values, and the detail for the report."""
    module, nonfinite = found.module, sweep.nonfinite[found.name]
    keys = [
        key for key, seen in sweep.moments.items() if key.layer == found.name and not key.is_within and seen.count.any()
    ]
    if not keys and nonfinite:
        return [], "its input was not finite in any batch"
    if not keys:
        return [], "no batch reached it, or it passes its statistics to none of torch's norms"
    writes = []
    for key in keys:
        for buffer, values in zip(map(module.get_buffer, key.buffers), tally.values(key, sweep), strict=True):
            values, is_seen = values.view_as(buffer).to(buffer.dtype), sweep.moments[key].count.view_as(buffer) > 0
            if not values.isfinite().all():
                return [], f"its statistics would overflow {str(buffer.dtype).removeprefix('torch.')}"
            writes.append((buffer, torch.where(is_seen, values, buffer.cpu())))
    if "skipped_updates" in vars(module):
        writes.append((vars(module)["skipped_updates"], torch.tensor(0)))
    counter = module._buffers.get("num_batches_tracked")
    if counter is not None and not counter.any():  # or momentum=None would forget all this in its next step
        writes.append((counter, torch.tensor(sweep.batches.total())))

    count = torch.cat([sweep.moments[key].count for key in keys])
    details = [f"from {int(count.max()):,} values per channel"]
    details += [f"{int((count == 0).sum())} channels were not used and keep theirs"] * (not count.all())
    details += [f"{nonfinite} non-finite batches left out"] * bool(nonfinite)
    return writes, "; ".join(details)
