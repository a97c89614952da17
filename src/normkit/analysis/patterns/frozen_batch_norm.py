"""Batch Norm on fixed statistics, written by hand.

Detectors write x·a + b, with a = weight/√(var + eps) and b = bias − mean·a. Others write (x − mean)/√(var + eps).
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from normkit.analysis.graph.buffers import is_buffer
from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import RESHAPES, adds_only_axes, binary, either_way, example, is_tensor, name_of
from normkit.analysis.patterns.affine import is_per_feature
from normkit.analysis.patterns.handwritten import root_of, steps_from, without_eps
from normkit.spec.families import CHANNELWISE
from normkit.spec.options import Channelwise


def _unshaped(node: Any) -> Any:
    """A vector, without the axes of size 1 that make it broadcast."""
    is_reshaped = name_of(node) in RESHAPES | {"getitem"} and node.args and is_tensor(node.args[0])
    is_whole = is_reshaped and (name_of(node) != "getitem" or adds_only_axes(node))
    return _unshaped(node.args[0]) if is_whole else node


def _factors(a: Node) -> Iterator[tuple[Any, Any]]:
    """The weight, and var + eps."""
    weight, root = binary(a, "div")
    yield weight, root_of(root, False)
    yield from ((weight, root_of(inverse, True)) for weight, inverse in either_way(a, "mul"))


def _centred(node: Node) -> Iterator[Match]:
    numerator, denominator = binary(node, "div")
    for centred, spread, is_inverse in [
        (numerator, denominator, False),
        *[(*two, True) for two in either_way(node, "mul")],
    ]:
        (x, mean), (variance, eps) = binary(centred, "sub"), without_eps(root_of(_unshaped(spread), is_inverse))
        tables = {"mean": _unshaped(mean), "variance": _unshaped(variance)}
        if is_tensor(x) and example(x).dim() > 1 and all(map(is_buffer, tables.values())):
            found = Match(CHANNELWISE, Channelwise(False, eps=eps, fixed=True), {"x": x}, node, frozenset([node]))
            if is_per_feature(mean, found) and is_per_feature(spread, found):
                yield found.skipping(*steps_from({x, *tables.values()}, node)).taking([], tables)


def match(node: Node) -> Iterator[Match]:
    yield from _centred(node)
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
