"""Judging the tensors of a checkpoint without the model that they belong to."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from normkit.analysis.recognize import Found
from normkit.diagnosis.findings import SEVERITIES, Finding
from normkit.diagnosis.observation.examine import nonfinite_names
from normkit.diagnosis.observation.records import Examination, NormVisit
from normkit.diagnosis.report import Diagnosis
from normkit.diagnosis.rules import precision, scales, statistics
from normkit.weights.spectral_vectors import SpectralVectors

_RULES = statistics.nonfinite_statistics, statistics.never_updated, precision.low_precision_statistics
# A best loss, or a mask, may rightly be infinite.
_PARAMETER = re.compile(r"(^|[._])(weight|bias|gamma|beta|original\d?)(_[a-z0-9_]+)?$")
# The name of a spectral norm's u, and what takes the place of its end in the names of the layer, the weight and v.
_SPECTRAL_NAMES = {
    re.compile(r"\.?parametrizations\.(\w+)\.0\._u$"): lambda u: (u.removesuffix("0._u") + "original", u[:-1] + "v"),
    re.compile(r"(^|\.)\w+_u$"): lambda u: (u[:-1] + "orig", u[:-1] + "v"),
}


def judge_checkpoint(tensors: Mapping[str, Tensor]) -> Diagnosis:
    """Every copy of a model among the tensors is judged. Layers have the names that they have there."""
    examination = Examination(list(_norms_in(tensors)), has_real_data=False)
    findings = [finding for rule in _RULES for finding in rule(examination)]
    # A layer without a count may hold constants, such as a scale and a shift that statistics were folded into.
    uncounted = {visit.name for visit in examination.norms if visit.found.module.num_batches_tracked is None}
    findings = [
        dataclasses.replace(each, severity="note") if each.code == "never-updated" and each.layer in uncounted else each
        for each in findings
    ]
    findings += map(scales.stale_vectors, _stale_vectors_in(tensors))
    for name in nonfinite_names({name: x for name, x in tensors.items() if _PARAMETER.search(name)}):
        message = f"{name!r} holds NaN or infinite values."
        layer = name.rpartition(".")[0]
        findings.append(Finding("nonfinite-parameter", layer, "error", message, precision.BACK_TO_A_CHECKPOINT))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    note = "Without a model, only stored values are judged, and only norms with running statistics are counted."
    return Diagnosis(findings, len(examination.norms), [], notes=[note])


def _norms_in(tensors: Mapping[str, Tensor]) -> Iterator[NormVisit]:
    for prefix in [name.removesuffix("running_mean") for name in tensors if f".{name}".endswith(".running_mean")]:
        if getattr(tensors.get(prefix + "running_var"), "shape", None) != tensors[prefix + "running_mean"].shape:
            continue
        stand_in = nn.Module().eval()
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            stand_in.register_buffer(name, tensors.get(prefix + name))
        if prefix + "weight" in tensors:
            stand_in.weight = nn.Parameter(tensors[prefix + "weight"], requires_grad=False)
        yield NormVisit(Found(prefix.removesuffix("."), "", stand_in, None, ""), is_model_training=False, calls=1)


def _stale_vectors_in(tensors: Mapping[str, Tensor]) -> Iterator[SpectralVectors]:
    for name, u in tensors.items():
        for pattern, others in _SPECTRAL_NAMES.items():
            if pattern.search(name) and all(other in tensors for other in others(name)):
                weight, v = (tensors[other] for other in others(name))
                # The file does not say along which axis the weight is flattened.
                dims = [
                    dim for dim, size in enumerate(weight.shape) if (size, weight.numel()) == (len(u), len(u) * len(v))
                ]
                readings = [SpectralVectors(pattern.sub("", name), weight, u, v, dim) for dim in dims]
                if readings and all(reading.are_stale() for reading in readings):
                    yield readings[0]
