"""Norms across the channels of each position."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.types import Device

from normkit import functional
from normkit.docstrings import with_common_arguments
from normkit.internals import affine_of
from normkit.layers.base import FusingLayer, Keywords, merged, record, reset_affine
from normkit.ops.keywords import Epilogue
from normkit.spec import checks


class LocalResponseNorm(nn.LocalResponseNorm):
    """y = x/(k + alpha/size·Σx²)^beta, summed over `size` neighbouring channels. Krizhevsky et al., 2012.

    It replaces `torch.nn.LocalResponseNorm`, and fuses nothing.

    Args:
        size: The channels in a window. An even one reaches one channel further down than up, as torch's does.
        alpha: The factor on the mean of the squares.
        beta: The exponent of the divisor.
        k: The constant in the divisor.

    Example:
        >>> y = normkit.LocalResponseNorm(5)(torch.randn(8, 16, 12, 12))
    """

    def forward(self, input: Tensor) -> Tensor:
        return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


@with_common_arguments
class ChannelNorm(FusingLayer):
    """LayerNorm over the channels of each position of (N, C, ...) input, as in ConvNeXt. Liu et al., 2022.

    A call can fuse `scale`, `shift`, `skip` and `act`, which `normkit.functional` explains.

    Args:
        eps: Added to the variance, or to the mean square.
        centred: False gives RMS Norm over the channels, as in video autoencoders.

    Example:
        >>> y = normkit.ChannelNorm(96, centred=False)(torch.randn(1, 96, 4, 32, 32), act="silu")
    """

    centred = True
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        centred: bool = True,
    ) -> None:
        super().__init__()
        checks.integer("num_channels", num_channels)
        self.num_channels, self.eps, self.affine, self.centred = num_channels, eps, affine, centred
        for name, wanted in (("weight", affine), ("bias", affine and bias)):
            values = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if wanted else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_affine(self)

    def forward(self, input: Tensor, seen: Keywords | None = None, **keywords: Unpack[Epilogue]) -> Tensor:
        """`act(norm(input)·scale + shift + skip)`."""
        if isinstance(input, Proxy):
            return record(self, ChannelNorm.forward, input, seen, keywords)
        return self.run(input, keywords if seen is None else merged(seen, keywords))

    def run(self, input: Tensor, keywords: Any) -> Tensor:
        if not self.affine:  # no weight gives the size
            checks.channels(input, self.num_channels)
        return functional.channel_norm(input, *affine_of(self), self.eps, centred=self.centred, **keywords)

    def extra_repr(self) -> str:
        text = f"{self.num_channels}, eps={self.eps}, affine={self.affine}, bias={self.bias is not None}"
        return text if self.centred else f"{text}, centred=False"
