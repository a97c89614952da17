"""Batch Norm on fixed statistics as detectors write it: x·a + b, with a = weight/√(var + eps) and b = bias − mean·a."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from normkit.compile.match import Match
from normkit.compile.nodes import RESHAPES, binary, either_way, example, is_tensor, name_of
from normkit.compile.patterns.affine import is_per_feature
from normkit.compile.patterns.handwritten import root_of, steps_from, without_eps
from normkit.spec.families import CHANNELWISE
from normkit.spec.options import Channelwise


def _unshaped(node: Any) -> Any:
    return _unshaped(node.args[0]) if name_of(node) in RESHAPES and node.args else node


def _factors(a: Node) -> Iterator[tuple[Any, Any]]:
    """The weight, and var + eps."""
    weight, root = binary(a, "div")
    yield weight, root_of(root, False)
    yield from ((weight, root_of(inverse, True)) for weight, inverse in either_way(a, "mul"))


def match(node: Node) -> Iterator[Match]:
    for product, b in either_way(node, "add"):
        bias, offset = binary(_unshaped(b), "sub")
        for x, a in either_way(product, "mul"):
            means = [mean for mean, factor in either_way(offset, "mul") if _unshaped(factor) is _unshaped(a)]
            for weight, radicand in _factors(_unshaped(a)) if means and is_tensor(x) and example(x).dim() > 1 else ():
                variance, eps = without_eps(radicand)
                tables = {"weight": weight, "bias": bias, "mean": means[0], "variance": variance}
                if not all(
                    is_tensor(table) and example(table).shape == example(offset).shape for table in tables.values()
                ):
                    continue
                operands = {"x": x} | {name: _unshaped(table) for name, table in tables.items()}
                found = Match(CHANNELWISE, Channelwise(False, eps=eps, fixed=True), operands, node, frozenset([node]))
                if is_per_feature(a, found) and is_per_feature(b, found):
                    yield found.skipping(*steps_from(set(operands.values()), node))
