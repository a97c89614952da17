"""Activations and gradients against depth."""

from collections.abc import Mapping, Sequence
from typing import Any

from normkit.diagnosis.examine import Depth
from normkit.extras import new_figure

_PANELS = (("mean", "activation mean"), ("variance", "activation variance"), ("gradient_norm", "gradient norm"))


def depth_figure(runs: Mapping[str, Sequence[Depth]]) -> Any:
    """One line for each run. Runs that recorded their inputs' quantiles get a fourth panel, which shows the shift."""
    has_quantiles = any(depth.input_quantiles for depths in runs.values() for depth in depths)
    figure = new_figure(10, 6.4) if has_quantiles else new_figure(12, 3.4)
    axes = figure.subplots(2, 2).flatten() if has_quantiles else figure.subplots(1, 3)
    for label, depths in runs.items():
        for panel, (field, title) in zip(axes, _PANELS, strict=False):
            values = [getattr(depth, field) for depth in depths]
            is_logarithmic = field != "mean"
            shown = [
                (index, value)
                for index, value in enumerate(values, 1)
                if value is not None and (value > 0 or not is_logarithmic)
            ]
            panel.plot(*zip(*shown, strict=True), ".-", linewidth=1, markersize=4, label=label)
            panel.set(title=title, yscale="log" if is_logarithmic and shown else panel.get_yscale())
        bands = [(index, *depth.input_quantiles) for index, depth in enumerate(depths, 1) if depth.input_quantiles]
        if bands:
            indices, low, median, high = zip(*bands, strict=True)
            (line,) = axes[3].plot(indices, median, ".-", linewidth=1, markersize=4)
            axes[3].fill_between(indices, low, high, alpha=0.25, color=line.get_color(), linewidth=0)
            axes[3].set(title="each layer's input: median, and 5% to 95%")
    for panel in axes:
        panel.set_xlabel("layer, in the order of running")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.grid(alpha=0.3)
    if len(runs) > 1:
        axes[0].legend()
    return figure
