"""AdaIN: the scale and shift that it takes from its styles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.internals import assert_when_run, is_watched
from normkit.ops.pooled import plane_moments
from normkit.spec import checks
from normkit.spec.operands import FLOAT_DTYPES


def _shares(weights: Any, styles: int) -> Sequence[Any]:
    """The weights, scaled to add up to 1."""
    if not (weights.dim() == 1 if isinstance(weights, Tensor) else isinstance(weights, Sequence)):
        raise ArgumentError(f"style_weights must hold one number for each style, got {weights!r}")
    if len(weights) != styles:
        raise ArgumentError(f"got {styles} styles and {len(weights)} style_weights")
    if not isinstance(weights, Tensor):
        for weight in weights:
            checks.number("each of style_weights", weight)
    total: Any = sum(weights)
    message = "style_weights must have a finite sum that is not zero"
    if isinstance(weights, Tensor) and (is_watched() or weights.is_meta):  # the value is known only when the graph runs
        assert_when_run(torch.isfinite(total) & (total != 0), message)
    elif total == 0 or not -torch.inf < total < torch.inf:
        raise ArgumentError(message)
    return [weight / total for weight in weights]


def per_plane(name: str, value: Any, x: Tensor) -> Tensor:
    """`value` as (N or 1, C). It may come with trailing axes of size 1, or as (C)."""
    checks.companion(name, value, x, None, FLOAT_DTYPES)
    table = value.unsqueeze(0) if value.dim() < 2 else value
    if (
        table.dim() < 2
        or table.shape[0] not in (1, x.shape[0])
        or table.shape[1:] != (x.shape[1], *[1] * (table.dim() - 2))
    ):
        raise ArgumentError(
            f"{name} must have shape {tuple(x.shape[:2])} for input of shape {tuple(x.shape)}, got {tuple(value.shape)}"
        )
    return table.flatten(1)


def style_affine(x: Tensor, style: Any, weights: Any, masks: Any, eps: float) -> tuple[Tensor, Tensor]:
    """The weighted mean of the styles' standard deviations, and of their means. AdaIN is linear in both."""
    styles = list(style) if isinstance(style, Sequence) else [style]
    masks = list(masks) if isinstance(masks, Sequence) else [masks] * len(styles)
    if len(styles) == 0 or len(masks) != len(styles):
        raise ArgumentError(f"got {len(styles)} styles and {len(masks)} style masks")
    shares = _shares([1.0] * len(styles) if weights is None else weights, len(styles))
    spreads, means = [], []
    for tensor, mask in zip(styles, masks, strict=True):
        checks.channels_first("style", tensor, least_dims=3)
        checks.companion("style", tensor, x, None, FLOAT_DTYPES)
        if tensor.shape[0] not in (1, x.shape[0]) or tensor.shape[1] != x.shape[1] or 0 in tensor.shape[2:]:
            raise ArgumentError(
                f"a style needs the content's channels, its batch size or 1, and some positions: "
                f"the content is {tuple(x.shape)} and the style {tuple(tensor.shape)}"
            )
        _, mean, variance = plane_moments(tensor, mask)
        spreads.append((variance + eps).sqrt())
        means.append(mean)
    if len(styles) == 1 and weights is None:
        return spreads[0], means[0]
    scale, shift = (sum(share * term for share, term in zip(shares, terms, strict=True)) for terms in (spreads, means))
    return scale, shift  # type: ignore[return-value]
