"""LayerNorm, RMSNorm and L2Norm."""

from collections.abc import Sequence
from typing import Any, Unpack, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.types import Device

from normkit import functional
from normkit.docstrings import with_common_arguments
from normkit.errors import ArgumentError
from normkit.internals import affine_of, parameter
from normkit.layers.base import FusingLayer, Keywords, merged, record
from normkit.layers.encoder import NotALayerNorm
from normkit.ops.calls import machine_epsilon, normalize_rows
from normkit.ops.keywords import Epilogue, RowwiseKeywords, WithResidual
from normkit.ops.shortcuts import Guards
from normkit.spec import checks


class RowwiseLayer(FusingLayer):
    @overload
    def forward(
        self, input: Tensor, seen: None = None, *, residual: None = None, **keywords: Unpack[RowwiseKeywords]
    ) -> Tensor: ...

    @overload
    def forward(self, input: Tensor, seen: None = None, **keywords: Unpack[WithResidual]) -> tuple[Tensor, Tensor]: ...

    def forward(
        self, input: Tensor, seen: Keywords | None = None, **keywords: object
    ) -> Tensor | tuple[Tensor, Tensor]:
        """y, or `(y, h)` if there is a residual:

        h = residual + branch_scale · input
        y = act(norm(h) · scale + shift + skip) · gate_act(gate)
        """
        if isinstance(input, Proxy):
            return record(self, RowwiseLayer.forward, input, seen, keywords)
        return self.run(input, keywords if seen is None else merged(seen, keywords))

    def run(self, input: Tensor, keywords: Any) -> Any:
        raise NotImplementedError


@with_common_arguments
class LayerNorm(RowwiseLayer, nn.LayerNorm):
    """y = weight·(x − mean)/√(var + eps) + bias, over the trailing `normalized_shape`. Ba, Kiros and Hinton, 2016.

    It replaces `torch.nn.LayerNorm`.

    A call can fuse a `residual`, a `gate`, `scale`, `shift`, `act` and more, which `normkit.functional` explains.

    Example:
        >>> x, s, b = torch.randn(2, 16, 64), torch.randn(2, 1, 64), torch.randn(2, 1, 64)
        >>> y = normkit.LayerNorm(64, elementwise_affine=False)(x, scale=1 + s, shift=b)  # adaLN
    """

    def run(self, input: Tensor, keywords: Any) -> Any:
        weight, bias = affine_of(self)
        return normalize_rows("std", input, self.normalized_shape, weight, bias, self.eps, keywords)


@with_common_arguments
class RMSNorm(RowwiseLayer, NotALayerNorm, nn.RMSNorm):
    """y = weight·x/√(mean(x²) + eps), over the trailing `normalized_shape`. Zhang and Sennrich, 2019.

    It replaces `torch.nn.RMSNorm`.

    A call can fuse a `residual`, a `gate`, `scale`, `shift`, `act` and more, which `normkit.functional` explains.

    Args:
        eps: Added to the mean square. None is float32's machine epsilon, or float64's for float64 input.
        bias: Whether to add a learned bias.
        unit_offset: Multiply by 1 + weight, with the weight starting at 0, as Gemma does.
        groups: Divides the normalized values into this many runs of neighbours, each with its own mean square.

    Example:
        >>> x, z = torch.randn(2, 16, 64), torch.randn(2, 16, 64)
        >>> y = normkit.RMSNorm(64, groups=4)(x, gate=z, gate_first=True)  # as in Mamba-2
    """

    has_bias, unit_offset, groups = False, False, 1
    _version = 2  # state dicts of version 1 have no bias

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = False,
        unit_offset: bool = False,
        groups: int = 1,
    ) -> None:
        checks.integer("groups", groups)
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        if torch.Size(self.normalized_shape).numel() % groups != 0:
            raise ArgumentError(f"normalized_shape {self.normalized_shape} is not divisible into {groups} groups")
        self.has_bias, self.unit_offset, self.groups = bias and elementwise_affine, unit_offset, groups
        if self.has_bias:
            self.bias = nn.Parameter(torch.empty_like(self.weight))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0 if self.unit_offset else 1)
        if self.has_bias:
            nn.init.zeros_(self.bias)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if (
            self.has_bias
            and metadata.get("version", 1) < 2
            and prefix + "weight" in state_dict
            and prefix + "bias" not in state_dict
        ):
            self.bias = nn.Parameter(torch.zeros_like(self.weight)) if self.bias.is_meta else self.bias
            nn.init.zeros_(self.bias)
            args[1][:] = [key for key in args[1] if key != prefix + "bias"]  # the missing keys

    def run(self, input: Tensor, keywords: Any) -> Any:
        weight, bias = affine_of(self) if self.has_bias else (parameter(self, "weight"), None)
        eps = machine_epsilon(input) if self.eps is None else self.eps
        return normalize_rows(
            "rms", input, self.normalized_shape, weight, bias, eps, keywords, self.groups, self.unit_offset
        )

    def extra_repr(self) -> str:
        added = {"bias": self.has_bias, "unit_offset": self.unit_offset, "groups": self.groups != 1 and self.groups}
        return ", ".join([super().extra_repr(), *[f"{name}={value}" for name, value in added.items() if value]])


@with_common_arguments
class L2Norm(FusingLayer):
    """y = x/√(Σx² + eps) along one axis: each vector gets length 1, as queries and keys do in DeltaNet.

    A call can fuse `scale`, `shift`, `skip` and `act`, which `normkit.functional` explains.

    Args:
        num_features: The size of that axis. Only `affine` needs it.
        eps: By default 1e-6, or 1e-12 with `clamp`.
        dim: The axis.
        clamp: Divide by max(√Σx², eps), as `torch.nn.functional.normalize` does.
        affine: Whether to multiply by a learned weight.

    Example:
        >>> queries = normkit.L2Norm()(torch.randn(2, 16, 8, 64))
    """

    weight: nn.Parameter | None

    def __init__(
        self,
        num_features: int | None = None,
        eps: float | None = None,
        *,
        dim: int = -1,
        clamp: bool = False,
        affine: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if affine or num_features is not None:
            checks.integer("num_features", num_features)
        self.num_features, self.eps, self.dim, self.clamp = num_features, eps, dim, clamp
        weight = nn.Parameter(torch.ones(num_features or 0, device=device, dtype=dtype)) if affine else None
        self.register_parameter("weight", weight)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(self, input: Tensor, seen: Keywords | None = None, **keywords: Unpack[Epilogue]) -> Tensor:
        """`act(norm(input)·scale + shift + skip)`."""
        if isinstance(input, Proxy):
            return record(self, L2Norm.forward, input, seen, keywords)
        return self.run(input, keywords if seen is None else merged(seen, keywords))

    def run(self, input: Tensor, keywords: Any) -> Tensor:
        y = functional.l2_norm(input, parameter(self, "weight"), self.eps, dim=self.dim, clamp=self.clamp, **keywords)
        if self.num_features is not None and not torch.jit.is_tracing() and y.size(self.dim) != self.num_features:
            raise ArgumentError(f"expected {self.num_features} values on axis {self.dim}, got shape {tuple(y.shape)}")
        return y

    def _add_guards(self, guards: Guards) -> bool:
        if self.dim >= 0:  # it is the last axis at one rank only
            guards.ask_of_operand(Tensor.dim, "x")
        return True

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, dim={self.dim}, clamp={self.clamp}, affine={self.weight is not None}"
        )
