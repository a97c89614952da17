"""Norms across the channels of each position."""

from typing import Any

import torch
from torch import Tensor, nn

from normkit import functional
from normkit.errors import ArgumentError
from normkit.layers.base import reset_affine
from normkit.ops import checks


class LocalResponseNorm(nn.LocalResponseNorm):
    """y = x/(k + alpha/size·Σx²)^beta, summed over `size` neighbouring channels. Krizhevsky et al., 2012."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class ChannelNorm(nn.Module):
    """LayerNorm over the channels of each position of (N, C, *) input, as in ConvNeXt. Liu et al., 2022."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        checks.integer("num_channels", num_channels)
        self.num_channels, self.eps, self.affine = num_channels, eps, affine
        for name, wanted in (("weight", affine), ("bias", affine and bias)):
            values = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if wanted else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_affine(self)

    def forward(self, input: Tensor) -> Tensor:
        if not self.affine and isinstance(input, Tensor) and not torch.jit.is_tracing():  # no weight gives the size
            checks.channels_first("input", input)
            if input.shape[1] != self.num_channels:
                raise ArgumentError(f"expected {self.num_channels} channels, got input of shape {tuple(input.shape)}")
        return functional.channel_norm(input, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, eps={self.eps}, affine={self.affine}, bias={self.bias is not None}"
