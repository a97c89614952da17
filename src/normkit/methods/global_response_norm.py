"""Global Response Norm."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import extend
from normkit.extend import Act, Modulation, Moments, Pooling


@extend.pooling_rule
def global_response(planes: Moments, weight: Tensor, bias: Tensor, eps: float) -> Pooling:
    squares = planes.count * torch.addcmul(planes.variance, planes.mean, planes.mean)
    length = squares.clamp_min(torch.finfo(squares.dtype).tiny).sqrt()  # a plane of zeros must not give a NaN gradient
    return Pooling(0.0, weight * length / (length.mean(1, keepdim=True) + eps) + 1, bias)


class GlobalResponseNorm(extend.ChannelwiseLayer):
    """y = weight·x·R + bias + x, with R each channel's L2 norm over space, divided by the mean of those norms.

    Woo et al., 2023. It follows the activation in ConvNeXt V2's blocks, starts as the identity, and loads the
    checkpoints of timm, transformers and the authors.

    Args:
        num_features: C, the number of channels.
        eps: Added to the mean of the norms.
        channels_last: Whether the input is (N, ..., C), as in timm, and not (N, C, ...).
        device: Where to create the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> y = normkit.GlobalResponseNorm(16, channels_last=True)(torch.randn(2, 12, 12, 16))
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-6,
        channels_last: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        extend.check_integer("num_features", num_features)
        self.num_features, self.eps, self.channels_last = num_features, eps, channels_last
        self.weight = nn.Parameter(torch.zeros(num_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        extend.check_channels(input, self.num_features, axis=-1 if self.channels_last else 1)
        extend.check_number("eps", self.eps)
        tensors: dict[str, Any] = {"x": input, "skip": skip, **modulation}
        if self.channels_last:
            tensors = {name: extend.channels_to_front(tensor, input) for name, tensor in tensors.items()}
        y = extend.run_rule(
            global_response, tensors=(self.weight, self.bias), constants=(self.eps,), act=act, mask=mask, **tensors
        )
        return y.movedim(1, y.dim() - 1) if self.channels_last else y

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, theirs in (("weight", "gamma"), ("bias", "beta")):
            for key in (prefix + name, prefix + theirs):
                if key in state_dict:
                    state_dict[prefix + name] = state_dict.pop(key).flatten()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, channels_last={self.channels_last}"
