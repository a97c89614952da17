"""Group Norm."""

from typing import Any

import torch
from torch import Tensor, nn

from normkit import functional
from normkit.layers.base import ChannelwiseLayer, affine_of, reset_affine
from normkit.ops import checks
from normkit.reference.activation import Act


class GroupNorm(ChannelwiseLayer, nn.GroupNorm):
    """y = weight·(x − mean)/√(var + eps) + bias, with statistics over each sample's groups of channels and space.

    Wu and He, 2018. The weight and bias are per channel.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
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

    def normalize(self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None) -> Tensor:
        weight, bias = affine_of(self)
        return functional.group_norm(input, self.num_groups, weight, bias, self.eps, act=act, skip=skip, mask=mask)
