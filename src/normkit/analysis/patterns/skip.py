"""norm(x) + skip."""

from collections.abc import Iterator

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import has_shape_of
from normkit.analysis.patterns.affine import is_per_feature


def match(norm: Match) -> Iterator[Match]:
    for node, other in norm.following("add"):
        # On a single token a bias has the shape of x too, and leaves room for more.
        is_bias = norm.has_room_for("bias") and is_per_feature(other, norm)
        if norm.has_room_for("skip") and has_shape_of(other, norm.x) and not is_bias:
            yield norm.ending_at(node).taking([], {"skip": other})
