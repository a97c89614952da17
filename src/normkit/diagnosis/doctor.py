"""The public function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from normkit.analysis.checking import require_values
from normkit.analysis.recognize import find_norms
from normkit.diagnosis.findings import named
from normkit.diagnosis.observation.examine import Step, examine
from normkit.diagnosis.observation.records import Examination
from normkit.diagnosis.report import Diagnosis
from normkit.diagnosis.rules import findings_in
from normkit.errors import ArgumentError
from normkit.state import Example, require_module


def doctor(
    model: nn.Module,
    example_inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    other_inputs: Any = None,
    other_state: Mapping[str, Tensor] | None = None,
    real_data: bool = True,
) -> Diagnosis:
    """Find what is wrong with a model's normalization, from one forward and backward pass in its current mode.

    The model's state, gradients and mode, the optimizer and the random state stay as they are.

    Args:
        model: Any module but TorchScript.
        example_inputs: One batch: a tuple of positional arguments, a dict of keyword arguments, or one argument.
        kwargs: More keyword arguments for the model, such as an attention mask.
        loss: Maps the model's output to a scalar. By default, a random direction of the output stands in.
        optimizer: The one that trains the model, or several. Its parameters, weight decay and step size are judged.
        other_inputs: A second batch. The report then shows how each layer's input shifts.
        other_state: A second state dict, likewise.
        real_data: False for made-up input, by which running statistics cannot be judged.

    Returns:
        A report that prints as a table, with `findings`, `errors`, `depths`, `shifts`, `to_dict()` and `plot(path)`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.BatchNorm2d(8))
        >>> [finding.code for finding in normkit.doctor(model, (torch.randn(2, 3, 8, 8),)).findings]
        ['small-batch']
    """
    require_module(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ArgumentError(
            "doctor cannot see inside TorchScript; pass the model as it was before scripting or tracing"
        )
    require_values(model)
    if other_state is not None:
        _require_fit(model.state_dict(), other_state)
    optimizers, norms = _named_optimizers(optimizer, model), list(find_norms(model))

    example, compares = Example.of(example_inputs, kwargs), other_inputs is not None or other_state is not None
    examination = examine(model, norms, Step(example, loss, with_quantiles=compares))
    examination.has_real_data, examination.optimizers = real_data, optimizers
    findings = findings_in(examination)
    explained = {finding.layer for finding in findings if finding.code in ("degenerate", "channel-axis")}
    if examination.failure is not None and examination.failed_layer not in explained and not examination.nonfinite:
        raise examination.failure
    other = None
    if compares and examination.failure is None:
        second = example if other_inputs is None else Example.of(other_inputs, kwargs)
        other = examine(model, norms, Step(second, loss, other_state or {}, with_quantiles=True))
        if other.failure is not None:
            raise other.failure
    return Diagnosis(
        findings, len(norms), examination.depths, other.depths if other else None, list(_blind_spots(examination))
    )


def _require_fit(own: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> None:
    for key in own.keys() | other.keys():
        if key not in own or key not in other or getattr(own[key], "shape", ()) != getattr(other[key], "shape", ()):
            raise ArgumentError(f"other_state does not fit the model at {key!r}")


def _named_optimizers(given: Any, model: nn.Module) -> dict[str, Optimizer]:
    """By the names that fixes use."""
    if given is None:
        return {}
    is_several = isinstance(given, Sequence)
    by_name = {f"optimizer[{index}]": each for index, each in enumerate(given)} if is_several else {"optimizer": given}
    for name, each in by_name.items():
        if not hasattr(each, "param_groups"):
            raise TypeError(f"{name} must be a torch.optim.Optimizer, got {type(each).__name__}")
    held = {parameter for each in by_name.values() for group in each.param_groups for parameter in group["params"]}
    if held.isdisjoint(model.parameters()):
        raise ArgumentError("the optimizer holds none of this model's parameters; it was made for another, or a copy")
    return by_name


def _blind_spots(examination: Examination) -> Iterator[str]:
    """So that "no findings" never stands for "did not look"."""
    if examination.failure is not None:
        where, error = named(examination.failed_layer or ""), examination.failure
        yield f"The forward pass stopped in {where}, with {type(error).__name__}: {error}"
        return
    if examination.backward_failure is not None:
        yield f"Gradients were not examined, since the backward pass failed: {examination.backward_failure}"
    hidden = ", or ran inside a transform of torch.func" * examination.has_hidden_calls
    unseen = {
        f"did not run{hidden}": [visit for visit in examination.norms if not visit.calls],
        "could not be recognized": [visit for visit in examination.norms if visit.calls and not visit.found.norm],
        "got empty, nested or sparse input": [visit for visit in examination.norms if visit.calls and not visit.shape],
        "have their running statistics offloaded": [
            visit for visit in examination.norms if any(buffer.is_meta for buffer in visit.found.module.buffers())
        ],
    }
    for reason, visits in unseen.items():
        if visits:
            yield f"Not fully examined: {len(visits)} of the norms {reason}, such as {visits[0].name!r}."
    if not examination.has_real_data and any(visit.statistics for visit in examination.norms):
        yield "The input is made up, so running statistics were not compared with it."
