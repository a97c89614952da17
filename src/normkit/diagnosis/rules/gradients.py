"""How the gradient changes on its way from the last layers to the first."""

import math
from collections.abc import Iterator

import torch

from normkit.diagnosis.findings import Finding
from normkit.diagnosis.observation.records import Depth, Examination
from normkit.diagnosis.rules.batches import has_initial_statistics
from normkit.diagnosis.rules.precision import FLOAT16_LIMIT, cause_of, wider_range
from normkit.diagnosis.rules.scales import rescaling
from normkit.diagnosis.rules.statistics import RECALIBRATE, broken_channels
from normkit.diagnosis.rules.wiring import degenerate

# Between the first layers and the last.
GRADIENT_RANGE = 1e4
# A gradient with a smaller norm has only subnormal values in float16, which the next layer may round to 0.
FLOAT16_GRADIENT = torch.finfo(torch.float16).tiny


def _size(depth: Depth) -> float:
    return depth.gradient_norm or 0.0


def gradient_flow(examination: Examination) -> Iterator[Finding]:
    reached = [depth for depth in examination.depths if depth.gradient_norm is not None]
    if not reached or any(map(broken_channels, examination.norms)):
        return
    # The largest of a few layers at each end, since a residual branch may rightly start with almost no gradient.
    few = min(3, len(reached) // 8 + 1)
    if any(not math.isfinite(_size(depth)) for depth in reached) or examination.nonfinite is not None:
        yield _nonfinite(examination, reached)
    elif not any(map(_size, reached[:few])) and not examination.has_closed_gate:
        yield from _zero(examination, reached)
    elif flowing := list(filter(_size, reached)):
        yield from _out_of_range(examination, max(flowing[:few], key=_size), max(flowing[-few:], key=_size))


def _nonfinite(examination: Examination, reached: list[Depth]) -> Finding:
    if (origin := examination.nonfinite) is not None:
        message = "No usable gradient can come from a forward pass that is not finite from here on."
        return Finding("exploding-gradient", origin.layer, "error", message, cause_of(origin, examination)[1])
    overflowed = [depth for depth in reached if not math.isfinite(_size(depth))]
    message = f"Gradients are not finite in {len(overflowed)} layers, of which backward reaches this one first."
    largest = max((size for size in map(_size, reached) if size < math.inf), default=0.0)
    if not examination.has_finite_loss:
        fix = "The loss itself is not finite. Look in it for the logarithm of 0, or a mean over no targets."
    elif overflowed[-1].layer in examination.float16_peaks and largest > FLOAT16_LIMIT / GRADIENT_RANGE:
        fix = wider_range(examination)
    elif largest > GRADIENT_RANGE * _size(reached[-1]):
        fix = rescaling(examination)
    else:
        fix = "Look just after it for a root, a norm or a logarithm of 0, or for torch.where with a NaN on one side."
    return Finding("exploding-gradient", overflowed[-1].layer, "error", message, fix)


def _zero(examination: Examination, reached: list[Depth]) -> Iterator[Finding]:
    if any(degenerate(examination)):  # which is the cause, and has its own finding
        return
    count = next((index for index, depth in enumerate(reached) if _size(depth)), len(reached))
    message = f"The gradient is exactly zero in the first {count} layers, of which this is the last."
    if (
        reached[count - 1].layer in examination.float16_peaks
        and _size(reached[min(count, len(reached) - 1)]) < FLOAT16_GRADIENT
    ):
        fix = f"# Scale the loss with torch.amp.GradScaler, or:\n{wider_range(examination)}"
    elif count < len(reached) and _size(reached[count]) < _size(reached[-1]) / GRADIENT_RANGE:
        fix = rescaling(examination)
    else:
        fix = (
            "Look just after it for what passes no gradient: a ReLU whose input is all negative, a saturated "
            "activation or clamp, rounding, or a frozen weight of 0."
        )
    yield Finding("vanishing-gradient", reached[count - 1].layer, "warning", message, fix)


def _out_of_range(examination: Examination, first: Depth, last: Depth) -> Iterator[Finding]:
    ratio = _size(first) / _size(last)
    if 1 / GRADIENT_RANGE <= ratio <= GRADIENT_RANGE:
        return
    message, fix = f"The gradient's norm here is {ratio:.1e} times that at {last.layer!r}.", rescaling(examination)
    if any(not visit.found.module.training and has_initial_statistics(visit) for visit in examination.norms):
        message += " Norms in eval mode still have their initial statistics, so they do not normalize."
        fix = RECALIBRATE
    yield Finding("vanishing-gradient" if ratio < 1 else "exploding-gradient", first.layer, "warning", message, fix)
