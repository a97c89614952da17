"""Switchable Norm."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import functional
from normkit.docstrings import with_common_arguments
from normkit.errors import ArgumentError
from normkit.layers.running import TrackingLayer, running_arguments
from normkit.ops.keywords import Modulation
from normkit.spec.activations import Act

TERMS = ("instance", "layer", "batch")


class _SwitchableNorm(TrackingLayer):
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
        use_batch: bool = True,
        correction: int = 0,
    ) -> None:
        if correction not in (0, 1):
            raise ArgumentError(f"correction must be 0 or 1, got {correction!r}")
        tracks = track_running_stats and use_batch
        super().__init__(num_features, eps, momentum, affine, tracks, device, dtype, bias=bias)
        self.use_batch, self.correction = use_batch, correction
        self.mean_weight = nn.Parameter(torch.ones(3 if use_batch else 2, device=device, dtype=dtype))
        self.var_weight = nn.Parameter(torch.ones_like(self.mean_weight))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "var_weight"):  # torch's constructor comes here first
            nn.init.ones_(self.mean_weight)
            nn.init.ones_(self.var_weight)

    def mix(self) -> dict[str, dict[str, float]]:
        """Each term's share of the mean and of the variance: `mix()["mean"]["batch"]`."""
        gates = {"mean": self.mean_weight, "variance": self.var_weight}
        shares = {name: gate.cpu().double().softmax(0).tolist() for name, gate in gates.items()}  # MPS has no float64
        return {name: dict(zip(TERMS, values, strict=False)) for name, values in shares.items()}

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        self._check_input_dim(input)
        mean, variance, training, counters = running_arguments(self)
        arguments = self.mean_weight, self.var_weight, mean, variance, self.weight, self.bias, training, self.momentum
        return functional.switchable_norm(
            input,
            *arguments,
            self.eps,
            correction=self.correction,
            act=act,
            skip=skip,
            mask=mask,
            **modulation,
            **counters,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        """The authors' checkpoints, known by their weight of shape (1, C, ...), are converted as they load."""
        weight = state_dict.get(prefix + "weight")
        if isinstance(weight, Tensor) and weight.dim() > 1 and prefix + "swapped_to" not in state_dict:
            if self.correction != 1:
                args[-1].append(f"{prefix}weight has the authors' shape; their checkpoints need correction=1")
                return
            for name in ("weight", "bias", "running_mean", "running_var"):
                if prefix + name in state_dict:
                    state_dict[prefix + name] = state_dict[prefix + name].flatten()
            if weight.dim() == 2:  # their 1d layer has no instance gate, and on (N, C) input ours is not used
                for key in (prefix + "mean_weight", prefix + "var_weight"):
                    if key in state_dict:
                        state_dict[key] = torch.cat([state_dict[key].new_ones(1), state_dict[key]])
            metadata = {**metadata, "version": 1}  # torch then supplies num_batches_tracked
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, use_batch={self.use_batch}, correction={self.correction}"


@with_common_arguments
class SwitchableNorm1d(_SwitchableNorm):
    """`SwitchableNorm2d` for input of shape (N, C, L), or (N, C), which mixes the layer and batch terms alone.

    Example:
        >>> y = normkit.SwitchableNorm1d(16)(torch.randn(8, 16, 50), act="relu")
    """

    dimensions = (2, 3)


@with_common_arguments
class SwitchableNorm2d(_SwitchableNorm):
    """Normalizes with a learned mix of instance, layer and batch statistics. Luo et al., 2019.

    The input is (N, C, H, W). The mean is Σ softmax(mean_weight)ₖ·meanₖ, and the variance likewise with `var_weight`.
    The method `mix()` gives each term's current share.

    A call can fuse `scale`, `shift`, `skip`, `act` and `mask`, which `normkit.functional` explains.

    Example:
        >>> norm = normkit.SwitchableNorm2d(16)
        >>> y = norm(torch.randn(8, 16, 12, 12), act="relu")
        >>> round(norm.mix()["mean"]["batch"], 2)
        0.33
    """

    dimensions = (4,)


@with_common_arguments
class SwitchableNorm3d(_SwitchableNorm):
    """`SwitchableNorm2d` for input of shape (N, C, D, H, W).

    Example:
        >>> y = normkit.SwitchableNorm3d(16)(torch.randn(2, 16, 6, 6, 6), act="relu")
    """

    dimensions = (5,)
