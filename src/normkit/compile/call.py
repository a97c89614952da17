"""The call that takes the place of a match, as it runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit.compile.layouts import Restorer, restorer_for, unpermuted
from normkit.compile.match import Match
from normkit.compile.nodes import example
from normkit.ops.engine import run
from normkit.spec.families import CHANNELWISE, Family
from normkit.spec.layout import per_channel
from normkit.spec.operands import Extent
from normkit.spec.shapes import output_dtype, sum_dtype


@dataclasses.dataclass(frozen=True)
class Call:
    family: Family
    options: Any
    order: tuple[int, ...] | None
    factor: float
    flattened: tuple[str, ...]  # operands with one value for each feature, but with axes of size 1 around it
    restore: Restorer | None

    def arranged(self, given: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """The options and the graph's tensors, as the kernels take them."""
        options, operands, rank = self.options, dict(given), given["x"].dim()
        for name in self.flattened:
            operands[name] = given[name].reshape(-1)
        if "prelu" in self.flattened:
            operands["prelu"] = per_channel(operands["prelu"], given["x"])
        for name, tensor in given.items() if self.order else ():
            if self.family.table[name].extent in (Extent.INPUT, Extent.BROADCAST):
                missing = rank - tensor.dim()
                operands[name] = (tensor[(None,) * missing] if missing else tensor).permute(self.order or ())
        x = operands["x"]
        if self.family is not CHANNELWISE:  # the sizes may be symbolic
            shape = x.shape[-len(options.normalized_shape) :] if self.family.by_rows else x.shape[1:2]
            options = options._replace(normalized_shape=tuple(shape))
        if self.factor != 1 and "weight" in operands:
            operands["weight"] = operands["weight"].float() * self.factor
        elif self.factor != 1:
            operands["weight"] = x.new_full(options.normalized_shape, self.factor, dtype=torch.float32)
        return options, operands

    def as_function(self) -> Callable[..., Any]:
        """Most calls need nothing arranged, and on a small input every line of Python counts."""
        family, order, restore = self.family, self.order, self.restore
        is_static = all(type(size) is int for size in getattr(self.options, "normalized_shape", ()))
        is_ready = is_static and self.factor == 1 and not (order or self.flattened)

        def fused_norm(momentum: float | None = None, **given: Tensor) -> Any:
            options, operands = (self.options, given) if is_ready else self.arranged(given)
            results = run(family, options if momentum is None else options._replace(momentum=momentum), operands)
            y = results["y"] if order is None else unpermuted(results["y"], order)
            if restore is not None:
                y = restore(y, given)
            if "residual" not in given:
                return y
            return y, results["h"] if order is None else unpermuted(results["h"], order)

        return fused_norm


def examples_of(match: Match) -> dict[str, Tensor]:
    return {name: example(node) for name, node in match.operands.items()}


def call_for(match: Match) -> Call:
    family, options, examples = match.family, match.options, examples_of(match)
    per_feature = [name for name in examples if family.table[name].extent is Extent.FEATURES]
    flattened = [name for name in per_feature if examples[name].dim() > len(match.axes)]
    flattened += ["prelu"] if "prelu" in examples and examples["prelu"].dim() == 1 and family is CHANNELWISE else []
    if match.h is not None and sum_dtype(family, options, examples) != example(match.h).dtype:
        options = options._replace(sum_dtype=example(match.h).dtype)
    if output_dtype(family, options, examples) != example(match.y).dtype:
        options = options._replace(out_dtype=example(match.y).dtype)
    return Call(family, options, match.order, match.factor, tuple(flattened), restorer_for(match))
