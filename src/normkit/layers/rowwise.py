"""LayerNorm and RMSNorm."""

from typing import Any, overload

from torch import Tensor, nn
from torch.fx import Proxy

from normkit import functional
from normkit.layers.base import parameter, record


class RowwiseLayer(nn.Module):
    @overload
    def forward(self, input: Tensor, *, residual: None = None) -> Tensor: ...

    @overload
    def forward(self, input: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Any:
        """`norm(input)` or, given a residual, `(norm(h), h)` with `h = input + residual`."""
        if isinstance(input, Proxy):
            return record(self, RowwiseLayer.forward, input, residual=residual)
        return self.normalize(input, residual)

    def normalize(self, input: Tensor, residual: Tensor | None) -> Any:
        raise NotImplementedError


class LayerNorm(RowwiseLayer, nn.LayerNorm):  # type: ignore[misc]
    """y = weight·(x − mean)/√(var + eps) + bias, over the trailing `normalized_shape`. Ba, Kiros and Hinton, 2016."""

    def normalize(self, input: Tensor, residual: Tensor | None) -> Any:
        weight, bias = parameter(self, "weight"), parameter(self, "bias")
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps, residual=residual)


class RMSNorm(RowwiseLayer, nn.RMSNorm):  # type: ignore[misc]
    """y = weight·x/√(mean(x²) + eps), over the trailing `normalized_shape`. Zhang and Sennrich, 2019."""

    def normalize(self, input: Tensor, residual: Tensor | None) -> Any:
        return functional.rms_norm(input, self.normalized_shape, parameter(self, "weight"), self.eps, residual=residual)
