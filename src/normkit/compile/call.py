"""The call that takes the place of a match, as it runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit.compile.match import Match, slowest_first
from normkit.compile.nodes import binary, example, name_of
from normkit.ops.engine import run
from normkit.spec.families import CHANNELWISE, Family
from normkit.spec.layout import channels_to_end, in_layout, is_channels_last, per_channel
from normkit.spec.operands import Extent
from normkit.spec.shapes import output_dtype, sum_dtype

Order = tuple[int, ...]


def _unpermuted(tensor: Tensor, order: Order) -> Tensor:
    return tensor.permute([order.index(axis) for axis in range(len(order))])


@dataclasses.dataclass(frozen=True)
class Call:
    family: Family
    options: Any
    order: Order | None
    factor: float
    flattened: tuple[str, ...]  # operands with one value for each feature, but with axes of size 1 around it
    y_order: Order | None = None  # of the original's axes in memory, where the kernels' result may differ
    follows_skip: bool = False  # a sum has the layout of its first term

    def arranged(self, operands: dict[str, Tensor]) -> dict[str, Tensor]:
        """The graph's tensors as the kernels take them."""
        x, arranged = operands["x"], dict(operands)
        for name in self.flattened:
            arranged[name] = operands[name].reshape(-1)
        if "prelu" in self.flattened:
            arranged["prelu"] = per_channel(arranged["prelu"], x)
        if self.order is not None:
            for name, tensor in operands.items():
                if self.family.table[name].extent in (Extent.INPUT, Extent.BROADCAST):
                    missing = x.dim() - tensor.dim()
                    arranged[name] = (tensor[(None,) * missing] if missing else tensor).permute(self.order)
        if self.factor != 1 and "weight" in arranged:
            arranged["weight"] = arranged["weight"].float() * self.factor
        elif self.factor != 1:
            arranged["weight"] = x.new_full(
                self.options_for(arranged["x"]).normalized_shape, self.factor, dtype=torch.float32
            )
        return arranged

    def options_for(self, x: Tensor) -> Any:
        """Sizes may be symbolic, so they are read from the input."""
        if self.family is CHANNELWISE:
            return self.options
        shape = x.shape[-len(self.options.normalized_shape) :] if self.family.by_rows else x.shape[1:2]
        return self.options._replace(normalized_shape=tuple(shape))

    def in_general(self, momentum: float | None = None, **operands: Tensor) -> Any:
        operands = self.arranged(operands)
        options = self.options_for(operands["x"])
        results = run(self.family, options if momentum is None else options._replace(momentum=momentum), operands)
        found = [results[name] for name in (("y", "h") if "residual" in operands else ("y",))]
        y, *h = found if self.order is None else [_unpermuted(tensor, self.order) for tensor in found]
        if self.y_order == tuple(range(y.dim())):
            y = y.contiguous()
        elif self.y_order is not None:
            y = _unpermuted(y.permute(self.y_order).contiguous(), self.y_order)
        elif self.follows_skip:
            y = in_layout(y, is_channels_last(operands["skip"]))
        return (y, *h) if h else y

    def as_function(self, has_constant_momentum: bool) -> Callable[..., Any]:
        """Most calls need nothing arranged, and on a small input every line of Python counts."""
        family, options = self.family, self.options
        is_static = has_constant_momentum and all(
            type(size) is int for size in getattr(options, "normalized_shape", ())
        )

        def fused_norm(**operands: Tensor) -> Any:
            results = run(family, options, operands)
            return (results["y"], results["h"]) if "residual" in operands else results["y"]

        def arranged_fused_norm(**operands: Any) -> Any:
            return self.in_general(**operands)

        is_plain = (
            is_static and self.factor == 1 and not (self.order or self.flattened or self.y_order or self.follows_skip)
        )
        return fused_norm if is_plain else arranged_fused_norm


def examples_of(match: Match) -> dict[str, Tensor]:
    return {name: example(node) for name, node in match.operands.items()}


def has_kernels_layout(match: Match, result: Tensor) -> bool:
    """Whether one of the original's results lies in memory as the kernels' would."""
    if match.family is CHANNELWISE and is_channels_last(example(match.x)):
        return channels_to_end(result).is_contiguous()
    return (result if match.order is None else result.permute(match.order)).is_contiguous()


def _order_to_restore(match: Match) -> Order | None:
    """None if the kernels' result lies in memory as the original's does.

    Tracing says that torch's Group Norm makes channels-last input planar, which on the CPU it does not. So any example
    may be wrong, and a norm that follows the layout of its input is left to follow the real one.
    """
    x, y, names = example(match.x), example(match.y), set(map(name_of, match.members))
    if "group_norm" in names and x.is_cpu and x.dim() in (4, 5) and is_channels_last(x) and y.is_contiguous():
        return None
    is_as_ours = has_kernels_layout(match, y) and has_kernels_layout(match, x) and "instance_norm" not in names
    return None if is_as_ours else tuple(slowest_first(match.y, range(y.dim())))


def call_for(match: Match) -> Call:
    family, options, examples, y = match.family, match.options, examples_of(match), example(match.y)
    per_feature = [name for name in examples if family.table[name].extent is Extent.FEATURES]
    flattened = [name for name in per_feature if examples[name].dim() > len(match.axes)]
    flattened += ["prelu"] if "prelu" in examples and examples["prelu"].dim() == 1 and family is CHANNELWISE else []
    if match.h is not None and sum_dtype(family, options, examples) != example(match.h).dtype:
        options = options._replace(sum_dtype=example(match.h).dtype)
    if output_dtype(family, options, examples) != y.dtype:
        options = options._replace(out_dtype=y.dtype)
    is_led_by_skip = "skip" in examples and any(binary(n, "add")[0] is match.operands["skip"] for n in match.members)
    layout = _order_to_restore(match), is_led_by_skip and family is CHANNELWISE
    return Call(family, options, match.order, match.factor, tuple(flattened), *layout)
