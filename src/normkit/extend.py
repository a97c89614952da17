"""Writing a normalization method. It needs no kernel, and gets fusion, masks, derivatives, compiling and export.

A *plane* holds the values of one channel of one sample. A method is a *pooling rule*, which turns the count, mean and
variance of each plane into y = (x − centre)·scale + shift, and a layer that runs it. The rule is plain torch on small
tensors. The examples assume `import torch` and `from normkit import extend`.

Example:
    >>> @extend.pooling_rule
    ... def mean_only(planes, bias):
    ...     return extend.Pooling(centre=planes.pool(0).mean, scale=1.0, shift=bias)
    >>> class MeanOnlyNorm(extend.ChannelwiseLayer):
    ...     def __init__(self, channels):
    ...         super().__init__()
    ...         self.bias = torch.nn.Parameter(torch.zeros(channels))
    ...
    ...     def normalize(self, input, act, skip, mask, **modulation):
    ...         return extend.run_rule(mean_only, input, (self.bias,), (), act, skip, mask, **modulation)
    >>> y = MeanOnlyNorm(16)(torch.randn(8, 16, 12, 12), act="relu")
"""

from typing import Unpack

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.running import TrackingLayer
from normkit.ops.keywords import ChannelwiseKeywords, Modulation
from normkit.ops.modulation import varies_by_sample
from normkit.ops.pooled import apply_pooling, checked_call, plane_moments, run_rule
from normkit.ops.segments import refuse_segments
from normkit.reference.fusion import epilogue
from normkit.reference.moments import Moments, inverse_root
from normkit.reference.pooled import Pooling, pooling_rule
from normkit.reference.running import Running
from normkit.spec.activations import Act
from normkit.spec.checks import channels as check_channels
from normkit.spec.checks import integer as check_integer
from normkit.spec.checks import number as check_number
from normkit.spec.checks import spread as check_spread
from normkit.spec.families import CHANNELWISE
from normkit.spec.layout import channels_to_front, in_layout, is_channels_last, per_channel

__all__ = [
    "Act",
    "ArgumentError",
    "ChannelwiseLayer",
    "Modulation",
    "Moments",
    "Pooling",
    "Running",
    "TrackingLayer",
    "apply_pooling",
    "channels_to_front",
    "check_channels",
    "check_integer",
    "check_number",
    "check_spread",
    "finish",
    "inverse_root",
    "join_samples",
    "per_channel",
    "plane_moments",
    "pooling_rule",
    "run_rule",
    "split_samples",
]


def finish(normalized: Tensor, input: Tensor, **keywords: Unpack[ChannelwiseKeywords]) -> Tensor:
    """Apply a call's keywords in torch's operators, for a method that does something of its own after its rule.

    Args:
        normalized: The method's own result, perhaps in a wider dtype.
        input: What it was computed from. The result has its dtype and layout.
        **keywords: The call's `scale`, `shift`, `skip`, `act` and `mask`.

    Example:
        >>> x = torch.randn(8, 16, 12, 12)
        >>> y = extend.finish(x.tanh(), x, act="relu", skip=x)
    """
    refuse_segments(keywords, "its method passes them to extend.finish, and not to its rule")
    return epilogue(CHANNELWISE, *checked_call(input, keywords), normalized)


def split_samples(
    input: Tensor, sizes: list[int], **keywords: Unpack[ChannelwiseKeywords]
) -> list[tuple[Tensor, ChannelwiseKeywords]]:
    """Check a call, and divide it into calls on runs of samples.

    Args:
        input: Of shape (N, C, ...).
        sizes: The samples in each run, N in all.
        **keywords: The call's keywords. Those that have a value for each sample are divided too.

    Returns:
        The input and the keywords of each run.

    Example:
        >>> x = torch.randn(8, 16, 12, 12)
        >>> (first, its_keywords), _ = extend.split_samples(x, [6, 2], skip=x)
    """
    refuse_segments(keywords, "it divides the rows into runs of its own")
    checked_call(input, keywords)
    divided = {
        name: value.split(sizes)
        for name, value in keywords.items()
        if isinstance(value, Tensor) and (name in ("skip", "mask") or varies_by_sample(value, input))
    }
    calls = [{**keywords, **{name: parts[index] for name, parts in divided.items()}} for index in range(len(sizes))]
    return list(zip(input.split(sizes), calls, strict=True))  # type: ignore[arg-type]


def join_samples(outputs: list[Tensor]) -> Tensor:
    """Concatenate the results of the calls that `split_samples` gave, keeping their memory layout.

    Args:
        outputs: One tensor for each run of samples, in order.

    Example:
        >>> calls = extend.split_samples(torch.randn(8, 16, 12, 12), [6, 2])
        >>> y = extend.join_samples([run - run.mean(0) for run, keywords in calls])
    """
    return outputs[0] if len(outputs) == 1 else in_layout(torch.cat(outputs), is_channels_last(outputs[0]))
