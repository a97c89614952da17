"""Which of doctor's findings on a sample mean that a run has begun to go wrong."""

import dataclasses
from collections.abc import Iterator

from normkit.diagnosis.findings import Finding
from normkit.diagnosis.observation.records import Examination
from normkit.diagnosis.rules import precision, scales, statistics
from normkit.diagnosis.rules.batches import has_learned_statistics

# Those about what changes as a model trains. The rest judge how it is set up, which is for doctor.
_RULES = (
    precision.nonfinite_forward,
    statistics.nonfinite_statistics,
    statistics.skipped_updates,
    statistics.stale_statistics,
    precision.large_activations,
    scales.outlier_channels,
    scales.saturated_attention,
)
# These name the first layer at fault. As the trouble spreads, that becomes an earlier one.
_ONCE_FOR_THE_MODEL = "nonfinite-forward", "large-activations", "float16-headroom", "outlier-channels"
# The steps that running statistics get to catch up with new data. With Keras's momentum of 0.01, they close 95% in it.
_CATCHING_UP = 300


@dataclasses.dataclass(frozen=True)
class RunFinding(Finding):
    """One thing that `monitor` found.

    Attributes:
        code: The kind of finding, such as "saturated-attention".
        layer: Its name in `named_modules`.
        severity: "error" or "warning".
        message: The evidence.
        fix: What to do.
        step: The first sampled step that showed it.
    """

    step: int


class Trends:
    def __init__(self, first_step: int) -> None:
        self._first_step, self._reported = first_step, set[tuple[str, str]]()
        self._began_small: bool | None = None
        self._have_fitted: set[str] = set()  # the norms whose running statistics have once matched the data
        self._stale: dict[str, RunFinding] = {}  # in the last sample

    def new_findings(self, examination: Examination, step: int) -> Iterator[RunFinding]:
        found = [RunFinding(**vars(finding), step=step) for rule in _RULES for finding in rule(examination)]
        if self._began_small is None and examination.depths:  # trained models may rightly have large values
            self._began_small = all(finding.code != "large-activations" for finding in found)
        lasting = self._lasting(examination, [each for each in found if each.code == "stale-statistics"], step)
        for finding in [each for each in found if each.code != "stale-statistics"] + lasting:
            key = finding.code, "" if finding.code in _ONCE_FOR_THE_MODEL else finding.layer
            has_grown = finding.code == "large-activations" and self._began_small
            if (finding.severity != "note" or has_grown) and key not in self._reported:
                self._reported.add(key)
                yield dataclasses.replace(finding, severity="warning") if has_grown else finding

    def _lasting(self, examination: Examination, findings: list[RunFinding], step: int) -> list[RunFinding]:
        """One odd batch is no drift, and nor are statistics that are still catching up with the start of the run."""
        before, self._stale, stale = self._stale, {}, {finding.layer: finding for finding in findings}
        for visit in examination.norms:
            if visit.name not in stale:
                if visit.input is not None and has_learned_statistics(visit):
                    self._have_fitted.add(visit.name)
            elif visit.name in self._have_fitted or step >= self._first_step + _CATCHING_UP:
                self._stale[visit.name] = stale[visit.name]
        return [finding for layer, finding in before.items() if layer in self._stale]
