"""AdaIN: the scale and shift that it takes from its styles, and a shortcut for applying them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normkit.errors import ArgumentError
from normkit.ops import checks
from normkit.ops.backend import KERNEL_PACKAGES, choose, is_watched
from normkit.ops.channelwise import CHANNELWISE
from normkit.ops.engine import run
from normkit.ops.pooled import PLANE_MOMENTS
from normkit.reference.activation import Act, parse
from normkit.reference.channelwise import Channelwise, output_dtype
from normkit.reference.pooled import Planes


def style_affine(x: Tensor, style: Any, weights: Any, masks: Any, eps: float) -> tuple[Tensor, Tensor]:
    """The weighted mean of the styles' standard deviations, and of their means. AdaIN is linear in both."""
    styles = list(style) if isinstance(style, Sequence) else [style]
    masks = list(masks) if isinstance(masks, Sequence) else [masks] * len(styles)
    weights = [1.0] * len(styles) if weights is None else weights
    if not (weights.dim() == 1 if isinstance(weights, Tensor) else isinstance(weights, Sequence)):
        raise ArgumentError(f"style_weights must hold one number for each style, got {weights!r}")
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


def can_stack_samples(x: Tensor, skip: Any) -> bool:
    checks.addend("skip", skip, x)
    is_planar = not is_watched() and x.is_contiguous() and x.numel() > 0
    return is_planar and choose(CHANNELWISE.name, output_dtype(x, skip), (x, skip)) in KERNEL_PACKAGES


def styled_as_one_sample(x: Tensor, scale: Tensor, shift: Tensor, eps: float, act: Act, skip: Tensor | None) -> Tensor:
    """Seen as one sample of N·C channels, planar input is Instance Norm, which finishes each plane in the cache."""
    planes = x.shape[0] * x.shape[1]
    weight, bias = (table.expand(x.shape[:2]).float().reshape(planes) for table in (scale, shift))
    tensors = x.view(1, planes, -1), weight, bias, None if skip is None else skip.reshape(1, planes, -1)
    return run(CHANNELWISE, Channelwise(False, planes, eps, *parse(act)), (*tensors, None, None, None)).view(x.shape)
