"""LayerNorm and RMSNorm."""

from typing import Any, overload

from torch import Tensor, nn
from torch.fx import Proxy

from normkit.layers.base import affine_of, parameter, record
from normkit.ops.rowwise import run_rowwise


class RowwiseLayer(nn.Module):
    centred: bool
    eps: Any

    @overload
    def forward(self, input: Tensor, *, residual: None = None) -> Tensor: ...

    @overload
    def forward(self, input: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Any:
        """`norm(input)` or, given a residual, `(norm(h), h)` with `h = input + residual`."""
        if isinstance(input, Proxy):
            return record(self, RowwiseLayer.forward, input, residual=residual)
        weight, bias = affine_of(self) if self.centred else (parameter(self, "weight"), None)
        return run_rowwise(self.centred, input, self.normalized_shape, weight, bias, self.eps, residual)

    normalize = forward  # for `record`, where a subclass overrides `forward`


class LayerNorm(RowwiseLayer, nn.LayerNorm):
    """y = weight·(x − mean)/√(var + eps) + bias, over the trailing `normalized_shape`. Ba, Kiros and Hinton, 2016."""

    centred = True


class RMSNorm(RowwiseLayer, nn.RMSNorm):
    """y = weight·x/√(mean(x²) + eps), over the trailing `normalized_shape`. Zhang and Sennrich, 2019."""

    centred = False
