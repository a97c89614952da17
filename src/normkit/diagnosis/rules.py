"""One rule for each finding. In a fix, `model` is the model and `batches` an iterable of its training batches."""

import dataclasses
import glob
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from normkit.diagnosis.examine import Depth, Examination, NormVisit
from normkit.internals import InstanceNormBase, unbatched_rank
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.surgery.freeze import Frozen, tracks_statistics

Severity = Literal["error", "warning", "note"]

# Batch Norm's ImageNet error rises by 1 point at 8 images, 4 at 4 and 11 at 2 (Wu and He, 2018).
SMALL_BATCH = 8
# For the median channel. Pretrained ResNets on one or two photographs stay well inside both.
STALE_SHIFT, STALE_SPREAD = 1.0, 2.5
# Between the first layers and the last.
GRADIENT_RANGE = 1e4

RECALIBRATE = "normkit.recalibrate(model, batches)"


@dataclasses.dataclass(frozen=True)
class Finding:
    code: str
    layer: str  # its name in `named_modules`
    severity: Severity
    message: str
    fix: str


Verdict = tuple[Severity, str, str] | None  # severity, message and fix


def _path(name: str) -> str:
    return f"model.get_submodule({name!r})"


def _only(visit: NormVisit) -> str:
    return repr(glob.escape(visit.found.name))


def _method(visit: NormVisit) -> str | None:
    return visit.found.norm.method if visit.found.norm else None


def _is_updating(visit: NormVisit) -> bool:
    module = visit.found.module
    is_switched_on = getattr(module, "track_running_stats", True) and getattr(module, "momentum", None) != 0
    return tracks_statistics(visit.found) and module.training and is_switched_on


def _uses_the_batch(visit: NormVisit) -> bool:
    norm = visit.found.norm
    is_live = norm is not None and not norm.is_fixed and (visit.found.module.training or norm.running_mean is None)
    return _method(visit) == "batch" and is_live and visit.calls > 0


def _ranks(module: nn.Module) -> tuple[int, bool]:
    """How many ranks there are to pool over, and whether this layer does."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1, False
    is_synced = isinstance(module, (SyncBatchNorm, nn.SyncBatchNorm))
    return dist.get_world_size(getattr(module, "process_group", None)), is_synced


def _statistics(visit: NormVisit) -> list[torch.Tensor]:
    source: Any = visit.found.norm or visit.found.module
    return [buffer for name in ("running_mean", "running_var") if (buffer := getattr(source, name, None)) is not None]


def _is_untrained(visit: NormVisit) -> bool:
    return getattr(visit.found.module, "num_batches_tracked", None) == 0 and not _statistics(visit)[0].any()


def _recalibration(visit: NormVisit) -> str:
    """`recalibrate` passes over a layer that is frozen, or in eval mode inside a training model."""
    module, path, fix = visit.found.module, _path(visit.found.name), RECALIBRATE
    if not tracks_statistics(visit.found):
        return "Its statistics are constants: load them again, and prepare the input as it was when they were measured."
    if visit.is_model_training and not getattr(module, "training_when_unfrozen", module.training):
        fix = f"{path}.train(); {fix}; {path}.eval()"
    if isinstance(module, Frozen):
        affine = ", affine=True" if vars(module)["frozen_parameters"] else ""
        fix = f"normkit.unfreeze(model, {_only(visit)}); {fix}; normkit.freeze(model, {_only(visit)}{affine})"
    return fix


def small_batch(visit: NormVisit) -> Verdict:
    ranks, is_synced = _ranks(visit.found.module)
    if not _uses_the_batch(visit) or (samples := visit.shape[0] * (ranks if is_synced else 1)) >= SMALL_BATCH:
        return None
    message = f"Batch statistics come from {samples} samples; below {SMALL_BATCH} their noise costs accuracy."
    return "warning", message, 'normkit.swap(model, "batch", "group")'


def unsynced(visit: NormVisit) -> Verdict:
    ranks, is_synced = _ranks(visit.found.module)
    if not _uses_the_batch(visit) or ranks == 1 or is_synced:
        return None
    message = f"Each of {ranks} ranks normalizes its own {visit.shape[0]} samples and keeps its own statistics."
    return "warning" if visit.shape[0] < 4 * SMALL_BATCH else "note", message, "normkit.sync(model)"


def degenerate(visit: NormVisit) -> Verdict:
    norm, shape, module = visit.found.norm, visit.shape, visit.found.module
    if norm is None or not shape or (norm.tail is None and norm.method not in ("layer", "rms")):
        return None
    positions, fix = math.prod(shape[2:]), "Remove this norm, or give it more than one feature."
    if norm.method in ("layer", "rms"):
        values = math.prod(norm.normalized_shape or shape[-1:])
    elif norm.method == "group" and len(shape) > 1 and isinstance(norm.num_groups, int):
        values = shape[1] // norm.num_groups * positions
        fix = f"{_path(visit.found.name)}.num_groups = 1" if shape[1] > 1 else fix
    elif norm.method == "instance" and (module.training or norm.running_mean is None):
        is_unbatched = isinstance(module, InstanceNormBase) and len(shape) == unbatched_rank(module)
        values = math.prod(shape[1:]) if is_unbatched else positions
        fix = f'normkit.swap(model, "instance", "layer", {_only(visit)})'
    elif _uses_the_batch(visit) and not _ranks(module)[1]:
        values, fix = shape[0] * positions, f'normkit.swap(model, "batch", "layer", {_only(visit)})'
    else:
        values = shape[1] if norm.method == "channel" else 0
    message = f"On input of shape {shape} each group is one value, so the output does not depend on its size."
    return ("error", message, fix) if values == 1 else None


def nonfinite_statistics(visit: NormVisit) -> Verdict:
    buffers = _statistics(visit)
    if len(buffers) < 2 or not (
        broken := int((~(buffers[0].isfinite() & buffers[1].isfinite() & (buffers[1] >= 0))).sum())
    ):
        return None
    message = f"{broken} of {buffers[0].numel()} channels have a NaN, infinite or negative running statistic."
    return "error", message + " Their output in eval mode is ruined.", _recalibration(visit)


def skipped_updates(visit: NormVisit) -> Verdict:
    total, recent = visit.skipped
    made = int(getattr(visit.found.module, "num_batches_tracked", None) or 0)
    if total == 0:
        return None
    # A gradient scaler overflows now and then by design.
    is_serious = recent > 0 or total > 0.1 * made > 0
    message = f"{total} updates were skipped for empty or non-finite batches, {recent} of them since the last good one."
    return "warning" if is_serious else "note", message + " Mend their source first.", _recalibration(visit)


def low_precision_statistics(visit: NormVisit) -> Verdict:
    dtypes = [buffer.dtype for buffer in _statistics(visit) if buffer.dtype.itemsize < 4]
    if not dtypes or not tracks_statistics(visit.found) or isinstance(visit.found.module, Frozen):
        return None
    stall = torch.finfo(dtypes[0]).eps / 2 / (getattr(visit.found.module, "momentum", None) or 0.1)
    message = f"Running statistics are {dtypes[0]}; their updates round to nothing up to {stall:.1%} from the target."
    return "warning" if visit.found.module.training else "note", message, f"{_path(visit.found.name)}.float()"


def frozen_but_updating(visit: NormVisit) -> Verdict:
    parameters = list(visit.found.module.parameters())
    if not _is_updating(visit) or not parameters or any(parameter.requires_grad for parameter in parameters):
        return None
    message = (
        f"Its {len(parameters)} parameters are frozen, but in training mode each batch still moves its statistics."
    )
    return "warning", message, f"normkit.freeze(model, {_only(visit)})"


def updated_twice(visit: NormVisit) -> Verdict:
    if visit.updated_in_backward:
        message = "Its statistics moved again during backward: activation checkpointing repeats the update."
        return "warning", message, "normkit.accelerate(model)"
    if _is_updating(visit) and visit.calls > 1:
        message = f"One forward pass calls it {visit.calls} times, so its statistics blend {visit.calls} distributions."
        return "warning", message, f'normkit.swap(model, "{_method(visit)}", "group", {_only(visit)})'
    return None


def bias_before_norm(visit: NormVisit) -> Verdict:
    norm, source = visit.found.norm, visit.biased_source
    if norm is None or source is None or norm.is_fixed or isinstance(visit.found.module, Frozen):
        return None
    if norm.method not in ("batch", "instance") and norm.num_groups != visit.shape[1]:
        return None
    fix = f"{_path(source)}.bias = None"
    if norm.running_mean is not None:  # which has learned the bias
        fix = f"{_path(visit.found.name)}.running_mean.sub_({_path(source)}.bias.detach()); {fix}"
    return "note", f"It subtracts each channel's mean, which cancels the {visit.shape[1]} biases of {source!r}.", fix


def stale_statistics(examination: Examination) -> Iterator[Finding]:
    is_downstream = False  # of a stale layer in eval mode, whose output misleads the ones after it
    order = {depth.layer: index for index, depth in reversed(list(enumerate(examination.depths)))}
    for visit in sorted(examination.norms, key=lambda visit: order.get(visit.found.name, 0)):
        module, moments = visit.found.module, visit.moments
        is_untrained = module.training and _is_untrained(visit)
        if not examination.has_real_data or moments is None or is_untrained or moments.count.min() < SMALL_BATCH:
            continue
        mean, variance = (buffer.detach().cpu().double() for buffer in _statistics(visit))
        eps = visit.found.norm.eps  # type: ignore[union-attr]
        shift = float(((moments.mean - mean).abs() / (variance + eps).sqrt()).median())
        spread = float(((moments.variance + eps) / (variance + eps)).sqrt().median())
        # One or two samples lack the variance between samples, so a narrower spread means less there.
        narrowest = 1 / STALE_SPREAD / (2 if visit.shape[0] < SMALL_BATCH else 1)
        if shift > STALE_SHIFT or spread > STALE_SPREAD or spread < narrowest:
            message = (
                f"In the median channel the data's mean is {shift:.2g} running standard deviations away, "
                f"and its spread is {spread:.2g} times the running one."
            )
            severity: Severity = "note" if is_downstream else "warning"
            yield Finding("stale-statistics", visit.found.name, severity, message, _recalibration(visit))
            is_downstream = is_downstream or not module.training


_STEADY_THE_GRADIENT = (
    "Put the layers in residual blocks, normkit.PreNorm(normkit.LayerNorm(width), layer), "
    "or initialize them to preserve variance, as torch.nn.init.kaiming_normal_ does for ReLU."
)


def gradient_flow(examination: Examination) -> Iterator[Finding]:
    """The largest of a few layers at each end, since a residual branch may rightly start with almost no gradient."""
    if any(nonfinite_statistics(visit) for visit in examination.norms):
        return
    reached = [depth for depth in examination.depths if depth.gradient_norm]

    def size(depth: Depth) -> float:
        return depth.gradient_norm or 0.0

    overflowed = [depth for depth in examination.depths if not math.isfinite(depth.mean + size(depth))]
    if overflowed:
        message = f"Activations or gradients are not finite in {len(overflowed)} layers, of which this is the first."
        fix = _STEADY_THE_GRADIENT
        if examination.nonfinite_parameter is not None:
            message += f" The parameter {examination.nonfinite_parameter!r} is already NaN or infinite."
            fix = "Go back to a checkpoint from before training diverged."
        elif not examination.has_finite_input:
            message += " The input already holds NaN or infinite values."
            fix = "Mend the input, as torch.nan_to_num does."
        yield Finding("exploding-gradient", overflowed[0].layer, "error", message, fix)
    elif reached:
        few = min(3, len(reached) // 8 + 1)
        first, last = max(reached[:few], key=size), max(reached[-few:], key=size)
        ratio = size(first) / size(last)
        message = f"The gradient's norm here is {ratio:.1e} times that at {last.layer!r}."
        if not 1 / GRADIENT_RANGE <= ratio <= GRADIENT_RANGE:
            code = "vanishing-gradient" if ratio < 1 else "exploding-gradient"
            fix = _STEADY_THE_GRADIENT
            if any(not visit.found.module.training and _is_untrained(visit) for visit in examination.norms):
                message += " Norms in eval mode still have their initial statistics, so they do not normalize."
                fix = RECALIBRATE
            yield Finding(code, first.layer, "warning", message, fix)


_RULES_FOR_ONE_NORM: tuple[Callable[[NormVisit], Verdict], ...] = (
    degenerate,
    nonfinite_statistics,
    small_batch,
    unsynced,
    skipped_updates,
    low_precision_statistics,
    frozen_but_updating,
    updated_twice,
    bias_before_norm,
)


def findings_in(examination: Examination) -> list[Finding]:
    """The most serious first. A rule's name is its code."""
    findings = [
        Finding(rule.__name__.replace("_", "-"), visit.found.name, *verdict)
        for rule in _RULES_FOR_ONE_NORM
        for visit in examination.norms
        if (verdict := rule(visit)) is not None
    ]
    findings += [*stale_statistics(examination), *gradient_flow(examination)]
    return sorted(findings, key=lambda finding: ("error", "warning", "note").index(finding.severity))
