"""Group Norm."""

from typing import Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit.docstrings import with_common_arguments
from normkit.internals import affine_of
from normkit.layers.base import ChannelwiseLayer, reset_affine
from normkit.ops.calls import normalize_groups
from normkit.ops.keywords import Modulation
from normkit.spec import checks
from normkit.spec.activations import Act


@with_common_arguments
class GroupNorm(ChannelwiseLayer, nn.GroupNorm):
    """y = weight·(x − mean)/√(var + eps) + bias, with statistics over each sample's groups of channels and space.

    Wu and He, 2018. It replaces `torch.nn.GroupNorm`, for input of shape (N, C, ...).

    A call can fuse `scale`, `shift`, `skip`, `act` and `mask`, or take `segments`, which `normkit.functional` explains.

    Args:
        num_groups: How many groups of neighbouring channels there are. It must divide `num_channels`.

    Example:
        >>> y = normkit.GroupNorm(4, 16)(torch.randn(8, 16, 12, 12), act="silu")
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        checks.integer("num_groups", num_groups)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:  # older releases of torch lack this argument
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        reset_affine(self)

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        weight, bias = affine_of(self)
        keywords = {"act": act, "skip": skip, "mask": mask, **modulation}
        return normalize_groups(input, self.num_groups, weight, bias, self.eps, keywords)
