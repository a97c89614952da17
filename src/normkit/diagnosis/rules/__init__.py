"""One small rule for each finding, by subject. Each threshold is a constant beside its rule, with its reason."""

from normkit.diagnosis.findings import SEVERITIES, Finding, Rule
from normkit.diagnosis.observation.records import Examination
from normkit.diagnosis.rules import batches, gradients, optimizer, precision, scales, statistics, wiring

# Within one severity, causes come before what may follow from them.
_RULES: tuple[Rule, ...] = (
    wiring.degenerate,
    wiring.channel_axis,
    statistics.nonfinite_statistics,
    precision.nonfinite_forward,
    batches.small_batch,
    batches.unsynced,
    batches.padding_in_statistics,
    statistics.skipped_updates,
    precision.low_precision_statistics,
    statistics.frozen_but_updating,
    statistics.updated_twice,
    statistics.momentum_as_decay,
    statistics.never_updated,
    scales.spectral_vectors,
    wiring.dropout_before_norm,
    statistics.stale_statistics,
    precision.large_activations,
    scales.outlier_channels,
    scales.eps_dominates,
    scales.saturated_attention,
    optimizer.missing_from_optimizer,
    optimizer.weight_decay_on_norms,
    optimizer.stuck_gains,
    gradients.gradient_flow,
    wiring.bias_before_norm,
)


def findings_in(examination: Examination) -> list[Finding]:
    """The most serious first."""
    findings = [finding for rule in _RULES for finding in rule(examination)]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
