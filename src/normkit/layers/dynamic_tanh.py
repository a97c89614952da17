"""Dynamic Tanh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit.docstrings import with_common_arguments
from normkit.layers.base import reset_affine
from normkit.layers.encoder import NotALayerNorm
from normkit.layers.rowwise import RowwiseLayer
from normkit.ops.keywords import ROWWISE_KEYWORDS, fuse
from normkit.reference.fusion import epilogue, prologue
from normkit.reference.moments import widened
from normkit.reference.rowwise import with_parameters
from normkit.spec import checks
from normkit.spec.families import ROWWISE
from normkit.spec.options import Rowwise


@with_common_arguments
class DynamicTanh(RowwiseLayer, NotALayerNorm):
    """y = weight·tanh(alpha·x) + bias, which stands in for LayerNorm when training from scratch. Zhu et al., 2025.

    It takes no statistics, and runs on torch's operators. A call takes the keywords of `LayerNorm`.

    Args:
        normalized_shape: The trailing sizes of the input, and the shape of the weight and the bias.
        alpha: The initial value of the learned scalar alpha.

    Example:
        >>> y = normkit.DynamicTanh(64)(torch.randn(2, 16, 64))
    """

    eps = 0.0  # unused, but torch's transformer layers read it
    bias: nn.Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        alpha: float = 0.5,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.number("alpha", alpha, -torch.inf)
        self.normalized_shape = (
            tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        )
        self.initial_alpha = alpha
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.weight = nn.Parameter(torch.empty(self.normalized_shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(torch.empty_like(self.weight)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.initial_alpha)
        reset_affine(self)

    def run(self, input: Tensor, keywords: Any) -> Any:
        operands = {"x": input, "weight": self.weight, "bias": self.bias}
        options = Rowwise(self.normalized_shape, self.eps, "rms", **fuse(keywords, ROWWISE_KEYWORDS, operands))
        checks.call(ROWWISE, options, operands)
        source, h = prologue(options, operands)
        squashed = with_parameters(options, torch.tanh(widened(source) * self.alpha), self.weight, self.bias)
        y = epilogue(ROWWISE, options, operands, squashed)
        return (y, h) if "residual" in operands else y

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, alpha={self.initial_alpha}, bias={self.bias is not None}"
