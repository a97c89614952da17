"""Batch-Instance Norm."""

from typing import Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import functional
from normkit.docstrings import with_common_arguments
from normkit.internals import is_exported, is_transformed
from normkit.layers.running import TrackingLayer, running_arguments
from normkit.ops.keywords import Modulation
from normkit.ops.shortcuts import Guards
from normkit.spec.activations import Act


def _put_within_bounds(gate: Tensor) -> None:
    """The gradient vanishes beyond a bound, so the stored value is put back on it.

    Going through `data` leaves its version alone: an earlier call that awaits backward saw this same effective gate.
    """
    gate.data.clamp_(0, 1)


class _BatchInstanceNorm(TrackingLayer):
    """Not a `_BatchNorm`: torch's sync converter would turn it into a plain Batch Norm."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.gate = nn.Parameter(torch.ones(num_features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "gate"):  # torch's constructor comes here first
            nn.init.ones_(self.gate)

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        if modulation.get("segments") is None:
            self._check_input_dim(input)
        if self._learns_gate() and not is_exported() and not is_transformed():
            _put_within_bounds(self.gate)
        mean, variance, training, counters = running_arguments(self)
        arguments = mean, variance, self.weight, self.bias, training, self.momentum, self.eps
        return functional.batch_instance_norm(
            input, self.gate, *arguments, act=act, skip=skip, mask=mask, **modulation, **counters
        )

    def _learns_gate(self) -> bool:
        is_learning = self.training or (torch.is_grad_enabled() and self.gate.requires_grad)  # eval freezes no gate
        return is_learning and isinstance(self.gate, nn.Parameter)

    def _add_guards(self, guards: Guards) -> bool:
        if self._learns_gate():
            guards.repeat(_put_within_bounds, self.gate)
        return True


@with_common_arguments
class BatchInstanceNorm1d(_BatchInstanceNorm):
    """`BatchInstanceNorm2d` for input of shape (N, C, L).

    Example:
        >>> y = normkit.BatchInstanceNorm1d(16)(torch.randn(8, 16, 50), act="relu")
    """

    dimensions = (3,)


@with_common_arguments
class BatchInstanceNorm2d(_BatchInstanceNorm):
    """y = weight·(gate·batch_norm(x) + (1 − gate)·instance_norm(x)) + bias. Nam and Kim, 2018.

    The input is (N, C, H, W). Each channel's gate is learned. It starts at 1 and stays in [0, 1] under any optimizer.

    A call can fuse `scale`, `shift`, `skip`, `act` and `mask`, which `normkit.functional` explains.

    Example:
        >>> y = normkit.BatchInstanceNorm2d(16)(torch.randn(8, 16, 12, 12), act="relu")
    """

    dimensions = (4,)


@with_common_arguments
class BatchInstanceNorm3d(_BatchInstanceNorm):
    """`BatchInstanceNorm2d` for input of shape (N, C, D, H, W).

    Example:
        >>> y = normkit.BatchInstanceNorm3d(16)(torch.randn(2, 16, 6, 6, 6), act="relu")
    """

    dimensions = (5,)
