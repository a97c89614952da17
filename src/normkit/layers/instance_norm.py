"""Instance Norm, and its adaptive form."""

import warnings
from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import functional
from normkit.docstrings import with_common_arguments
from normkit.internals import affine_of, unbatched_rank
from normkit.layers.running import TrackingLayer, statistics_of
from normkit.ops.calls import normalize_planes
from normkit.ops.keywords import Modulation
from normkit.spec import checks
from normkit.spec.activations import Act


def instance_norm(layer: Any, input: Tensor, keywords: dict[str, Any]) -> Tensor:
    """The forward pass of any layer with the fields of torch's InstanceNorm."""
    if input.dim() == unbatched_rank(layer) and keywords.get("segments") is None:
        # `scale` and `shift` broadcast against the batch of one as they are.
        added = {name: keywords[name][None] for name in ("skip", "mask") if isinstance(keywords.get(name), Tensor)}
        return instance_norm(layer, input.unsqueeze(0), keywords | added).squeeze(0)
    if not layer.affine and not torch.jit.is_tracing() and input.shape[1] != layer.num_features:
        warnings.warn(f"input's size at dim=1 does not match num_features={layer.num_features}", stacklevel=2)
    weight, bias = affine_of(layer)
    if not layer.track_running_stats:
        return normalize_planes(True, input, weight, bias, layer.eps, keywords, True)
    use_input, mean, variance, momentum, batches, skipped = statistics_of(layer)
    batches = batches if momentum is None else None  # as in torch; only the cumulative average needs the count
    buffers = mean, variance, momentum, batches, skipped
    return normalize_planes(True, input, weight, bias, layer.eps, keywords, use_input, *buffers)


class _InstanceNormLayer(TrackingLayer):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        self._check_input_dim(input)
        return instance_norm(self, input, {"act": act, "skip": skip, "mask": mask, **modulation})


@with_common_arguments
class InstanceNorm1d(_InstanceNormLayer, nn.InstanceNorm1d):
    """`InstanceNorm2d` for input of shape (N, C, L) or (C, L), or of shape (rows, C) with `segments`.

    Example:
        >>> y = normkit.InstanceNorm1d(16)(torch.randn(8, 16, 50), act="leaky_relu")
        >>> y = normkit.InstanceNorm1d(16)(torch.randn(5, 16), segments=torch.tensor([0, 0, 0, 1, 1]))
    """

    dimensions = (2, 3)


@with_common_arguments
class InstanceNorm2d(_InstanceNormLayer, nn.InstanceNorm2d):
    """y = (x − mean)/√(var + eps), with statistics over the space of each sample and channel.

    Ulyanov, Vedaldi and Lempitsky, 2016. It replaces `torch.nn.InstanceNorm2d`. The input is (N, C, H, W) or (C, H, W),
    and the output keeps its layout.

    A call can fuse `scale`, `shift`, `skip`, `act` and `mask`, which `normkit.functional` explains.

    Example:
        >>> y = normkit.InstanceNorm2d(16)(torch.randn(8, 16, 12, 12), act="leaky_relu")
    """

    dimensions = (3, 4)


@with_common_arguments
class InstanceNorm3d(_InstanceNormLayer, nn.InstanceNorm3d):
    """`InstanceNorm2d` for input of shape (N, C, D, H, W) or (C, D, H, W).

    Example:
        >>> y = normkit.InstanceNorm3d(16)(torch.randn(2, 16, 6, 6, 6), act="leaky_relu")
    """

    dimensions = (4, 5)


class AdaptiveInstanceNorm(nn.Module):
    """Gives each channel of the content the mean and standard deviation of the style's. Huang and Belongie, 2017.

    Args:
        eps: Added to the variances.
        strength: From 0, which gives the content unchanged, to 1.

    Example:
        >>> y = normkit.AdaptiveInstanceNorm()(torch.randn(8, 16, 12, 12), torch.randn(1, 16, 20, 30))
    """

    def __init__(self, eps: float = 1e-5, strength: float = 1.0) -> None:
        super().__init__()
        checks.number("strength", strength, 0, 1)
        self.eps, self.strength = eps, strength

    def forward(
        self,
        content: Tensor,
        style: Tensor | Sequence[Tensor],
        *,
        strength: float | None = None,
        style_weights: Sequence[float] | Tensor | None = None,
        act: Act = None,
        skip: Tensor | None = None,
        mask: Tensor | None = None,
        style_mask: Tensor | Sequence[Tensor | None] | None = None,
    ) -> Tensor:
        """Takes the arguments of `normkit.functional.adaptive_instance_norm`. `strength` overrides the layer's own."""
        return functional.adaptive_instance_norm(
            content,
            style,
            strength=self.strength if strength is None else strength,
            style_weights=style_weights,
            eps=self.eps,
            act=act,
            skip=skip,
            mask=mask,
            style_mask=style_mask,
        )

    def extra_repr(self) -> str:
        return f"eps={self.eps}, strength={self.strength}"
