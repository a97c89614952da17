"""The scale and shift that AdaIN takes from its styles."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normkit.errors import ArgumentError
from normkit.ops import checks
from normkit.ops.engine import run
from normkit.ops.pooled import PLANE_MOMENTS
from normkit.reference.pooled import Planes


def style_affine(x: Tensor, style: Any, weights: Any, masks: Any, eps: float) -> tuple[Tensor, Tensor]:
    """The weighted mean of the styles' standard deviations, and of their means. AdaIN is linear in both."""
    styles = list(style) if isinstance(style, Sequence) else [style]
    masks = list(masks) if isinstance(masks, Sequence) else [masks] * len(styles)
    weights = [1.0] * len(styles) if weights is None else weights
    if len(styles) == 0 or len(weights) != len(styles) or len(masks) != len(styles):
        raise ArgumentError(f"got {len(styles)} styles, {len(weights)} style_weights and {len(masks)} style masks")
    if not isinstance(weights, Tensor):
        for weight in weights:
            checks.number("each of style_weights", weight)
        if sum(weights) == 0:
            raise ArgumentError("style_weights must not all be zero")

    scale: Any = 0.0
    shift: Any = 0.0
    for tensor, weight, mask in zip(styles, weights, masks, strict=True):
        checks.channels_first("style", tensor, least_dims=3)
        checks.companion("style", tensor, x, None, checks.FLOAT_DTYPES)
        if tensor.shape[0] not in (1, x.shape[0]) or tensor.shape[1] != x.shape[1] or 0 in tensor.shape[2:]:
            raise ArgumentError(
                f"a style needs the content's channels, its batch size or 1, and some positions: "
                f"the content is {tuple(x.shape)} and the style {tuple(tensor.shape)}"
            )
        _, mean, variance = run(PLANE_MOMENTS, Planes(), (tensor, mask)).unbind()
        share = weight / sum(weights)
        scale, shift = scale + share * (variance + eps).sqrt(), shift + share * mean
    return scale, shift
