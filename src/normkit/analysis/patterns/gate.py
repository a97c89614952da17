"""norm(x)·act(gate), and norm(x·act(gate))."""

from collections.abc import Iterator
from typing import Any

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import arguments, either_way, has_shape_of, name_of


def _gated(norm: Match, factor: Any, **options: bool) -> Iterator[Match]:
    given = arguments(factor, "input", inplace=False) if name_of(factor) in ("silu", "sigmoid") else None
    if given is not None and has_shape_of(factor, norm.x):
        yield norm.skipping(factor).taking([], {"gate": given["input"]}, gate_act=name_of(factor), **options)


def _can_take_one(norm: Match) -> bool:
    return norm.family.by_rows and "gate" not in norm.operands


def after(norm: Match) -> Iterator[Match]:
    for node, factor in norm.following("mul") if _can_take_one(norm) and norm.has_room_for("gate") else ():
        yield from _gated(norm.ending_at(node), factor, gate_first=False)
        if has_shape_of(factor, norm.x) and not norm.has_room_for("scale"):  # as a scale it leaves room for more
            yield norm.ending_at(node).taking([], {"gate": factor}, gate_act="identity", gate_first=False)


def before(norm: Match) -> Iterator[Match]:
    if _can_take_one(norm) and norm.operands.keys().isdisjoint(("residual", "branch_scale")):
        for x, factor in either_way(norm.x, "mul"):
            if has_shape_of(x, norm.x):
                yield from _gated(norm.skipping(norm.x).taking([], {"x": x}), factor, gate_first=True)
