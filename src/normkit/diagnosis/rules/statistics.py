"""Running statistics: broken, stale, or updated too often, too fast or never."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from normkit.diagnosis.findings import Finding, Verdict, for_each_norm, only, path
from normkit.diagnosis.observation.records import Examination, NormVisit, values_at_hand
from normkit.diagnosis.rules.batches import (
    SMALL_BATCH,
    batches_seen,
    has_initial_statistics,
    has_learned_statistics,
    sees_padding,
    swap,
)
from normkit.internals import NormBase
from normkit.reference.moments import Moments
from normkit.rewrites.freeze import is_frozen, tracks_statistics

RECALIBRATE = "normkit.recalibrate(model, batches)"

# For the median channel. Pretrained ResNets on one or two photographs stay well inside both.
STALE_SHIFT, STALE_SPREAD = 1.0, 2.5
# Times those, where the statistics are constants. The layers before them were trained without regard to them, which
# leaves a shift of 1.3 in pretrained DETR.
CONSTANTS_MARGIN = 3
# Initial statistics that are this close to the data's do no harm. It is twice the noise of a batch of 64 values.
HARMLESS_SHIFT, HARMLESS_SPREAD = 0.25, 1.2
# Above this, the newest batch outweighs all others together. Keras's default is 0.99, and means torch's 0.01.
HIGHEST_MOMENTUM = 0.5


def is_updating(visit: NormVisit) -> bool:
    module = visit.found.module
    is_switched_on = getattr(module, "track_running_stats", True) and getattr(module, "momentum", None) != 0
    return tracks_statistics(visit.found) and module.training and is_switched_on and not visit.is_held_by_call


def recalibration(visit: NormVisit) -> str:
    """`recalibrate` passes over a layer that is frozen, unknown, or in eval mode inside a training model."""
    module, fix = visit.found.module, RECALIBRATE
    if not tracks_statistics(visit.found):
        return "Its statistics are constants: load them again, and prepare the input as it was when they were measured."
    if visit.shape and visit.found.norm is None and not visit.called:
        return "Reset its statistics, and run training batches through it in training mode."
    if visit.is_model_training and not getattr(module, "training_when_unfrozen", module.training):
        fix = f"{path(visit.name)}.train(); {fix}; {path(visit.name)}.eval()"
    if is_frozen(module):
        affine = ", affine=True" if vars(module)["frozen_parameters"] else ""
        fix = f"normkit.unfreeze(model, {only(visit)}); {fix}; normkit.freeze(model, {only(visit)}{affine})"
    return fix


def broken_channels(visit: NormVisit) -> int:
    if not visit.statistics:
        return 0
    mean, variance = visit.statistics
    return int((~(mean.isfinite() & variance.isfinite() & (variance >= 0))).sum())


@for_each_norm
def nonfinite_statistics(visit: NormVisit) -> Verdict:
    if not (broken := broken_channels(visit)):
        return None
    message = f"{broken} of {visit.statistics[0].numel()} channels have a NaN, infinite or negative running statistic."
    return "error", message + " Their output in eval mode is ruined.", recalibration(visit)


@for_each_norm
def skipped_updates(visit: NormVisit) -> Verdict:
    total, recent = visit.skipped
    if total == 0:
        return None
    # A gradient scaler overflows now and then by design.
    is_serious = recent > 0 or total > 0.1 * batches_seen(visit) > 0
    message = f"{total} updates were skipped for empty or non-finite batches, {recent} of them since the last good one."
    return "warning" if is_serious else "note", message + " Mend their source first.", recalibration(visit)


@for_each_norm
def frozen_but_updating(visit: NormVisit) -> Verdict:
    parameters = list(visit.found.module.parameters())
    if not is_updating(visit) or not parameters or any(parameter.requires_grad for parameter in parameters):
        return None
    message = (
        f"Its {len(parameters)} parameters are frozen, but in training mode each batch still moves its statistics."
    )
    # Initial statistics are not worth keeping.
    return (
        "warning",
        message,
        f"{RECALIBRATE}; " * has_initial_statistics(visit) + f"normkit.freeze(model, {only(visit)})",
    )


@for_each_norm
def updated_twice(visit: NormVisit) -> Verdict:
    if visit.updated_in_backward:
        message = "Its statistics moved again during backward: activation checkpointing repeats the update."
        return "warning", message, "normkit.accelerate(model)"
    if not is_updating(visit) or visit.calls < 2:
        return None
    message = f"One forward pass calls it {visit.calls} times, so its statistics blend {visit.calls} distributions."
    if has_learned_statistics(visit) or visit.method is None:
        return "warning", message, f"normkit.freeze(model, {only(visit)})  # or give each call a norm of its own"
    return "warning", message, swap(visit, "group", f", {only(visit)}")


@for_each_norm
def momentum_as_decay(visit: NormVisit) -> Verdict:
    """A momentum of 1 is no decay, since that would never update. Meta-learning sets it on purpose."""
    momentum = getattr(visit.found.module, "momentum", None)
    if momentum is None or not tracks_statistics(visit.found):
        return None
    has_torchs_meaning = isinstance(visit.found.module, NormBase) or visit.called.get("momentum") == momentum
    if not has_torchs_meaning or not HIGHEST_MOMENTUM < float(momentum) < 1:
        return None
    message = (
        f"Its momentum is {float(momentum):g}, so the last batch alone makes up {100 * float(momentum):g}% of its "
        "running statistics. In torch the momentum is the weight of the new batch; in Keras and Flax, that of the old "
        "value."
    )
    return (
        "warning" if is_updating(visit) else "note",
        message,
        f"{path(visit.name)}.momentum = {1 - float(momentum):.3g}",
    )


class Mismatch(NamedTuple):
    """Between the data and the running statistics, in the median channel."""

    shift: float  # in running standard deviations
    spread: float

    def __str__(self) -> str:
        return (
            f"In the median channel the data's mean is {self.shift:.2g} running standard deviations away, "
            f"and its spread is {self.spread:.2g} times the running one."
        )

    def exceeds(self, shift: float, wider: float, narrower: float) -> bool:
        return self.shift > shift or self.spread > wider or self.spread < 1 / narrower


def mismatch_of(visit: NormVisit, examination: Examination) -> Mismatch | None:
    """None if the batch cannot tell."""
    moments = visit.input.moments if visit.input else None
    if not examination.has_real_data or moments is None or moments.count.min() < SMALL_BATCH or sees_padding(visit):
        return None
    return _mismatch(visit, moments)


def _mismatch(visit: NormVisit, moments: Moments) -> Mismatch:
    mean, variance = (buffer.detach().cpu().double().flatten() for buffer in visit.statistics)
    eps = getattr(visit.found.norm, "eps", None) or 0.0
    shift = float(((moments.mean - mean).abs() / (variance + eps).sqrt()).nanmedian())
    return Mismatch(shift, float(((moments.variance + eps) / (variance + eps)).sqrt().nanmedian()))


def has_moved(gain: Tensor | None) -> bool:
    """Initializers fill a gain with one number."""
    values = values_at_hand(gain)
    return values is not None and bool((values != values.flatten()[0]).any())


NEVER_UPDATED = (
    "Its running statistics are still the initial 0 and 1, so in eval mode it does not normalize. "
    "A moving average or a target network is left so if only the parameters are copied to it."
)


def never_updated(examination: Examination) -> Iterator[Finding]:
    gains = [visit.gain for visit in examination.norms if visit.gain is not None]
    is_trained = any(map(has_moved, gains))
    for visit in examination.norms:
        module, fix = visit.found.module, recalibration(visit)
        if not (tracks_statistics(visit.found) and has_initial_statistics(visit)):
            continue
        # Its gain was trained elsewhere, if it does not run here or takes no gradient.
        is_copy = has_moved(visit.gain) and not (visit.calls and getattr(visit.gain, "requires_grad", True))
        if not is_copy and (is_updating(visit) or not visit.calls):
            continue
        if not visit.calls:
            fix = "Copy the buffers to it too, or call normkit.recalibrate on the copy that holds it."
        if getattr(module, "momentum", None) == 0:
            fix = f"{path(visit.name)}.momentum = 0.1; {fix}"
        if not getattr(module, "track_running_stats", True):
            fix = f"{path(visit.name)}.track_running_stats = True; {fix}"
        off = mismatch_of(visit, examination)
        is_off = off is not None and off.exceeds(HARMLESS_SHIFT, HARMLESS_SPREAD, HARMLESS_SPREAD)
        if is_trained or is_off or batches_seen(visit):
            is_new = bool(gains) and not is_trained and not batches_seen(visit)
            yield Finding("never-updated", visit.name, "note" if is_new else "warning", NEVER_UPDATED, fix)


def _is_stale(visit: NormVisit, off: Mismatch, margin: float = 1) -> bool:
    # One or two samples lack the variance between samples, so a narrower spread means less there.
    narrower = STALE_SPREAD * (2 if (visit.input or visit).shape[0] < SMALL_BATCH else 1)
    return off.exceeds(margin * STALE_SHIFT, margin * STALE_SPREAD, margin * narrower)


def stale_statistics(examination: Examination) -> Iterator[Finding]:
    is_downstream = False  # of a stale layer in eval mode, whose output misleads the ones after it
    for visit in examination.norms_in_order:
        off, is_first = mismatch_of(visit, examination), visit.input and not visit.input.lineage.is_normalized
        if off is None or not _is_stale(visit, off) or (has_initial_statistics(visit) and visit.found.module.training):
            continue
        if visit.measures_its_input and not is_first:
            # In a batch of a few like pictures, the norms before this one blow up channels that hardly vary.
            in_eval = examination.moments_with("norms in eval").get(visit.name)
            if (
                in_eval is not None
                and in_eval.mean.isfinite().all()
                and not _is_stale(visit, _mismatch(visit, in_eval))
            ):
                continue
        message, fix = str(off), recalibration(visit)
        is_catching_up = has_initial_statistics(visit) or (is_updating(visit) and not has_learned_statistics(visit))
        if is_first and not examination.reads_only_tokens and not is_catching_up:
            message += (
                " No norm comes before this one, so the likely cause is the preprocessing: the input's range, mean, "
                "standard deviation or order of channels."
            )
            advice = "Make the preprocessing that of training."
            fix = (
                f"# {advice}\n# Only if the data has really changed:\n{fix}"
                if tracks_statistics(visit.found)
                else advice
            )
        elif not tracks_statistics(visit.found) and not _is_stale(visit, off, CONSTANTS_MARGIN):
            continue
        yield Finding("stale-statistics", visit.name, "note" if is_downstream else "warning", message, fix)
        is_downstream = is_downstream or not visit.measures_its_input
