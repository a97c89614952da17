"""Global Response Norm: x + weight·x·‖x‖/(mean ‖x‖ + eps) + bias, with its terms and factors in any order."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from normkit.analysis.graph.match import Match, on_planes
from normkit.analysis.graph.nodes import binary, example, is_tensor, name_of
from normkit.analysis.patterns.affine import is_per_feature
from normkit.analysis.patterns.handwritten import length_of, reduction, steps_from, without_eps
from normkit.methods.global_response_norm import global_response
from normkit.spec.families import RULE
from normkit.spec.options import Channelwise

_MOST_STEPS = 3  # deep in a sum or a product


def _terms(node: Any, depth: int = _MOST_STEPS) -> Iterator[list[list[Any]]]:
    """The ways to read it as a sum, each term a list of factors."""
    yield [[node]]
    first, second = binary(node, "add")
    if first is not None and depth:
        yield from ([*left, *right] for left in _terms(first, depth - 1) for right in _terms(second, depth - 1))
    if name_of(node) == "addcmul" and len(node.args) == 3 and not node.kwargs and depth:
        yield from ([*left, list(node.args[1:])] for left in _terms(node.args[0], depth - 1))


def _factors(nodes: list[Any], x: Node) -> tuple[list[Any], list[Any]]:
    """Those above the line, and those below it. x itself is not taken apart."""
    above: list[Any] = []
    below, pending = above.copy(), list(nodes)
    while pending and len(above) <= _MOST_STEPS:
        node = pending.pop()
        if node is not x and binary(node, "mul")[0] is not None:
            pending += node.args
        elif node is not x and binary(node, "div")[0] is not None:
            pending.append(node.args[0])
            below.append(node.args[1])
        else:
            above.append(node)
    return above + pending, below


def _with_roles(node: Node, x: Node, bias: Any, product: list[Any]) -> Iterator[Match]:
    above, below = _factors(product, x)
    lengths = [factor for factor in above if length_of(factor)[0] is x]
    weights = [factor for factor in above if factor is not x and factor not in lengths]
    if (len(above), len(below), len(lengths), len(weights)) != (3, 1, 1, 1):
        return
    mean, eps = without_eps(below[0])
    (averaged, axes), rank = reduction(mean, "mean"), example(x).dim()
    if averaged is lengths[0] and len(axes) == 1 and sorted((0, *axes, *length_of(averaged)[1])) == [*range(rank)]:
        found = on_planes(x, node, axes[0], RULE, Channelwise(True, eps=eps), rule=global_response)
        if is_per_feature(weights[0], found) and is_per_feature(bias, found):
            steps = [step for step in steps_from({x, weights[0], bias}, node) if step is not node]
            yield found.skipping(*steps).taking([], {"weight": weights[0], "bias": bias})


def match(node: Node) -> Iterator[Match]:
    if name_of(node) not in ("add", "addcmul") or not is_tensor(node) or example(node).dim() < 3:
        return
    for terms in (terms for terms in _terms(node) if len(terms) == 3):
        for x, bias, product in itertools.permutations(terms):
            if len(x) == len(bias) == 1 and is_tensor(x[0]):
                yield from _with_roles(node, x[0], bias[0], product)
