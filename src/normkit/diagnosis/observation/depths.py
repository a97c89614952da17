"""The size of each layer's output and of its gradient."""

import math

import torch
from torch import Tensor, nn

from normkit.diagnosis.observation.nonfinite import extremes
from normkit.internals import ConvolutionBase
from normkit.reference.moments import widened

QUANTILES = (0.05, 0.5, 0.95)
_SAMPLED_VALUES = 4096
# These put the features of their output on the last axis.
FEATURES_LAST = nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.RNNBase


def has_weights(module: nn.Module) -> bool:
    is_weighted_leaf = not module._modules and isinstance(module._parameters.get("weight"), Tensor)
    return is_weighted_leaf or isinstance(module, (*FEATURES_LAST, ConvolutionBase))


def peak_of(x: Tensor) -> float:
    low, high = extremes(x)
    return max(-low, high)


def _wide(x: Tensor) -> torch.dtype:
    """To reduce in. A wide copy of a language model's logits could take more memory than its training does."""
    return torch.promote_types(x.dtype, torch.float32)


def length_of(x: Tensor) -> float:
    x = x.detach()
    length = float(torch.linalg.vector_norm(x, dtype=_wide(x)))
    peak = peak_of(x) if length in (0, math.inf) else 0.0  # the squares may have left float32's range
    return float(torch.linalg.vector_norm(widened(x) / peak)) * peak if 0 < peak < math.inf else length


def size_of(x: Tensor) -> tuple[float, float]:
    """The root mean square, and the largest magnitude."""
    return length_of(x) / math.sqrt(x.numel()), peak_of(x)


def mean_and_variance(x: Tensor) -> tuple[float, float]:
    mean, typical = float(x.detach().mean(dtype=_wide(x))), length_of(x) / math.sqrt(x.numel())
    return mean, max(0.0, (typical - mean) * (typical + mean)) if math.isfinite(mean) else math.nan


def quantiles_of(x: Tensor) -> tuple[float, ...]:
    picks = torch.randint(x.numel(), (_SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
    return tuple(x.detach().take(picks.to(x.device)).float().cpu().quantile(torch.tensor(QUANTILES)).tolist())
