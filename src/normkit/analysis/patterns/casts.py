"""Casts around a norm. The kernels read any dtype, compute in float32, and write any dtype."""

from collections.abc import Iterator

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import before_widening, cast_source, readers


def after(norm: Match) -> Iterator[Match]:
    for node in readers(norm.y):
        if cast_source(node) is norm.y:
            yield norm.ending_at(node)


def before(norm: Match) -> Iterator[Match]:
    for name in ("x", "weight", "bias", "gate"):
        source, casts = before_widening(norm.operands.get(name))
        if casts:
            yield norm.taking(casts, {name: source})
