"""The function, and its report."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normkit.diagnosis.examine import Depth, examine
from normkit.diagnosis.plot import depth_figure
from normkit.diagnosis.rules import Finding, findings_in
from normkit.errors import ArgumentError
from normkit.extras import saved
from normkit.state import Example, require_module
from normkit.table import Table, Tabular

_SHOWN_OF_A_KIND = 3


@dataclasses.dataclass(frozen=True)
class Shift:
    """How a layer's input differs in the second run, in units of its 5% to 95% range in the first."""

    layer: str
    median: float
    range: float  # 1 if unchanged


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Tabular):
    findings: list[Finding]
    norms: int
    depths: list[Depth]
    other_depths: list[Depth] | None = None  # of the second batch or checkpoint

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def shifts(self) -> list[Shift]:
        shifts = []
        for first, second in zip(self.depths, self.other_depths or (), strict=False):
            if first.layer == second.layer and first.input_quantiles and second.input_quantiles:
                (low, median, high), (other_low, other_median, other_high) = (
                    first.input_quantiles,
                    second.input_quantiles,
                )
                if high > low:
                    shifts.append(
                        Shift(
                            first.layer, (other_median - median) / (high - low), (other_high - other_low) / (high - low)
                        )
                    )
        return shifts

    def table(self) -> Table:
        rows = []
        for (severity, code), group in itertools.groupby(
            self.findings, lambda finding: (finding.severity, finding.code)
        ):
            findings = list(group)
            rows += [
                [severity, code, f.layer or "(model)", f"{f.message}\nFix: {f.fix}"]
                for f in findings[:_SHOWN_OF_A_KIND]
            ]
            if len(findings) > _SHOWN_OF_A_KIND:
                rows.append([severity, code, "...", f"and {len(findings) - _SHOWN_OF_A_KIND} more layers"])
        counts = Counter(finding.severity for finding in self.findings)
        found = (
            ", ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items()) or "no findings"
        )
        footer = f"Examined {self.norms} norms: {found}."
        if self.shifts:
            most = max(self.shifts, key=lambda shift: abs(shift.median) + abs(shift.range - 1))
            footer += (
                f"\nThe input of {most.layer!r} shifts most: "
                f"its median by {most.median:+.2f} of its range, and its range {most.range:.2f}-fold."
            )
        return Table(["severity", "code", "layer", "evidence and fix"], rows, footer)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with None for any number that is not finite, so that it is valid JSON."""

        def finite(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [finite(item) for item in value]
            if isinstance(value, dict):
                return {key: finite(item) for key, item in value.items()}
            return None if isinstance(value, float) and not math.isfinite(value) else value

        return finite({**dataclasses.asdict(self), "shifts": [dataclasses.asdict(shift) for shift in self.shifts]})

    def plot(self, path: str | Path | None = None) -> Any:
        """A matplotlib figure of activation mean, variance and gradient norm against depth, saved if given a path."""
        runs = {"first": self.depths} | ({} if self.other_depths is None else {"second": self.other_depths})
        return saved(depth_figure(runs), path)


def doctor(
    model: nn.Module,
    example_inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    other_inputs: Any = None,
    other_state: Mapping[str, Tensor] | None = None,
    real_data: bool = True,
) -> Diagnosis:
    """Find what is wrong with a model's normalization, from one forward and backward pass in its current mode.

    The model's state, gradients and mode and the random state stay as they are. `loss` maps the model's output to a
    scalar. With a second batch or state dict, the report also shows how each layer's input shifts. Set
    `real_data=False` for made-up input, by which running statistics cannot be judged.
    """
    require_module(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ArgumentError(
            "doctor cannot see inside TorchScript; pass the model as it was before scripting or tracing"
        )
    own = model.state_dict() if other_state is not None else {}
    for key in own.keys() | (other_state or {}).keys():
        if key not in own or key not in other_state or own[key].shape != other_state[key].shape:  # type: ignore[operator,index]
            raise ArgumentError(f"other_state does not fit the model at {key!r}")

    example, compares = Example.of(example_inputs, kwargs), other_inputs is not None or other_state is not None
    examination = examine(model, example, loss, has_real_data=real_data, with_quantiles=compares)
    findings = findings_in(examination)
    if examination.failure is not None and not any(finding.code == "degenerate" for finding in findings):
        raise examination.failure
    other = None
    if compares and examination.failure is None:
        second = example if other_inputs is None else Example.of(other_inputs, kwargs)
        other = examine(model, second, loss, dict(other_state or {}), with_quantiles=True)
        if other.failure is not None:
            raise other.failure
    return Diagnosis(findings, len(examination.norms), examination.depths, None if other is None else other.depths)
