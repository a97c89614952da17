"""What every layer with running statistics shares."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.types import Device

from normkit.docstrings import with_common_arguments
from normkit.errors import ArgumentError
from normkit.internals import BatchNormBase, InstanceNormBase, NormBase, affine_of, buffer
from normkit.layers.averaging import AsBatchNorm, is_walked_by_averaging
from normkit.layers.base import ChannelwiseLayer, reset_affine
from normkit.ops.calls import normalize_planes
from normkit.ops.keywords import Modulation
from normkit.ops.running import momentum_of
from normkit.private import constant_when_compiled
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.activations import Act

_HALF = (torch.float16, torch.bfloat16)
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")

_counting_on_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def skipped_updates(layer: Any, running_mean: Tensor) -> Tensor | None:
    """The layer's count of skipped updates: in all, and since the last one that was made.

    It is a plain attribute, so that buffers and state dicts stay those of torch's layers. It follows the buffers to
    their device when it is next needed.
    """
    if is_dynamo_compiling():
        _place_counts()
    count = layer.__dict__.get("skipped_updates")
    if count is None or (not (count.is_cpu and running_mean.is_cpu) and count.device != running_mean.device):
        if torch.compiler.is_compiling() or type(running_mean) is not Tensor:
            return None
        count = restart_count(layer, running_mean.device, None if count is None or count.is_meta else count)
    return count


def restart_count(layer: nn.Module, device: torch.device, previous: Tensor | None = None) -> Tensor:
    with torch.inference_mode(False):
        count = torch.zeros(2, dtype=torch.int64, device=device) if previous is None else previous.to(device)
    layer.__dict__["skipped_updates"] = count
    if count.is_meta:
        _counting_on_meta.add(layer)
    return count


@constant_when_compiled
def _place_counts() -> None:
    """Loaders such as `from_pretrained` put real buffers into a layer behind its back, and a graph cannot follow."""
    for layer in list(_counting_on_meta):
        mean = layer._buffers.get("running_mean")
        if type(mean) is Tensor and not mean.is_meta:
            _counting_on_meta.discard(layer)
            if getattr(layer.__dict__.get("skipped_updates"), "is_meta", False):
                restart_count(layer, mean.device)


def statistics_of(layer: Any) -> tuple[bool, Any, Any, Any, Any, Any]:
    """For a layer with torch's BatchNorm fields: whether to use the batch, the buffers, momentum and counters."""
    if layer.training and not layer.track_running_stats:
        return True, None, None, layer.momentum, None, None
    mean, variance = buffer(layer, "running_mean"), buffer(layer, "running_var")
    if mean is None or not layer.training:
        return mean is None and variance is None, mean, variance, layer.momentum, None, None
    return True, mean, variance, layer.momentum, buffer(layer, "num_batches_tracked"), skipped_updates(layer, mean)


def running_arguments(layer: Any) -> tuple[Tensor | None, Tensor | None, bool, dict[str, Any]]:
    """The same, as the functions take them."""
    training, mean, variance, _, batches, skipped = statistics_of(layer)
    return mean, variance, training, {"num_batches_tracked": batches, "skipped_updates": skipped}


def batch_norm(layer: Any, input: Tensor, keywords: Any) -> Tensor:
    """The forward pass of any layer with the fields of torch's BatchNorm."""
    weight, bias = affine_of(layer)
    return normalize_planes(False, input, weight, bias, layer.eps, keywords, *statistics_of(layer))


@with_common_arguments
class TrackingLayer(ChannelwiseLayer, NormBase):
    """The base of a method with running statistics. Used directly, it is Batch Norm for (N, C, ...) input.

    It has the parameters and buffers of torch's BatchNorm, and keeps the statistics out of half precision. A subclass
    overrides `normalize`, and passes `running()` to `run_rule`.

    Example:
        >>> def mean_only(planes, stored_mean):
        ...     batch = planes.pool(0)
        ...     return extend.Pooling(batch.mean if stored_mean is None else stored_mean, 1.0, tracked=batch)
        >>> class MeanOnlyBatchNorm(extend.TrackingLayer):
        ...     def normalize(self, input, act, skip, mask, **modulation):
        ...         tensors = (None if self.training else self.running_mean,)
        ...         return extend.run_rule(mean_only, input, tensors, (), act, skip, mask, self.running(), **modulation)
        >>> y = MeanOnlyBatchNorm(16, affine=False)(torch.randn(8, 16, 12, 12), act="relu")
    """

    dimensions: tuple[int, ...] = ()  # the ranks of input that it takes, if not all
    running_mean: Tensor | None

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
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:  # older releases of torch lack this argument
            self.register_parameter("bias", None)
        self._widen_statistics()

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        self._check_input_dim(input)
        return batch_norm(self, input, {"act": act, "skip": skip, "mask": mask, **modulation})

    def running(self) -> Running | None:
        """The statistics that this call must update. None in eval mode, or if the layer tracks none."""
        training, mean, variance, momentum, batches, skipped = statistics_of(self)
        return (
            Running(mean, variance, batches, skipped, momentum_of(momentum, batches))
            if training and mean is not None
            else None
        )

    def _check_input_dim(self, input: Tensor) -> None:
        if self.dimensions and (not isinstance(input, Tensor) or input.dim() not in self.dimensions):
            checks.tensor("input", input)
            expected = " or ".join(f"{count}D" for count in self.dimensions)
            raise ArgumentError(f"expected {expected} input (got {input.dim()}D input of shape {tuple(input.shape)})")

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            yield name, module
            is_unknown = module is self and not isinstance(self, (BatchNormBase, InstanceNormBase))
            if is_unknown and not is_dynamo_compiling() and is_walked_by_averaging() and self.running_mean is not None:
                yield name, AsBatchNorm(self)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        if self.running_mean is not None:
            restart_count(self, self.running_mean.device)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        reset_affine(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if getattr(state.get("skipped_updates"), "is_meta", False):
            _counting_on_meta.add(self)

    def _widen_statistics(self) -> None:
        for name in _BUFFERS[:2]:
            values = self._buffers.get(name)
            if values is not None and values.dtype in _HALF:
                self._buffers[name] = values.float()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name in _BUFFERS:
            old, new = before.get(name), self._buffers.get(name)
            if old is not None and new is not None and new.dtype in _HALF:
                self._buffers[name] = old.to(new.device, torch.float32 if old.is_floating_point() else old.dtype)
        if self.running_mean is not None:
            skipped_updates(self, self.running_mean)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._widen_statistics()  # `assign=True` takes the checkpoint's dtype
        if self.running_mean is not None and prefix + "running_mean" in state_dict:
            restart_count(self, self.running_mean.device)
