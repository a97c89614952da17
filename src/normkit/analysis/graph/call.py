"""The call that takes the place of a match, as it runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normkit.analysis.functions import activation_module
from normkit.analysis.graph.layouts import Restorer, restorer_for, unpermuted
from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import Variable, example
from normkit.ops.engine import run
from normkit.ops.pooled import pool_and_apply
from normkit.ops.rules import BoundRule
from normkit.spec import checks
from normkit.spec.families import Family
from normkit.spec.layout import per_channel
from normkit.spec.operands import Extent, Results
from normkit.spec.options import Rowwise
from normkit.spec.shapes import output_dtype, sum_dtype


@dataclasses.dataclass(frozen=True)
class Call:
    family: Family
    options: Any
    rule: Callable[..., Any] | None
    order: tuple[int, ...] | None
    factor: float
    flattened: tuple[str, ...]  # operands with one value for each feature, but with axes of size 1 around it
    restore: Restorer | None
    follows_input: bool  # the size of a row is read from x at each call
    copied: tuple[str, ...] = ()  # operands and results that backward keeps, and that someone may overwrite

    def arranged(self, given: dict[str, Tensor], factor: float | None = None) -> tuple[Any, dict[str, Tensor]]:
        """The options and the graph's tensors, as the kernels take them."""
        options, operands, rank = self.options, dict(given), given["x"].dim()
        for name in self.flattened:
            operands[name] = given[name].reshape(-1)
        for name, tensor in given.items() if self.order else ():
            if self.family.table[name].extent in (Extent.INPUT, Extent.BROADCAST) and name not in self.flattened:
                missing = rank - tensor.dim()
                operands[name] = (tensor[(None,) * missing] if missing else tensor).permute(self.order or ())
        x = operands["x"]
        if "prelu" in self.flattened:
            operands["prelu"] = per_channel(operands["prelu"], x)
        if self.follows_input:
            shape = x.shape[-len(options.normalized_shape) :] if self.family.by_rows else x.shape[1:2]
            options = options._replace(normalized_shape=tuple(shape))
        if factor is not None or self.factor != 1:
            factor, weight = self.factor if factor is None else factor, operands.get("weight")
            ones = x.new_ones(options.normalized_shape, dtype=torch.float32) if weight is None else weight.float()
            operands["weight"] = ones * factor
        return options, operands

    def _by_rule(self, options: Any, operands: dict[str, Any]) -> Results:
        x, weight, bias, floor = (operands.pop(name, None) for name in ("x", "weight", "bias", "floor"))
        checks.parameters(x, x.shape[1:2], weight=weight, bias=bias)
        decide = BoundRule(self.rule, (weight, bias), (options.eps,))  # type: ignore[arg-type]
        act = None if options.act == "identity" else activation_module(options.act, options.negative_slope)
        return {"y": pool_and_apply(decide, x, {**operands, "act": act}, out_dtype=options.out_dtype, floor=floor)}

    def as_function(self) -> Callable[..., Any]:
        """Most calls need nothing arranged, and on a small input every line of Python counts."""
        family, rule, order, restore, copied = self.family, self.rule, self.order, self.restore, self.copied
        is_ready = self.factor == 1 and not (self.follows_input or order or self.flattened)

        def fused_norm(variables: dict[str, float] | None = None, /, **given: Tensor) -> Any:
            for name in copied:
                if name in given:
                    given[name] = given[name].clone()
            if variables is None:
                options, operands = (self.options, given) if is_ready else self.arranged(given)
            else:
                options, operands = self.arranged(given, variables.get("factor"))
                options = options._replace(**{name: value for name, value in variables.items() if name != "factor"})
            results = run(family, options, operands) if rule is None else self._by_rule(options, operands)
            y = results["y"] if order is None else unpermuted(results["y"], order)
            if restore is not None:
                y = restore(y, given)
            if "y" in copied:
                y = y.clone()
            if "residual" not in given:
                return y
            h = results["h"].clone() if "h" in copied else results["h"]
            return y, h if order is None else unpermuted(h, order)

        return fused_norm


def variables_of(match: Match) -> dict[str, Node]:
    """The options, and the factor, that the graph computes anew for each call."""
    numbers = {**match.options._asdict(), "factor": match.factor}
    return {name: value.node for name, value in numbers.items() if isinstance(value, Variable)}


def examples_of(match: Match) -> dict[str, Tensor]:
    return {name: example(node) for name, node in match.operands.items()}


def call_for(match: Match, serves_other_sizes: bool = False) -> Call:
    """`serves_other_sizes`: than those of the examples, even where these are plain numbers."""
    family, options, examples = match.family, match.options, examples_of(match)
    per_feature = [name for name in examples if family.table[name].extent is Extent.FEATURES]
    flattened = [name for name in per_feature if examples[name].dim() > len(match.axes)]
    flattened += ["prelu"] if "prelu" in examples and examples["prelu"].dim() == 1 and match.is_channelwise else []
    if match.h is not None and sum_dtype(family, options, examples) != example(match.h).dtype:
        options = options._replace(sum_dtype=example(match.h).dtype)
    if output_dtype(family, options, examples) != example(match.y).dtype:
        options = options._replace(out_dtype=example(match.y).dtype)
    options = options._make(float(value) if isinstance(value, Variable) else value for value in options)
    follows_input = isinstance(options, Rowwise) and (
        (serves_other_sizes and not match.has_given_shape)
        or any(type(size) is not int for size in options.normalized_shape)
    )
    order, restore = match.order, restorer_for(match)
    return Call(family, options, match.rule, order, float(match.factor), tuple(flattened), restore, follows_input)
