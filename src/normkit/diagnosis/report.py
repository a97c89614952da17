"""What `doctor` returns."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from normkit.diagnosis.findings import Finding
from normkit.diagnosis.observation.records import Depth
from normkit.diagnosis.plot import depth_figure
from normkit.extras import saved
from normkit.table import Table, Tabular

_SHOWN_OF_A_KIND = 3


@dataclasses.dataclass(frozen=True)
class Shift:
    """How a layer's input differs in the second run, in units of its 5% to 95% range in the first.

    Attributes:
        layer: Its name in `named_modules`.
        median: How far the median moved.
        range: The new range, which is 1 if unchanged.
    """

    layer: str
    median: float
    range: float


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Tabular):
    """What `doctor` found. It prints as a table.

    Attributes:
        findings: With the most serious first.
        norms: How many norms it examined.
        depths: The measurements of each layer, in the order of running.
        other_depths: The same for the second batch or checkpoint, if there was one.
        notes: What could not be examined.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.BatchNorm2d(8))
        >>> diagnosis = normkit.doctor(model, (torch.randn(16, 3, 8, 8),))
        >>> diagnosis.errors
        []
    """

    findings: list[Finding]
    norms: int
    depths: list[Depth]
    other_depths: list[Depth] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        """The findings whose severity is "error"."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def shifts(self) -> list[Shift]:
        """How each layer's input differs with the second batch or checkpoint. Empty if there was none."""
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
        counts = Counter(finding.severity for finding in self.findings)
        found = (
            ", ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items()) or "no findings"
        )
        footer = f"Examined {self.norms} norm{'s' * (self.norms != 1)}: {found}."
        if self.shifts:
            most = max(self.shifts, key=lambda shift: abs(shift.median) + abs(shift.range - 1))
            footer += (
                f"\nThe input of {most.layer!r} shifts most: "
                f"its median by {most.median:+.2f} of its range, and its range {most.range:.2f}-fold."
            )
        return Table(
            ["severity", "code", "layer", "evidence and fix"],
            list(rows_of(self.findings)),
            "\n".join([footer, *self.notes]),
        )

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
        """A matplotlib figure of activations and gradients against depth, saved if given a path."""
        return saved(depth_figure(self.depths, self.other_depths, self.findings), path)


def rows_of(findings: Iterable[Finding]) -> Iterator[list[str]]:
    """The severity, the code, the layer, and the evidence with the fix."""
    for kind, alike in itertools.groupby(findings, lambda finding: (finding.severity, finding.code)):
        yield from ([*kind, *cells] for cells in _rows(list(alike)))


def _rows(alike: list[Finding]) -> Iterator[list[str]]:
    """The first few findings of one kind. Where one fix serves them all, the first stands for the others."""
    shown = alike[: 1 if len({finding.fix for finding in alike}) == 1 else _SHOWN_OF_A_KIND]
    for finding in shown:
        separator = "\n" if "\n" in finding.fix else " "
        yield [finding.layer or "(model)", f"{finding.message}\nFix:{separator}{finding.fix}"]
    if rest := [finding.layer for finding in alike[len(shown) :]]:
        yield [
            "...",
            f"and {len(rest)} more: {', '.join(rest[:_SHOWN_OF_A_KIND])}{', ...' * (len(rest) > _SHOWN_OF_A_KIND)}",
        ]
