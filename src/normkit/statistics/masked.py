"""Giving the norms of an existing model a padding mask, for the length of a block."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from normkit.analysis.blocks import MASKS, Block, label
from normkit.analysis.recognize import Found
from normkit.analysis.report import Only, Report, selected_norms
from normkit.analysis.watcher import NormCall
from normkit.errors import ArgumentError
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.cumulative import CumulativeLayerNorm
from normkit.layers.instance_norm import AdaptiveInstanceNorm
from normkit.layers.running_norm import RunningNorm
from normkit.methods.graph_norm import GraphNorm
from normkit.methods.revin import RevIN
from normkit.state import require_module
from normkit.statistics import lengths as following

_ROWWISE = ("layer", "rms")
_BY_POSITION = (*_ROWWISE, "channel", "l2", "lrn", "dynamic-tanh")
_LEAVE_OUT = "leave it out with only="


@contextlib.contextmanager
def masked(
    model: nn.Module,
    mask: Tensor | Sequence[Tensor] | None = None,
    only: Only = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    axis: int | None = None,
) -> Iterator[None]:
    """Inside the block, and on this thread, padding stays out of the statistics of the model's norms.

    Their output and their gradient are 0 at padded positions. A norm whose statistics the padding would reach, and
    that cannot be given a mask, raises `ArgumentError`.

    Args:
        model: Its norms may be torch's, subclasses of them, normkit's, or a global Layer Norm written by hand.
        mask: True, or 1, where valid. It has the shape of a norm's input without its channel axis, or broadcasts to
            that. Give several for several resolutions: each norm takes the one that fits.
        only: The layers to mask, by name: a glob, several, or a function. By default, all.
        lengths: In place of masks: the valid steps of each sample in the model's first tensor argument. They are
            followed through convolutions and pooling, which then treat each sample as if it ended there.
        axis: The axis of that argument which `lengths` counts, where the shapes leave it open.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(4, 8, 3, stride=2), torch.nn.BatchNorm1d(8))
        >>> with normkit.masked(model, lengths=[20, 12]):
        ...     y = model(torch.randn(2, 4, 20))
        >>> y[1, 0].count_nonzero()
        tensor(5)
    """
    require_module(model)
    if (mask is None) == (lengths is None):
        raise ArgumentError("masked takes either a mask or lengths=")
    if lengths is None and axis is not None:
        raise ArgumentError("axis= says which axis lengths= counts, and does not go with a mask")
    masks = [] if mask is None else _distinct(mask)
    every_norm = list(selected_norms(model, None, Report("masked")))
    chosen = every_norm if only is None else list(selected_norms(model, only, Report("masked")))
    norms = [found for found in chosen if _may_pool_positions(found)]
    if lengths is not None:  # the padding is at the end, where a causal norm does not look
        norms = [found for found in norms if not isinstance(found.module, CumulativeLayerNorm)]
    if not norms and (lengths is None or only is not None):
        raise ArgumentError(f"found no Batch, Instance or Group Norm in the {'model' if only is None else 'selection'}")
    for found in norms:
        if isinstance(found.module, AdaptiveInstanceNorm):
            raise ArgumentError(f"{label(found)} has two inputs; give it mask= and style_mask=, and {_LEAVE_OUT}")
        if isinstance(found.module, (GraphNorm, CumulativeLayerNorm, RunningNorm)):
            raise ArgumentError(
                f"padding would reach the statistics of {label(found)}, which takes no mask; {_LEAVE_OUT}"
            )
    rows = [found for found in chosen if _may_span_positions(found, masks)]
    with contextlib.ExitStack() as blocks:
        if lengths is not None:
            blocks.enter_context(following.Lengths(model, every_norm, lengths, axis).opened())
        blocks.enter_context(_Masking([*norms, *rows], masks).opened())
        yield


def _distinct(given: Tensor | Sequence[Tensor]) -> list[Tensor]:
    masks: dict[tuple[int, ...], Tensor] = {}
    for mask in given if isinstance(given, Sequence) else [given]:
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor or a sequence of tensors, got {type(mask).__name__}")
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise ArgumentError("a mask must be boolean, or hold only 0 for padding and 1 for valid positions")
        valid = mask.to(torch.bool, copy=True)  # a checkpoint may need it after the caller has refilled it
        if not torch.equal(masks.setdefault(tuple(mask.shape), valid), valid):
            raise ArgumentError(f"two masks have shape {tuple(mask.shape)}; give each a block of its own, with only=")
    if not masks:
        raise ArgumentError("the sequence of masks is empty")
    return list(masks.values())


def _may_pool_positions(found: Found) -> bool:
    if found.norm is None or isinstance(found.module, (ChannelwiseLayer, RevIN)):
        return True
    if isinstance(found.module, RunningNorm):
        return found.module.training
    is_unweighted = not found.norm.calls_torch and found.norm.weight is None  # so nothing says which axis it means
    return is_unweighted or not (found.norm.is_fixed or found.norm.method in _BY_POSITION)


def _may_span_positions(found: Found, masks: list[Tensor]) -> bool:
    """Whether it is a Layer or RMS Norm whose rows could hold several positions."""
    if found.norm is None or found.norm.method not in _ROWWISE or _may_pool_positions(found):
        return False
    shape = found.norm.normalized_shape
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    return len(shape) > 1 or (len(masks) == 1 and masks[0].shape[-1:] == shape)


def _broadcast(mask: Tensor, x: Tensor) -> Tensor | None:
    """To the shape of x without its channels."""
    shape = (x.shape[0], *x.shape[2:])
    if mask.dim() == x.dim() and mask.shape[1] == 1:
        mask = mask.squeeze(1)
    # A mask of (N, T) would line up with the rows of an image that happens to be N high.
    if mask.dim() > len(shape) or (1 < mask.dim() < len(shape) and mask.shape[0] == shape[0] != 1):
        return None
    fits = all(own in (1, size) for own, size in zip(mask.shape[::-1], shape[::-1], strict=False))
    return mask.expand(shape) if fits else None


def _has_positions(whole: Sequence[int], mask: Tensor) -> bool:
    """Whether a shape has a value for each position of the mask, with channels before or after them."""
    sizes = [size for size in mask.shape[1:] if size != 1]
    shape = [size for size in whole[1:] if size != 1]
    return bool(sizes) and sizes in (shape[: len(sizes)], shape[-len(sizes) :])


class _Masking(Block):
    stage = MASKS

    def __init__(self, norms: list[Found], masks: list[Tensor]) -> None:
        """Without masks, they come from the lengths that the tensors carry."""
        super().__init__("masked", norms)
        self.masks = masks

    def on_norm(self, found: Found, call: NormCall) -> None:
        x = call.arguments["input"]
        if call.method in _ROWWISE:
            self._check_rows(found, x, len(call.arguments["normalized_shape"]))
            return
        mask = self._fitting_mask(found, x) if self.masks else following.mask_for(label(found), call)
        if mask is not None:
            call.mask = mask.to(x.device) if call.mask is None else call.mask & mask.to(x.device)

    def _fitting_mask(self, found: Found, x: Tensor) -> Tensor:
        shape = (x.shape[0], *x.shape[2:])
        fitting = [mask for mask in self.masks if tuple(mask.shape) == shape]
        fitting = fitting or [fit for mask in self.masks if (fit := _broadcast(mask, x)) is not None]
        if len(fitting) != 1:
            given = ", ".join(str(tuple(mask.shape)) for mask in self.masks)
            raise ArgumentError(
                f"{label(found)} got input of shape {tuple(x.shape)}, so it needs one mask of shape {shape}, and those "
                f"given have {given}; add one, or {_LEAVE_OUT}"
            )
        return fitting[0]

    def _check_rows(self, found: Found, x: Tensor, axes: int) -> None:
        reaches = any(_has_positions(x.shape, m) and not _has_positions(x.shape[:-axes], m) for m in self.masks)
        if reaches or following.lies_along(x, range(x.dim() - axes, x.dim())):
            raise ArgumentError(f"{label(found)} normalizes over padded positions, and takes no mask; {_LEAVE_OUT}")

    def on_reduction(self, found: Found, operand: Tensor, result: Tensor) -> None:
        """With lengths, the reduction itself has left the padding out."""
        fitting = [mask for mask in self.masks if _has_positions(operand.shape, mask)]
        pools_several_axes = sum(size > 1 for size in operand.shape) > sum(size > 1 for size in result.shape) + 1
        is_at_another_resolution = bool(self.masks) and not fitting and operand.dim() > 2 and pools_several_axes
        if is_at_another_resolution or any(not _has_positions(result.shape, mask) for mask in fitting):
            raise ArgumentError(
                f"{label(found)} does not call torch's batch_norm, instance_norm or group_norm, so it cannot be given "
                f"a mask; pass lengths= in place of masks, or {_LEAVE_OUT}"
            )
