"""Norms in the wrong place: on a single value, across the wrong axis, after dropout or after a bias."""

import math
from collections.abc import Iterator

from normkit.diagnosis.findings import Finding, Verdict, for_each_norm, named, only, path
from normkit.diagnosis.observation.records import Examination, NormVisit
from normkit.diagnosis.rules.batches import has_learned_statistics, ranks_of, uses_the_batch
from normkit.diagnosis.rules.statistics import is_updating, recalibration
from normkit.internals import InstanceNormBase, unbatched_rank
from normkit.registry import names_with_weight_along
from normkit.rewrites.freeze import is_frozen, tracks_statistics

# The ratio of variances with and without dropout, in the median channel. At 1.2, each output is 9% smaller in eval
# than in training. A rate of p gives at least 1/(1 − p) straight before the norm.
DROPOUT_VARIANCE = 1.2
# A rate of 0.1 is common and does little harm. After a ReLU it gives 1.16, which a small batch may measure as 1.2.
LIGHT_DROPOUT, LIGHT_DROPOUT_VARIANCE = 0.1, 1.5


def _is_unbatched(visit: NormVisit) -> bool:
    module = visit.found.module
    return isinstance(module, InstanceNormBase) and len(visit.shape) == unbatched_rank(module)


@for_each_norm
def degenerate(visit: NormVisit) -> Verdict:
    norm, shape = visit.found.norm, (visit.input or visit).shape
    if norm is None or not shape or (visit.input is None and norm.method not in ("layer", "rms")):
        return None
    positions, fix = math.prod(shape[2:]), "Remove this norm, or give it more than one feature."
    if norm.method in ("layer", "rms"):
        values = math.prod(norm.normalized_shape or shape[-1:])
    elif norm.method == "group" and len(shape) > 1 and isinstance(norm.num_groups, int):
        values = shape[1] // norm.num_groups * positions
        fix = f"{path(visit.name)}.num_groups = 1" if shape[1] > 1 else fix
    elif norm.method == "instance" and visit.measures_its_input:
        values, fix = positions, f'normkit.swap(model, "instance", "layer", {only(visit)})'
    elif norm.method == "batch" and uses_the_batch(visit) and not ranks_of(visit.found.module)[1]:
        values, fix = shape[0] * positions, f'normkit.swap(model, "batch", "layer", {only(visit)})'
        fix = f"normkit.freeze(model, {only(visit)})" if has_learned_statistics(visit) else fix
    else:
        values = shape[1] if norm.method == "channel" and len(shape) > 1 else 0
    message = f"On input of shape {visit.shape} each group is one value, so the output does not depend on its size."
    return ("error", message, fix) if values == 1 else None


def channel_axis(examination: Examination) -> Iterator[Finding]:
    for visit in examination.norms:
        has_failed = examination.failure is not None and examination.failed_layer == visit.name
        if (verdict := _wrong_axis(visit, has_failed)) is not None:
            yield Finding("channel-axis", visit.name, *verdict)


def _wrong_axis(visit: NormVisit, has_failed: bool) -> Verdict:
    module, seen = visit.found.module, visit.input
    channels = getattr(module, "num_features", getattr(module, "num_channels", None))
    if (
        seen is None
        or len(seen.shape) < 2
        or channels is None
        or visit.method not in names_with_weight_along("channels")
    ):
        return None
    axis = next((axis for axis in (-1, *range(2, len(seen.shape))) if seen.shape[axis] == channels), None)
    transposed = f"norm(x.movedim({axis or -1}, 1)).movedim(1, {axis or -1})"
    fix = f"Move the channels to axis 1 for the call: {transposed}."
    if _is_unbatched(visit) and visit.shape[1] == channels:
        if len(visit.shape) == 2:
            fix = f"Features without positions have no instance statistics: use normkit.LayerNorm({channels})."
        else:
            fix = f"Use normkit.InstanceNorm{len(visit.shape) - 2}d({channels}), which takes a batch of this rank."
        if seen.shape[1] != channels or seen.lineage.features_from is not None:
            message = (
                f"It takes input of shape {visit.shape} for one sample, and the batch for its {channels} channels."
            )
            return "error" if has_failed else "warning", message, fix
    elif seen.shape[1] != channels:
        if axis or (not has_failed and visit.method == "instance"):
            message = f"It has {channels} channels, but axis 1 of its input of shape {seen.shape} has {seen.shape[1]}."
            fix = fix if axis else f"{path(visit.name)}.num_features = {seen.shape[1]}  # if axis 1 is the channels"
            return "error" if has_failed else "warning", message, fix
    elif len(seen.shape) > 2 and seen.shape[-1] > 1 and (source := seen.lineage.features_from) is not None:
        message = f"It takes axis 1 of {seen.shape} for the channels, but {source!r} put its features on the last axis."
        if axis == -1:
            return "warning", message, fix
        # A mixer's linear layers run along time on purpose.
        return "note", message, f"If axis 1 holds positions, move the last axis there, for {seen.shape[-1]} channels."
    return None


def dropout_before_norm(examination: Examination) -> Iterator[Finding]:
    """The variance shift of Li et al., 2019. It is measured, since a wide layer in between can average it away."""
    for visit in examination.norms:
        seen = visit.input
        if seen is None or seen.moments is None or not seen.lineage.dropouts or not tracks_statistics(visit.found):
            continue
        dropouts = seen.lineage.dropouts
        dropout = max(reversed(dropouts), key=lambda each: each.rate)
        if dropout.is_active != is_updating(visit):  # then the norm sees in training what it sees in eval
            continue
        if (flipped := examination.moments_with("dropout flipped").get(visit.name)) is None:
            continue
        noisy, clean = (seen.moments, flipped) if dropout.is_active else (flipped, seen.moments)
        ratio = float((noisy.variance / clean.variance).nanmedian())
        if not ratio > (DROPOUT_VARIANCE if dropout.rate > LIGHT_DROPOUT else LIGHT_DROPOUT_VARIANCE):
            continue
        others = f", with {len(dropouts) - 1} more," * (len(dropouts) > 1)
        message = (
            f"Dropout of {dropout.rate:g} in {named(dropout.layer)}{others} makes the variance here "
            f"{ratio:.2f} times what it is in eval mode, and the running variance learns the former."
        )
        if dropout.is_active:
            ways = f"move it behind the last Batch Norm, or end training with {recalibration(visit)}"
            fix = "".join(f"{path(each.layer)}.p = 0.0\n" for each in dropouts) + f"# Or {ways}"
            fix = fix if all(each.is_module for each in dropouts) else f"Remove it, {ways}."
        else:
            learned = float((visit.statistics[1].cpu().flatten() / clean.variance).nanmedian())
            if not (examination.has_real_data and learned > ratio**0.5):  # nearer to the clean variance
                continue
            fix = recalibration(visit)
        yield Finding("dropout-before-norm", visit.name, "warning", message, fix)


@for_each_norm
def bias_before_norm(visit: NormVisit) -> Verdict:
    norm, source, module = visit.found.norm, visit.biased_source, visit.found.module
    if norm is None or source is None or norm.is_fixed or is_frozen(module) or _is_unbatched(visit):
        return None
    if norm.method not in ("batch", "instance") and norm.num_groups != visit.shape[1]:
        return None
    fix = f"{path(source)}.bias = None"
    if norm.running_mean is not None:  # which has learned the bias
        fix = f"{path(visit.name)}.running_mean.sub_({path(source)}.bias.detach()); {fix}"
    return "note", f"It subtracts each channel's mean, which cancels the {visit.shape[1]} biases of {source!r}.", fix
