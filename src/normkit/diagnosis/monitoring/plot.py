"""A run's measures against its steps: a panel for each measure, and a line for each layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from normkit.diagnosis.monitoring.trends import RunFinding
from normkit.diagnosis.plot import MARK_COLOURS, shown
from normkit.extras import new_figure, require

_LINEAR = "attention_logit", "mean_drift", "skipped_updates"  # these may be 0 or less
_COLUMNS, _MOST_MARKED = 3, 6


def run_figure(history: Mapping[str, list[tuple[int, float]]], findings: Sequence[RunFinding]) -> Any:
    lines: dict[str, list[list[tuple[int, float]]]] = {}
    for name, points in history.items():
        lines.setdefault(name.partition("/")[0], []).append(points)
    rows, colours = math.ceil(len(lines) / _COLUMNS) or 1, require("matplotlib").colormaps["viridis"]
    figure = new_figure(4.2 * _COLUMNS, 1 + 2.6 * rows)
    marks = {}
    for index, (measure, layers) in enumerate(lines.items()):
        panel = figure.add_subplot(rows, _COLUMNS, index + 1, title=measure, xlabel="step")
        is_linear = measure in _LINEAR or not any(0 < value < math.inf for points in layers for _, value in points)
        panel.set_yscale("symlog" if is_linear else "log")
        for depth, points in enumerate(layers):
            heights = [value if math.isfinite(value) and (is_linear or value > 0) else math.nan for _, value in points]
            colour = colours(0.9 * depth / max(1, len(layers) - 1))
            panel.plot([step for step, _ in points], heights, ".-", color=colour, linewidth=1, markersize=2)
        for finding, dashes in zip(findings[:_MOST_MARKED], ("-", "--", ":") * 2, strict=False):
            line = panel.axvline(finding.step, color=MARK_COLOURS[finding.severity], linestyle=dashes, linewidth=1)
            marks[f"step {finding.step}: {finding.code} in {shown(finding.layer)}"] = line
        panel.grid(alpha=0.25)
    figure.suptitle("The first layers are dark, and the last light." if lines else "No step was sampled.", fontsize=10)
    if marks:
        figure.legend(marks.values(), marks, loc="outside lower center", ncols=2, fontsize=9)
    return figure
