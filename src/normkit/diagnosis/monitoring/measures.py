"""The numbers that are logged for one sample, and what is kept of them."""

import sys
from collections.abc import Iterator

from normkit.diagnosis.observation.depths import size_of
from normkit.diagnosis.observation.records import Examination, NormVisit, values_at_hand
from normkit.diagnosis.rules.precision import FLOAT16_LIMIT
from normkit.diagnosis.rules.statistics import mismatch_of

MOST_KEPT = 512  # samples


def measures_of(examination: Examination) -> dict[str, float]:
    """Each name is a measure and a layer, as in "input_rms/blocks.3.norm". TensorBoard groups them by the measure."""
    measures = {
        sys.intern(f"{measure}/{visit.name}"): value
        for visit in examination.norms
        for measure, value in _of_norm(visit, examination)
    }
    for depth in examination.depths:
        if depth.is_norm and depth.gradient_norm is not None:
            measures.setdefault(f"output_gradient/{depth.layer}", depth.gradient_norm)
    for attention in sorted(examination.attentions, key=lambda attention: attention.largest):
        measures[f"attention_logit/{attention.layer}"] = attention.largest
    return measures


def _of_norm(visit: NormVisit, examination: Examination) -> Iterator[tuple[str, float]]:
    if visit.size is not None:
        rms, peak = visit.size
        yield "input_rms", rms
        if peak != 0:
            yield "headroom", FLOAT16_LIMIT / peak
    if (gain := values_at_hand(visit.gain)) is not None:
        yield from zip(
            ("gain_rms", "gain_max"), size_of(gain.float() + getattr(visit.found.norm, "unit_offset", 0)), strict=True
        )
    if visit.gain is not None and visit.gain.is_leaf and (gradient := values_at_hand(visit.gain.grad)) is not None:
        yield "gain_gradient", size_of(gradient)[0]
    if visit.statistics and (mismatch := mismatch_of(visit, examination)) is not None:
        yield from zip(("mean_drift", "spread_drift"), mismatch, strict=True)
    if hasattr(visit.found.module, "skipped_updates"):
        yield "skipped_updates", float(visit.skipped[0])


class History:
    """Evenly spaced samples of the whole run, and the latest. When it is full, every second one is dropped."""

    def __init__(self) -> None:
        self._kept: list[tuple[int, dict[str, float]]] = []
        self._latest: list[tuple[int, dict[str, float]]] = []
        self.count, self._spacing = 0, 1

    def add(self, step: int, measures: dict[str, float]) -> None:
        self._latest = [(step, measures)]
        if self.count % self._spacing == 0:
            self._kept.append(self._latest.pop())
        if len(self._kept) > MOST_KEPT:
            self._kept, self._spacing = self._kept[::2], 2 * self._spacing
        self.count += 1

    def by_name(self) -> dict[str, list[tuple[int, float]]]:
        series: dict[str, list[tuple[int, float]]] = {}
        for step, measures in self._kept + self._latest:
            for name, value in measures.items():
                series.setdefault(name, []).append((step, value))
        return series
