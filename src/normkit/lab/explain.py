"""`normkit explain`: one norm worked through step by step, and a picture of what each method pools."""

import dataclasses
import html
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import normkit
from normkit.errors import ArgumentError
from normkit.extras import new_figure, saved
from normkit.lab import limits

EPS = 1e-5
EXAMPLE = ((0, 0, 1, 5), (0, 1, 5, 1), (1, 5, 1, 0), (5, 1, 0, 0))

POOLED_OVER = {
    "batch": "each channel, over all samples and positions",
    "layer": "each sample, over all channels and positions",
    "instance": "each channel of each sample, over its positions",
    "group": "each group of channels of each sample, over its channels and positions",
}


def _layer(method: str, channels: int, groups: int) -> nn.Module:
    """For (N, C, positions) input."""
    if method == "batch":
        return normkit.BatchNorm1d(channels, EPS, affine=False, track_running_stats=False)
    return normkit.GroupNorm({"layer": 1, "instance": channels, "group": groups}[method], channels, EPS, affine=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """One norm, worked through by `explain`. It prints each step.

    Attributes:
        method: The norm's name.
        input: Of shape (N, C, ...), in float64.
        mean: One for each set of values that share statistics.
        variance: The biased variance of each set.
        standardized: (input − mean)/√(variance + eps).
        gamma: The weight.
        beta: The bias.

    Example:
        >>> normkit.explain("batch", [[1.0, 3.0]]).mean
        tensor([2.], dtype=torch.float64)
    """

    method: str
    input: Tensor
    mean: Tensor
    variance: Tensor
    standardized: Tensor
    gamma: float
    beta: float

    @property
    def output(self) -> Tensor:
        """gamma·standardized + beta."""
        return self.gamma * self.standardized + self.beta

    def __repr__(self) -> str:
        import numpy as np

        count = self.input.numel() // self.mean.numel()
        steps = [
            (f"Input x, of shape (N, C, ...) = {tuple(self.input.shape)}", self.input),
            (f"Mean of {POOLED_OVER[self.method]}: sum(x) / {count}", self.mean),
            (f"Variance, biased: sum((x - mean)^2) / {count}", self.variance),
            (f"Standardized values: (x - mean) / sqrt(variance + {EPS:g})", self.standardized),
            (f"Output: gamma * standardized + beta, with gamma = {self.gamma:g} and beta = {self.beta:g}", self.output),
        ]
        parts = [f"{self.method.capitalize()} Norm, step by step"]
        for number, (title, tensor) in enumerate(steps, 1):
            values = np.array2string(
                tensor.squeeze().numpy(), 120, formatter={"float_kind": "{:10.6f}".format}, threshold=400
            )
            parts.append(f"{number}. {title}\n{values}")
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def explain(
    method: str = "batch", input: Any = None, *, groups: int = 2, gamma: float = 2.0, beta: float = 0.5
) -> Explanation:
    """Work through one norm step by step, in float64. Print the result to see the numbers of each step.

    Args:
        method: "batch", "layer", "instance" or "group".
        input: An array of shape (N, C, ...), a single 2-D image, or a shape as a tuple, which is filled with small
            whole numbers. The default is a 4×4 image.
        groups: The groups of Group Norm.
        gamma: The weight to apply.
        beta: The bias to apply.

    Example:
        >>> print(normkit.explain("group", (2, 4, 3)))
        Group Norm, step by step
        ...
    """
    if method not in POOLED_OVER:
        raise ArgumentError(f"unknown method {method!r}; choose from {', '.join(POOLED_OVER)}")
    limits.check_count("groups", groups, limits.EXPLAINED_VALUES)
    if isinstance(input, tuple) and all(isinstance(size, int) for size in input):
        limits.check_shape("the input", input, limits.EXPLAINED_VALUES)
        input = torch.randint(10, input, generator=torch.Generator().manual_seed(0))
    x = torch.as_tensor(EXAMPLE if input is None else input)
    limits.check_shape("the input", x.shape, limits.EXPLAINED_VALUES)
    x = x.detach().cpu().double()
    x = x.view(1, 1, *x.shape) if x.dim() < 3 else x
    if x.numel() < 2:
        raise ArgumentError(f"the input needs at least two values, got shape {tuple(x.shape)}")

    groups = groups if x.shape[1] > 1 else 1  # a single image
    planes = x.flatten(2)
    if method == "group" and x.shape[1] % groups:
        raise ArgumentError(f"{x.shape[1]} channels cannot be divided into {groups} groups")
    standardized = _layer(method, x.shape[1], groups)(planes).view(x.shape)
    per_sample = {"layer": 1, "instance": x.shape[1], "group": groups}
    sets = planes.transpose(0, 1).flatten(1) if method == "batch" else planes.reshape(len(x), per_sample[method], -1)
    return Explanation(method, x, sets.mean(-1), sets.var(-1, correction=0), standardized, gamma, beta)


def shared_cells(method: str, side: int = 6, groups: int = 2) -> Tensor:
    """In an N × C × positions cube, the cells whose output the real layer moves when the first cell's input moves."""
    layer = _layer(method, side, groups)
    x = torch.randn(side, side, side, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    nudged = x.clone()
    nudged[0, 0, 0] += 1
    return layer(nudged) != layer(x)


def cubes(path: str | Path | None = None) -> Any:
    """The four methods as cubes, with one set of cells that share statistics coloured."""
    figure = new_figure(12, 3.3)
    for index, method in enumerate(POOLED_OVER, 1):
        cells = shared_cells(method).transpose(0, 1).numpy()
        panel = figure.add_subplot(1, 4, index, projection="3d")
        colours = torch.tensor([[0.93, 0.93, 0.93], [0.15, 0.45, 0.85]]).numpy()[cells.astype(int)]
        panel.voxels(cells | True, facecolors=colours, edgecolors="0.35", linewidth=0.5, shade=False)
        panel.view_init(22, -128)
        panel.set_box_aspect((1, 1, 1))
        panel.set_axis_off()
        panel.set_title(f"{method.capitalize()} Norm")
        for label, position in (("C", (3, -1.2, -0.6)), ("N", (-1.2, 3, -0.6)), ("H\nW", (-0.5, 6.5, 3))):
            panel.text(*position, label, ha="center", va="center", fontsize=12)
    return saved(figure, path)
