"""A proposal that some nodes of a graph equal one call of a norm."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normkit.analysis.graph.nodes import either_way, example, is_tensor, readers
from normkit.spec.families import CHANNEL_NORM, ROWWISE, Family
from normkit.spec.options import Channelwise, Divisor, Rowwise

# What follows the normalization, in the formula's order.
_STAGES = ("weight", "bias", "floor", "scale", "shift", "skip", "act", "gate")


@dataclasses.dataclass(frozen=True)
class Match:
    family: Family
    options: Any
    operands: Mapping[str, Node]
    y: Node
    members: frozenset[Node]  # what the call computes, y and h included
    axes: tuple[int, ...] = (1,)  # of x, along which the weight lies
    order: tuple[int, ...] | None = None  # in which the kernels must see the axes of x
    h: Node | None = None
    factor: float = 1.0  # multiplies the weight
    rule: Callable[..., Any] | None = None  # a pooling rule, of the weight, the bias and eps
    has_given_shape: bool = False  # the original would refuse, or compute something else for, rows of another size
    unrounded: frozenset[torch.dtype] = frozenset()  # the dtypes of the results that the call never stores
    unrounded_input_of_act: torch.dtype = torch.float32  # the same for what goes into the activation
    far_activation: Node | None = None  # one that is applied to a view of y
    counting: Node | None = None  # the step that adds 1 to `num_batches_tracked`, which the call does in its place

    @property
    def x(self) -> Node:
        return self.operands["x"]

    @property
    def is_channelwise(self) -> bool:
        return self.family.options_type is Channelwise

    @property
    def method(self) -> str:
        """Its name in the registry."""
        if self.rule is not None:
            return self.rule.__name__.strip("_").replace("_", "-")
        if self.is_channelwise:
            return "group" if self.options.groups else "instance" if self.options.per_sample else "batch"
        if self.options.divisor.endswith("length"):
            return "l2"
        is_last = self.axes[-1] == example(self.x).dim() - 1
        return "channel" if not is_last else "layer" if self.options.divisor == "std" else "rms"

    @property
    def fused(self) -> list[str]:
        """The neighbours that it has taken in."""
        names = ("branch_scale", "residual", "floor", "scale", "shift", "skip", "gate")
        activation = [] if self.options.act == "identity" else [self.options.act]
        return [name for name in names if name in self.operands] + activation

    def has_room_for(self, stage: str) -> bool:
        """Whether the formula has nothing yet at this stage or after it."""
        filled = set(self.operands) - ({"gate"} if getattr(self.options, "gate_first", False) else set())
        filled |= set() if self.options.act == "identity" else {"act"}
        is_masked = "mask" in filled and stage != "act"  # the padding must stay 0
        return not is_masked and filled.isdisjoint(_STAGES[_STAGES.index(stage) :])

    def following(self, name: str) -> Iterable[tuple[Node, Any]]:
        """The sum or product that uses y, with its other argument."""
        for node in readers(self.y):
            yield from [(node, other) for own, other in either_way(node, name) if own is self.y and is_tensor(node)][:1]

    def taking(self, nodes: Iterable[Node], operands: Mapping[str, Node] | None = None, **options: Any) -> "Match":
        """With more members, and with these operands and options changed."""
        return dataclasses.replace(
            self,
            members=self.members.union(nodes),
            operands={**self.operands, **(operands or {})},
            options=self.options._replace(**options),
        )

    def skipping(self, *nodes: Node) -> "Match":
        """With these as members whose results are no longer stored, and so not rounded."""
        unrounded = self.unrounded | {example(node).dtype for node in nodes if is_tensor(node)}
        return dataclasses.replace(self, members=self.members.union(nodes), unrounded=unrounded)

    def ending_at(self, node: Node) -> "Match":
        return dataclasses.replace(self.skipping(self.y).taking([node]), y=node)

    def activated_by(self, *nodes: Node, **options: Any) -> "Match":
        """The last of the nodes gives the result."""
        unrounded = example(self.y).dtype
        return dataclasses.replace(self.taking(nodes, **options), y=nodes[-1], unrounded_input_of_act=unrounded)


def slowest_first(tensor: Tensor) -> list[int]:
    """Its axes, in the order in which they lie in memory."""
    axes = range(tensor.dim())
    return list(axes) if tensor.is_contiguous() else sorted(axes, key=tensor.stride, reverse=True)


def along_axes(x: Node, y: Node, dims: Iterable[int], divisor: Divisor, eps: float) -> Match | None:
    """y as x normalized over these axes, if a kernel can do that."""
    value = example(x)
    axes = tuple(sorted(dim % value.dim() for dim in dims))
    others = [axis for axis in range(value.dim()) if axis not in axes]
    options = Rowwise(tuple(value.shape[axis] for axis in axes), eps, divisor)
    if axes == tuple(range(len(others), value.dim())) or (len(axes) == 1 and example(y).stride(axes[0]) == 1):
        order = (*[axis for axis in slowest_first(example(y)) if axis in others], *axes)
        return Match(
            ROWWISE, options, {"x": x}, y, frozenset([y]), axes, None if order == tuple(sorted(order)) else order
        )
    return Match(CHANNEL_NORM, options, {"x": x}, y, frozenset([y])) if axes == (1,) else None


def on_planes(x: Node, y: Node, axis: int, family: Family, options: Channelwise, **more: Any) -> Match:
    """y as a channelwise norm of x, whose channels lie along this axis."""
    order = None if axis == 1 else (0, axis, *[other for other in range(1, example(x).dim()) if other != axis])
    return Match(family, options, {"x": x}, y, frozenset([y]), (axis,), order, **more)
