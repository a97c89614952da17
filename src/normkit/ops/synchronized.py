"""SyncBatchNorm on torch's fused operators, where the device has them. `ranks.py` says what the ranks exchange.

Those operators check little. They need input that is dense and not empty, a gradient in the input's layout, float32
for every vector beside it, and int32 counts in backward.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normkit import internals
from normkit.backends.native.norms import after_torch, momentum_for_torch
from normkit.backends.native.running import accept
from normkit.ops.pooled import checked_call
from normkit.ops.ranks import gather, sum_gradients, variance_from
from normkit.ops.select import prefers_torchs_operators
from normkit.reference.fusion import epilogue
from normkit.reference.running import Running
from normkit.spec.families import CHANNELWISE
from normkit.spec.layout import per_channel
from normkit.spec.operands import KERNEL_DTYPES

# torch's pooling divides by the count so far, which is zero after an empty first rank. This much adds nothing.
_LEAST_COUNT = 1e-30


def has_fused_operators(x: Tensor, keywords: Any, eps: float) -> bool:
    is_usual = x.dtype in KERNEL_DTYPES and keywords.get("mask") is None and eps > 0 and x.shape[1] > 0
    # The ranks exchange float64, which Apple's GPU lacks.
    return is_usual and not x.is_mps and prefers_torchs_operators(x) and internals.has_kernel("batch_norm_stats", x)


def fused_batch_norm(
    x: Tensor, weight: Any, bias: Any, eps: float, keywords: Any, running: Running | None, group: Any
) -> Tensor:
    options, operands = checked_call(x, keywords, running=running)
    weight, bias = (None if parameter is None else parameter.float().contiguous() for parameter in (weight, bias))
    if running is None:  # without any, torch would take the counts in the dtype of x, and round them
        moved, momentum = x.new_empty((2, x.shape[1]), dtype=torch.float32), 0.0
    else:
        moved, momentum = running.stacked().float(), momentum_for_torch(running)
    dense = x.contiguous(memory_format=_format_of(x))
    y, _, _ = _Normalize.apply(dense, weight, bias, eps, moved, momentum, group)
    if running is not None:
        accept(running, after_torch(running, moved))
    return epilogue(CHANNELWISE, options, operands | {"x": dense}, y)


def _format_of(x: Tensor) -> torch.memory_format:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    is_last = not x.is_contiguous() and x.is_contiguous(memory_format=channels_last)
    return channels_last if is_last else torch.contiguous_format


class _Normalize(torch.autograd.Function):
    """It also gives the pooled mean and inverse spread, through which its backward can be differentiated."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, moved: Tensor, momentum: float, group: Any
    ) -> Any:
        count = x.new_full((x.shape[1],), x.numel() // x.shape[1], dtype=torch.float64)
        own = torch.batch_norm_stats(x, eps) if x.numel() else (count, count + eps**-0.5)
        counts, means, inverse_spreads = gather(torch.stack([count, *own]), group).float().unbind(1)
        counts = counts[:, 0].clamp_min(_LEAST_COUNT)
        mean, inverse_spread = torch.batch_norm_gather_stats_with_counts(
            x, means, inverse_spreads, moved[0], moved[1], momentum, eps, counts
        )
        ctx.eps, ctx.group = eps, group
        ctx.save_for_backward(x, weight, mean, inverse_spread, counts)
        ctx.set_materialize_grads(False)
        if x.numel():
            return torch.batch_norm_elemt(x, weight, bias, mean, inverse_spread, eps), mean, inverse_spread
        moved.masked_fill_(counts.sum() < 2, torch.nan)  # every rank may be empty
        return torch.empty_like(x), mean, inverse_spread.masked_fill_(counts.sum() < 1, 1.0)

    @staticmethod
    def backward(ctx: Any, dy: Any, dmean: Any, dspread: Any) -> Any:
        saved = x, *_ = ctx.saved_tensors
        is_usual = dy is not None and dmean is None and dspread is None and internals.has_storage(dy)
        if is_usual and x.numel() and not torch.is_grad_enabled():
            gradients = _fused_backward(ctx, dy.contiguous(memory_format=_format_of(x)), *saved)
        else:
            gradients = _formula_backward(ctx, torch.zeros_like(x) if dy is None else dy, dmean, dspread, *saved)
        needs_grad = [
            gradient if need else None for gradient, need in zip(gradients, ctx.needs_input_grad, strict=False)
        ]
        return *needs_grad, None, None, None, None


def _fused_backward(
    ctx: Any, dy: Tensor, x: Tensor, weight: Any, mean: Tensor, inverse_spread: Tensor, counts: Tensor
) -> Any:
    # Its gradient of the bias needs a weight, and is only the first sum again.
    dbias, dy_centred, dweight, _ = torch.batch_norm_backward_reduce(
        dy, x, mean, inverse_spread, weight, True, ctx.needs_input_grad[1], False
    )
    if not ctx.needs_input_grad[0]:
        return None, dweight, dbias
    sums = torch.stack([dbias, dy_centred]).double()
    dist.all_reduce(sums if weight is None else sums.mul_(weight), group=ctx.group)
    sums = (sums if weight is None else sums.div_(weight.masked_fill(weight == 0, 1))).float()
    dx = torch.batch_norm_backward_elemt(dy, x, mean, inverse_spread, weight, sums[0], sums[1], counts.int())
    return dx, dweight, dbias


def _formula_backward(ctx: Any, dy: Tensor, dmean: Any, dspread: Any, *saved: Any) -> Any:
    """The same in differentiable operators, with any gradients of the pooled statistics."""
    x, weight, mean, inverse_spread, counts = saved
    axes, centred, dy = [0, *range(2, x.dim())], x - per_channel(mean, x), dy.float()
    dbias, dy_centred = dy.sum(axes), (dy * centred).sum(axes)
    if not ctx.needs_input_grad[0]:
        return None, dy_centred * inverse_spread, dbias
    weight = 1 if weight is None else weight
    gain, wide = weight * inverse_spread, inverse_spread.double()
    dmean = (0 if dmean is None else dmean) - gain * dbias
    dvariance = -0.5 * wide**3 * ((0 if dspread is None else dspread) + weight * dy_centred)
    totals = sum_gradients(dmean.double(), dvariance, variance_from(wide, ctx.eps), ctx.eps, ctx.group)
    dmean, dvariance = (per_channel(total, x) for total in (totals / counts.sum()).float())
    return (dy * per_channel(gain, x) + dmean + 2 * dvariance * centred).to(x.dtype), dy_centred * inverse_spread, dbias
