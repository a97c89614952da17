"""Giving a fused call's result the strides of the original's, since a later `view` may depend on them.

Tracing is wrong about torch's Batch and Group Norm on the CPU: their real result has the memory format that their
input suggests. Any example after one of them may be wrong too, so a call follows the real tensors where it can.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from normkit.analysis.graph.match import Match, slowest_first
from normkit.analysis.graph.nodes import binary, example, name_of
from normkit.internals import suggested_memory_format
from normkit.spec.layout import channels_to_end, is_channels_last
from normkit.spec.operands import Results

Restorer = Callable[[Tensor, Results], Tensor]  # from y and the operands

_CONVOLUTIONS = "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"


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


def imposes_channels_last(weight: Tensor) -> bool:
    """Whether a convolution with this weight works channels-last, whatever the layout of its input."""
    return suggested_memory_format(weight) is not torch.contiguous_format


def _ignores_layout(user: Node, y: Node) -> bool:
    if name_of(user) not in _CONVOLUTIONS or user.all_input_nodes[0] is not y or len(user.args) < 2:
        return False
    return user.args[1] is not y and imposes_channels_last(example(user.args[1]))


def restorer_for(match: Match) -> Restorer | None:
    """None if the kernels' result needs nothing done."""
    x, y, skip = example(match.x), example(match.y), match.operands.get("skip")
    names = set(map(name_of, match.members))
    is_led_by_skip = skip is not None and any(binary(node, "add")[0] is skip for node in match.members)
    if match.is_channelwise and is_led_by_skip and 0 not in example(skip).stride():
        return _like_the_skip  # a sum has the layout of its first term
    if "instance_norm" in names:
        return None if all(_ignores_layout(user, match.y) for user in match.y.users) else lambda y, _: y.contiguous()
    if names & {"batch_norm", "group_norm"} and x.is_cpu:
        suggested: torch.memory_format = suggested_memory_format(x)
        return None if x.is_contiguous(memory_format=suggested) else lambda y, _: y.contiguous(memory_format=suggested)
    order = slowest_first(y)
    return None if has_kernels_layout(match, y) and has_kernels_layout(match, x) else lambda y, _: _in_order(y, order)
