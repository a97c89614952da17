"""Graph Norm."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import extend
from normkit.extend import Act, Moments, Pooling


@extend.pooling_rule
def graph_norm(graphs: Moments, weight: Tensor, bias: Tensor, mean_scale: Tensor, eps: float) -> Pooling:
    centre = graphs.mean * mean_scale
    rest = graphs.mean - centre
    return Pooling(centre, weight * extend.inverse_root(torch.addcmul(graphs.variance, rest, rest), eps), bias)


def normalize_graphs(layer: Any, x: Tensor, batch: Tensor | None, batch_size: Any, act: Act, skip: Any) -> Tensor:
    """The forward pass of any layer with the fields of PyG's GraphNorm."""
    extend.check_channels(x, layer.in_channels)
    extend.check_number("eps", layer.eps)
    if batch is None:
        batch, batch_size = x.new_zeros(x.shape[0], dtype=torch.int64), 1
    rule = graph_norm, x, (layer.weight, layer.bias, layer.mean_scale), (layer.eps,)
    dtype = torch.promote_types(x.dtype, layer.weight.dtype)  # as PyG's, under autocast
    return extend.run_rule(*rule, act, skip, out_dtype=dtype, segments=batch, num_segments=batch_size)


torch.fx.wrap("normalize_graphs")  # it reads shapes


class GraphNorm(nn.Module):
    """y = weight·d/√(mean(d²) + eps) + bias, where d = x − mean_scale·mean(x), over each graph. Cai et al., 2021.

    It replaces `torch_geometric.nn.GraphNorm`, and has its arguments and state dict.

    Args:
        in_channels: C, for input of shape (nodes, C).
        eps: Added inside the root.
        device: Where to create the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> y = normkit.GraphNorm(16)(torch.randn(5, 16), torch.tensor([0, 0, 0, 1, 1]), act="relu")
    """

    def __init__(
        self, in_channels: int, eps: float = 1e-5, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        extend.check_integer("in_channels", in_channels)
        self.in_channels, self.eps = in_channels, eps
        self.weight = nn.Parameter(torch.ones(in_channels, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        self.mean_scale = nn.Parameter(torch.ones_like(self.weight))

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.constant_(parameter, name != "bias")

    def forward(
        self,
        x: Tensor,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        act: Act = None,
        skip: Tensor | None = None,
    ) -> Tensor:
        """`batch` names the graph of each node, and `batch_size` counts the graphs. Without them all nodes are one."""
        return normalize_graphs(self, x, batch, batch_size, act, skip)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, eps={self.eps}"
