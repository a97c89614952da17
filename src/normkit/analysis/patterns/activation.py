"""act(norm(x)), also where the axes are moved back in between."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import (
    PERMUTATIONS,
    RESHAPES,
    arguments,
    either_way,
    example,
    is_in_place,
    is_tensor,
    name_of,
    number,
    readers,
    real,
    unary,
)
from normkit.spec.families import CHANNELWISE

_VIEWS = RESHAPES | PERMUTATIONS | {"contiguous"}


def options_of(node: Node) -> dict[str, Any] | None:
    """Those of a call that applies this step's activation, if it is one that the kernels have."""
    name = name_of(node)
    if name in ("relu", "relu6", "silu", "hardswish") and arguments(node, "input", inplace=False):
        return {"act": name}
    if name == "gelu" and (given := arguments(node, "input", approximate="none")):
        return {"act": "gelu_tanh" if given["approximate"] == "tanh" else "gelu"}
    if name == "leaky_relu" and (given := arguments(node, "input", negative_slope=0.01, inplace=False)):
        return {"act": name, "negative_slope": real(given["negative_slope"])}
    if name == "hardtanh" and (given := arguments(node, "input", min_val=-1, max_val=1, inplace=False)):
        return {"act": "relu6"} if (number(given["min_val"]), number(given["max_val"])) == (0, 6) else None
    return None


def _beyond_views(norm: Match) -> Iterator[Match]:
    view = norm.y
    while len(readers(view)) == 1 and is_tensor(node := readers(view)[0]) and node.args[:1] == (view,):
        if example(node).dtype != example(view).dtype:
            return
        if name_of(node) not in _VIEWS:
            options = options_of(node)
            if options is not None and view is not norm.y and example(node).stride() == example(view).stride():
                yield dataclasses.replace(norm.taking([], **options), far_activation=node)
            return
        view = node


def match(norm: Match) -> Iterator[Match]:
    if not norm.has_room_for("act"):
        return
    for node in readers(norm.y):
        if options := options_of(node):
            yield norm.activated_by(node, **options)
        for own, sigmoid in either_way(node, "mul"):
            if own is norm.y and unary(sigmoid, "sigmoid") is norm.y and not is_in_place(sigmoid):
                yield norm.skipping(sigmoid).activated_by(node, act="silu")
        given = arguments(node, "input", "weight") if name_of(node) == "prelu" and norm.family is CHANNELWISE else None
        if given is not None and given["input"] is norm.y:
            yield norm.taking([], {"prelu": given["weight"]}).activated_by(node, act="leaky_relu")
    yield from _beyond_views(norm)
