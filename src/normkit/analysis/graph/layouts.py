"""Giving a fused call's result the strides of the original's, since a later `view` may depend on them.

Tracing is wrong about torch's Batch and Group Norm on the CPU: their real result has the memory format that their
input suggests. Any example after one of them may be wrong too, so a call follows the real tensors where it can.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from normkit.analysis.graph.match import Match, slowest_first
from normkit.analysis.graph.nodes import binary, example, name_of
from normkit.internals import suggested_memory_format
from normkit.spec.layout import channels_to_end, is_channels_last
from normkit.spec.operands import Results

Restorer = Callable[[Tensor, Results], Tensor]  # from y and the operands


def unpermuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute([order.index(axis) for axis in range(len(order))])


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.contiguous() if order == sorted(order) else unpermuted(tensor.permute(order).contiguous(), order)


def has_kernels_layout(match: Match, result: Tensor) -> bool:
    """Whether one of the original's results lies in memory as the kernels' would."""
    x, result = (t if match.order is None else t.permute(match.order) for t in (example(match.x), result))
    return (channels_to_end(result) if match.is_channelwise and is_channels_last(x) else result).is_contiguous()


def _like_the_skip(y: Tensor, operands: Results) -> Tensor:
    skip = operands["skip"]
    return y if y.stride() == skip.stride() else _in_order(y, slowest_first(skip))


def restorer_for(match: Match) -> Restorer | None:
    """None if the kernels' result needs nothing done."""
    x, y, skip = example(match.x), example(match.y), match.operands.get("skip")
    names = set(map(name_of, match.members))
    is_led_by_skip = skip is not None and any(binary(node, "add")[0] is skip for node in match.members)
    if match.is_channelwise and is_led_by_skip and 0 not in example(skip).stride():
        return _like_the_skip  # a sum has the layout of its first term
    if "instance_norm" in names:
        return lambda y, _: y.contiguous()
    if names & {"batch_norm", "group_norm"} and x.is_cpu:
        suggested: torch.memory_format = suggested_memory_format(x)
        return None if x.is_contiguous(memory_format=suggested) else lambda y, _: y.contiguous(memory_format=suggested)
    order = slowest_first(y)
    return None if has_kernels_layout(match, y) and has_kernels_layout(match, x) else lambda y, _: _in_order(y, order)
