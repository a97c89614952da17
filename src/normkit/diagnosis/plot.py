"""Activations and gradients against depth, with the norms on the left and the other layers on the right."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from normkit.diagnosis.findings import Finding
from normkit.diagnosis.observation.records import Depth
from normkit.diagnosis.rules.precision import FLOAT16_LIMIT
from normkit.extras import new_figure

_ROWS = {
    "mean": "output mean",
    "variance": "output variance",
    "peak": "largest value,\nin or out",
    "gradient_norm": "gradient norm",
}
_SHIFT_ROW = {"input_quantiles": "input median,\nand 5% to 95%"}
_SIGNED = "mean", "input_quantiles"
_COLUMNS = {True: "norms", False: "other layers"}
# Red and orange are kept for the findings.
_LINE_COLOURS = "#1f77b4", "#2ca02c", "#9467bd", "#17becf", "#8c564b", "#e377c2", "#bcbd22", "#1b2a6b", "#0b5d4b"
MARK_COLOURS = {"error": "#d62728", "warning": "#ff7f0e", "note": "#555555"}
_MARKERS = "osD^vP*X"
_MOST_NAMES, _LONGEST_NAME = 36, 34  # along one axis

Points = list[tuple[int, Depth]]  # with their places along the axis


def depth_figure(depths: Sequence[Depth], other: Sequence[Depth] | None, findings: Sequence[Finding]) -> Any:
    """Layers with the same role in their blocks share a line. Those of `other`, a second run, are dashed."""
    rows = _ROWS | (_SHIFT_ROW if other else {})
    columns = [is_norm for is_norm in _COLUMNS if any(depth.is_norm == is_norm for depth in depths)] or [False]
    figure = new_figure(2 + 6 * len(columns), 3 + 1.7 * len(rows))
    grid = figure.subplots(len(rows), len(columns), sharex="col", squeeze=False)
    marks = _marks(findings, depths)
    legend: dict[str, Any] = {}
    for panels, is_norm in zip(grid.T, columns, strict=True):
        first, names = _placed([depth for depth in depths if depth.is_norm == is_norm])
        second, _ = _placed([depth for depth in other or () if depth.is_norm == is_norm])
        styles = _styles(first)
        for panel, (field, label) in zip(panels, rows.items(), strict=True):
            _draw(panel, field, first, styles, is_second=False)
            _draw(panel, field, second, styles, is_second=True)
            legend |= {mark.label: _draw_mark(panel, field, first, mark) for mark in marks}
            _scale(panel, field, [getattr(depth, field) for _, depth in first + second])
            panel.set_ylabel(label)
            panel.grid(alpha=0.25)
        _name_places(panels[-1], names)
        if first:
            title = _COLUMNS[is_norm] + ", in the order of running" + "; dashed: the second run" * bool(other)
            place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
            panels[0].legend(title=title, title_fontproperties={"weight": "bold"}, ncols=3, fontsize=9, **place)
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(columns), fontsize=10)
    figure.align_ylabels()
    return figure


def shown(name: str, longest: int = _LONGEST_NAME) -> str:
    """Between two dollar signs, matplotlib would read a formula."""
    return (name if len(name) <= longest else "…" + name[1 - longest :]).replace("$", r"\$") or "(model)"


def _split(layer: str) -> tuple[str, str]:
    """The block and the role: "layers.3" and "mlp.up_proj", or "layer2.0" and "downsample.1"."""
    match = re.fullmatch(r"(.*(?:^|\.)\d+)\.(\D.*)", layer) or re.fullmatch(r"((?:.*\.)?\d+)\.(\d+)", layer)
    return (match[1], match[2]) if match else (layer, "")


def _placed(depths: list[Depth]) -> tuple[Points, list[str]]:
    """With the name of each place. Each layer has its own if there is room, and otherwise each block."""
    if len(depths) <= _MOST_NAMES:
        return list(enumerate(depths)), [depth.layer for depth in depths]
    blocks = [(name, list(block)) for name, block in itertools.groupby(depths, lambda depth: _split(depth.layer)[0])]
    return [(place, depth) for place, (_, block) in enumerate(blocks) for depth in block], [name for name, _ in blocks]


def _name_places(panel: Any, names: list[str]) -> None:
    step = math.ceil(len(names) / _MOST_NAMES) or 1
    panel.set_xticks(range(0, len(names), step), map(shown, names[::step]), rotation=90, fontsize=9)


def _styles(points: Points) -> dict[str, tuple[str, str]]:
    """The label and colour of the roles that recur most, in the order of running."""
    counts = Counter(role for _, depth in points if (role := _split(depth.layer)[1]))
    common = {role for role, count in counts.most_common(len(_LINE_COLOURS)) if count > 1}
    roles = [role for role in counts if role in common]
    return {role: (shown(f"*.{role}"), colour) for role, colour in zip(roles, _LINE_COLOURS, strict=False)}


def _height(depth: Depth, field: str) -> float:
    """NaN leaves a gap."""
    value = getattr(depth, field)
    value = value[1] if isinstance(value, tuple) else value
    return value if value is not None and math.isfinite(value) and (value > 0 or field in _SIGNED) else math.nan


def _draw(panel: Any, field: str, points: Points, styles: dict[str, tuple[str, str]], is_second: bool) -> None:
    lines: dict[str, Points] = defaultdict(list)
    for place, depth in points:
        role = _split(depth.layer)[1]
        lines[role if role in styles else ""].append((place, depth))
    for role, line in sorted(lines.items(), key=lambda item: not item[0]):
        label, colour = styles.get(role, ("the rest" if styles else "each layer", "black"))
        places, is_joined = [place for place, _ in line], bool(role) or not styles
        style = {"linestyle": ("--" if is_second else "-") if is_joined else "", "linewidth": 1.2, "color": colour}
        style |= {"marker": "x" if is_second else ".", "markersize": 4 if is_joined else 6}
        panel.plot(places, [_height(depth, field) for _, depth in line], label=None if is_second else label, **style)
        if field == "input_quantiles":
            low, _, high = zip(*(depth.input_quantiles or (math.nan,) * 3 for _, depth in line), strict=True)
            beside = [place + 0.2 * is_second for place in places]
            panel.vlines(beside, low, high, colour, "dashed" if is_second else "solid", alpha=0.5, linewidth=1)


def _scale(panel: Any, field: str, values: list[Any]) -> None:
    parts = [part for value in values if value for part in (value if isinstance(value, tuple) else [value])]
    sizes = sorted(abs(part) for part in parts if 0 < abs(part) < math.inf)
    if not sizes:
        panel.text(0.5, 0.5, "none, or 0", transform=panel.transAxes, ha="center", va="center", color="grey")
    elif field not in _SIGNED:
        panel.set_yscale("log")
        top = max(sizes[-1], FLOAT16_LIMIT) if field == "peak" and sizes[-1] > FLOAT16_LIMIT / 100 else sizes[-1]
        margin = max(1.6, (top / sizes[0]) ** 0.06)
        panel.set_ylim(sizes[0] / margin, top * margin)
        panel.yaxis.set_minor_formatter("")
        if top < 100 * sizes[0]:  # which may hold a single power of ten
            panel.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
            panel.yaxis.set_major_formatter("{x:g}")
    elif sizes[-1] > 100 * max(1.0, sizes[len(sizes) // 2]):  # or a few layers would flatten all the others
        panel.set_yscale("symlog", linthresh=10.0 ** math.floor(math.log10(max(1.0, sizes[-1] / 1e3))))
    if field == "peak" and panel.get_ylim()[1] > FLOAT16_LIMIT:
        panel.axhline(FLOAT16_LIMIT, color="black", linestyle=":", linewidth=1)
        place = {"xycoords": panel.get_yaxis_transform(), "textcoords": "offset points", "va": "top"}
        panel.annotate("float16's limit", (0, FLOAT16_LIMIT), (3, -2), fontsize=9, **place)


class _Mark(NamedTuple):
    """The findings of one kind."""

    label: str
    colour: str
    marker: str
    depths: list[Depth]


def _marks(findings: Sequence[Finding], depths: Sequence[Depth]) -> list[_Mark]:
    def first_in(layer: str) -> list[Depth]:
        """A finding on a block, such as an attention, goes to the first layer in it."""
        return [depth for depth in depths if not layer or f"{depth.layer}.".startswith(f"{layer}.")][:1]

    marks, kinds = [], itertools.groupby(findings, lambda finding: (finding.severity, finding.code))
    for marker, ((severity, code), alike) in zip(itertools.cycle(_MARKERS), kinds):
        first, *rest = layers = [finding.layer for finding in alike]
        label = f"{code} ({severity}): {shown(first, 2 * _LONGEST_NAME)}" + f" and {len(rest)} more" * bool(rest)
        marks.append(_Mark(label, MARK_COLOURS[severity], marker, [d for layer in layers for d in first_in(layer)]))
    return marks


def _draw_mark(panel: Any, field: str, points: Points, mark: _Mark) -> Any:
    """The first layer also gets a line, which shows even where its value is not finite."""
    marked = [(place, depth) for place, depth in points if any(depth is each for each in mark.depths)]
    for place, _ in marked[:1]:
        panel.axvline(place, color=mark.colour, linewidth=1, alpha=0.6, zorder=1)
    style = {"marker": mark.marker, "markersize": 9, "markerfacecolor": "none", "color": mark.colour, "linestyle": ""}
    return panel.plot([place for place, _ in marked], [_height(depth, field) for _, depth in marked], **style)[0]
