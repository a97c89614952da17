"""Filter Response Norm."""

from typing import Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import extend
from normkit.extend import Act, Modulation, Moments, Pooling


@extend.pooling_rule
def filter_response(planes: Moments, weight: Tensor, bias: Tensor, eps: float) -> Pooling:
    mean_square = torch.addcmul(planes.variance, planes.mean, planes.mean)
    return Pooling(0.0, weight * extend.inverse_root(mean_square, eps), bias)


class FilterResponseNorm(extend.ChannelwiseLayer):
    """y = max(weight·x/√(mean(x²) + eps) + bias, tau), with the mean over each plane. Singh and Krishnan, 2020.

    It takes the place of a norm and its ReLU, does not depend on the batch, and loads timm's checkpoints.

    Args:
        num_features: C, for input of shape (N, C, ...).
        eps: Added to the mean square. The default is timm's; the paper has 1e-6.
        threshold: False leaves out the learned threshold `tau`.
        device: Where to create the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> y = normkit.FilterResponseNorm(16)(torch.randn(2, 16, 12, 12))
    """

    tau: nn.Parameter | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        threshold: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        extend.check_integer("num_features", num_features)
        self.num_features, self.eps = num_features, eps
        self.weight = nn.Parameter(torch.ones(num_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        self.register_parameter("tau", nn.Parameter(torch.zeros_like(self.weight)) if threshold else None)

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.constant_(parameter, name == "weight")

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        extend.check_channels(input, self.num_features)
        extend.check_number("eps", self.eps)
        arguments = filter_response, input, (self.weight, self.bias), (self.eps,)
        return extend.run_rule(*arguments, act, skip, mask, floor=self.tau, **modulation)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, threshold={self.tau is not None}"
