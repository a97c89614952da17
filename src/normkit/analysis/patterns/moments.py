"""The variance or mean square in a norm that no kernel computes whole, such as EvoNorm. The rest stays as it is."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normkit.analysis.graph.nodes import CASTS, PERMUTATIONS, RESHAPES, arguments, behind, example, name_of
from normkit.analysis.patterns.handwritten import dims_of, square_of
from normkit.ops.pooled import plane_moments

SAME_VALUES = CASTS | RESHAPES | PERMUTATIONS | {"contiguous"}


class SecondMoment(NamedTuple):
    node: Node
    start: Node  # where its computation begins
    arguments: tuple[Any, ...]  # of `second_moment`


def second_moment(x: Tensor, dims: tuple[int, ...], keepdim: bool, correction: float | None) -> Tensor:
    """The variance of float32 values over those axes or, if `correction` is None, their mean square."""
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    moved = x.permute(*kept, *dims)
    count, mean, variance = plane_moments(moved.unsqueeze(0) if len(kept) == 1 else moved.flatten(1, len(kept) - 1))
    if correction is None:
        variance = torch.addcmul(variance, mean, mean)
    elif correction != 0:
        variance = variance * (count / (count - correction))
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    return variance.to(x.dtype).reshape(sizes)


def _goes_under_a_root(node: Node) -> bool:
    """As √(node + eps)."""
    if name_of(node) == "add" and any(name_of(user) in ("sqrt", "rsqrt") for user in node.users):
        return True
    return any(_goes_under_a_root(user) for user in node.users if name_of(user) in SAME_VALUES | {"add"})


def second_moments_of(x: Node) -> Iterator[SecondMoment]:
    """Those in its graph that are taken in float32."""
    for node in x.graph.nodes:
        if name_of(node) == "var" and (
            given := arguments(node, "input", "dim", unbiased=True, keepdim=False, correction=None)
        ):
            start, source = node, given["input"]
            correction = int(given["unbiased"]) if given["correction"] is None else given["correction"]
        elif name_of(node) == "mean" and (given := arguments(node, "input", "dim", keepdim=False)):
            start, source, correction = given["input"], square_of(given["input"]), None
        else:
            continue
        dims = dims_of(given)
        is_of_x = behind(source, SAME_VALUES) is x and example(source).dtype is torch.float32
        if is_of_x and dims and len(dims) < example(source).dim() and _goes_under_a_root(node):
            yield SecondMoment(node, start, (source, dims, given["keepdim"], correction))


def replace(graph: Graph, moment: SecondMoment) -> None:
    with graph.inserting_before(moment.start):
        moment.node.replace_all_uses_with(graph.call_function(second_moment, moment.arguments))
    for node in dict.fromkeys((moment.node, moment.start)):
        if not node.users:
            graph.erase_node(node)
