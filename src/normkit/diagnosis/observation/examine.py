"""One forward and backward pass, in order."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normkit.analysis.recognize import Found
from normkit.diagnosis.observation.backward import readers_of_nodes, roots_of, run_backward
from normkit.diagnosis.observation.functions import FunctionWatch
from normkit.diagnosis.observation.lending import lend
from normkit.diagnosis.observation.recorder import Recorder, is_measurable
from normkit.diagnosis.observation.records import Change, Examination, NormVisit, values_at_hand
from normkit.reference.moments import Moments
from normkit.rewrites.freeze import tracks_statistics
from normkit.state import Example, tensors_in, uncompiled, untouched, unwrapped
from normkit.weights.spectral_vectors import spectral_vectors

_ADDED = re.compile(r"bias|token|embed|pos")  # these start at zero too, and hold nothing back


@dataclasses.dataclass(frozen=True)
class Step:
    example: Example
    loss: Callable[[Any], Tensor] | None = None
    state: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)  # to run on, in place of the model's own
    with_quantiles: bool = False


def examine(model: nn.Module, norms: list[Found], step: Step) -> Examination:
    with _recording(model, norms, step) as (recorder, stand_ins):
        examination, output = recorder.examination, _forward(model, step, recorder)
        if examination.nonfinite is not None:
            examination.nonfinite_parameter = next(nonfinite_names(dict(model.named_parameters())), None)
        if examination.failure is None:
            _backward(model, output, step, recorder, stand_ins)
    examination.spectral_vectors = list(spectral_vectors(model))
    examination.moments_with = functools.cache(functools.partial(_moments_with, model, norms, step))
    return examination


def _moments_with(model: nn.Module, norms: list[Found], step: Step, change: Change) -> dict[str, Moments]:
    with _recording(model, norms, step) as (recorder, _):
        for found in filter(tracks_statistics, norms) if change == "norms in eval" else ():
            found.module.training = False
        _forward(model, step, recorder, flips_dropout=change == "dropout flipped")
    return {
        visit.name: visit.input.moments for visit in recorder.examination.norms if visit.input and visit.input.moments
    }


def nonfinite_names(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    held = ((name, values_at_hand(x)) for name, x in tensors.items())
    return (name for name, x in held if is_measurable(x) and not x.isfinite().all())


@contextlib.contextmanager
def _recording(model: nn.Module, norms: list[Found], step: Step) -> Iterator[tuple[Recorder, dict[Tensor, Tensor]]]:
    visits = [NormVisit(found, model.training, skipped=skipped_of(found)) for found in norms]
    recorder = Recorder(Examination(visits), step.with_quantiles)
    with torch.inference_mode(False), torch.enable_grad(), uncompiled(), untouched(model):
        recorder.attach(model)
        yield recorder, lend(model, step.state)


def _forward(model: nn.Module, step: Step, recorder: Recorder, flips_dropout: bool = False) -> Any:
    examination, output = recorder.examination, None
    try:
        with FunctionWatch(recorder, flips_dropout):
            output = step.example.run(unwrapped(model))
    except Exception as error:  # which is raised again unless a finding explains it
        examination.failure, examination.failed_layer = error, getattr(recorder.current_call, "name", None)
    recorder.see_result(output)
    return output


def _backward(model: nn.Module, output: Any, step: Step, recorder: Recorder, stand_ins: dict[Tensor, Tensor]) -> None:
    examination, roots = recorder.examination, roots_of(output, step.loss)
    examination.has_finite_loss = all(root.dim() or root.isfinite() for root in roots)
    readers = readers_of_nodes([tensor for tensor in (*roots, *tensors_in(output)) if tensor.requires_grad])
    for visit, node in recorder.bias_nodes:
        if node is not None and readers[node] > 1:
            visit.biased_source = None

    has_loss = all(root.dim() == 0 for root in roots)
    gains = {stand_ins.get(visit.gain): visit for visit in examination.norms if has_loss and visit.gain is not None}
    gates = _closed_gates(model, examination)

    def see_gradient(leaf: Any) -> None:
        if leaf in gains:
            gains[leaf].gain_gradient = float(leaf.grad.abs().median())
        examination.has_closed_gate |= leaf in gates and bool(leaf.grad.any())

    tracking = [visit for visit in examination.norms if tracks_statistics(visit.found) and visit.statistics]
    before = [[buffer.clone() for buffer in visit.found.module.buffers()] for visit in tracking]
    try:
        run_backward(roots, readers, see_gradient)
    except RuntimeError as error:  # a model for inference may work in place, or call what has no derivative
        examination.backward_failure = error
        for depth in examination.depths:
            depth.gradient_norm = None
    for visit, buffers in zip(tracking, before, strict=True):
        pairs = zip(visit.found.module.buffers(), buffers, strict=True)
        visit.updated_in_backward = any(not torch.equal(new.nan_to_num(), old.nan_to_num()) for new, old in pairs)
        total, recent = skipped_of(visit.found)
        visit.skipped = max(total, visit.skipped[0]), max(recent, visit.skipped[1])


def _closed_gates(model: nn.Module, examination: Examination) -> set[Tensor]:
    """The factors that start at zero by design: a branch's last gain, an adapter's second half, a scalar gate."""
    is_open = {depth.layer for depth in examination.depths if depth.is_norm and depth.variance > 0}  # as by 1 + weight
    return {
        parameter
        for name, parameter in model.named_parameters()
        if not _ADDED.search(name.rpartition(".")[2]) and name.rpartition(".")[0] not in is_open
        if (values := values_at_hand(parameter)) is not None and not values.any()
    }


def skipped_of(found: Found) -> tuple[int, int]:
    counts = getattr(found.module, "skipped_updates", None)
    return (0, 0) if counts is None or counts.is_meta else (int(counts[0]), int(counts[1]))
