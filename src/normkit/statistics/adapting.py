"""Test-time adaptation: pooling each batch with the running statistics. Schneider et al., 2020."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from normkit.analysis.blocks import STATISTICS, Block, label
from normkit.analysis.recognize import Found
from normkit.analysis.report import Only, Report, selected_norms
from normkit.analysis.watcher import NormCall
from normkit.errors import ArgumentError
from normkit.ops.pooled import pool_and_apply
from normkit.ops.rules import BoundRule
from normkit.reference.moments import Moments, inverse_root
from normkit.reference.pooled import Pooling
from normkit.rewrites.freeze import is_frozen, tracks_statistics
from normkit.spec import checks
from normkit.state import require_module
from normkit.statistics.pooling import pooled

_BATCH_NORM_IN_EVAL = ("batch", "batch-renorm", "ghost-batch")


@contextlib.contextmanager
def adapting(model: nn.Module, prior: float = 16, only: Only = None) -> Iterator[None]:
    """Inside the block, and on this thread, each norm pools its running statistics with the batch at hand.

    Nothing is stored, in training mode either. Gradients flow through the batch's share. Frozen norms stay as they are.

    Args:
        model: Its norms may be torch's, subclasses of them, or normkit's.
        prior: How many samples the running statistics count for. With 0, the batch stands alone.
        only: The layers to adapt, by name: a glob, several, or a function. By default, all.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).eval()
        >>> with normkit.adapting(model, prior=16):
        ...     y = model(torch.randn(2, 3, 8, 8))
    """
    require_module(model)
    checks.number("prior", prior)
    norms = selected_norms(model, only, Report("adapted"))
    tracking = [found for found in norms if tracks_statistics(found) and not is_frozen(found.module)]
    if not tracking:
        where = "model" if only is None else "selection"
        raise ArgumentError(f"found no norm in the {where} that has running statistics and is not frozen")
    for found in tracking:
        if found.norm is not None and not (
            found.norm.calls_torch and found.norm.method in (*_BATCH_NORM_IN_EVAL, "instance")
        ):
            _refuse(found)
    with _Adapting(tracking, prior).opened():
        yield


def _refuse(found: Found) -> None:
    raise ArgumentError(f"{label(found)} applies its statistics in a way of its own; leave it out with only=")


def _with_prior(
    seen: Moments, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float, ratio: float
) -> Pooling:
    """`ratio` is what the running statistics count for, over the samples that were seen."""
    count = seen.count.clamp_min(1) * ratio
    both = pooled([seen, Moments(count, mean.expand_as(count), variance.expand_as(count))])
    return Pooling(both.mean, inverse_root(both.variance, eps)).affine(weight, bias)


class _Adapting(Block):
    stage = STATISTICS

    def __init__(self, norms: list[Found], prior: float) -> None:
        super().__init__("adapting", norms)
        self.prior = prior

    def on_norm(self, found: Found, call: NormCall) -> None:
        if call.arguments.get("running_mean") is not None:
            call.run = partial(self._run, found)

    def on_reduction(self, found: Found, operand: Tensor, result: Tensor) -> None:
        if found.norm is None:
            _refuse(found)

    def _run(self, found: Found, call: NormCall) -> Tensor:
        given, by_batch = call.arguments, call.method != "instance"
        x = given["input"]
        checks.channels(x, given["running_mean"].numel())
        samples = max(x.shape[0], 1) if by_batch else 1
        if self.prior == 0 and samples * torch.Size(x.shape[2:]).numel() == 1:
            raise ArgumentError(f"{label(found)} got one value for each channel, which needs a prior above 0")
        tensors = [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
        decide = BoundRule(_with_prior, tensors, (given["eps"], self.prior / samples))
        return pool_and_apply(decide, x, {**call.fused, "mask": call.mask}, by_batch=by_batch)
