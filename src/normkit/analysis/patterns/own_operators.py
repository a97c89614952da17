"""normkit's own layers, which Dynamo records as operators. As direct calls they are faster, and can fuse more."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import example, is_tensor, name_of, number, real, unary
from normkit.spec.families import CHANNEL_NORM, CHANNELWISE, ROWWISE, Family
from normkit.spec.operands import RUNNING

_FAMILIES = {getattr(torch.ops.normkit, family.name): family for family in (ROWWISE, CHANNEL_NORM, CHANNELWISE)}


def _options(family: Family, given: Any) -> Any:
    fields = dict(zip(family.options_type._fields, given, strict=True))  # type: ignore[attr-defined]
    if "normalized_shape" in fields:
        fields["normalized_shape"] = tuple(map(example, fields["normalized_shape"]))
    reals = {field.name for field in family.fields if field.kind == "real"}
    return family.options_type(
        **{name: (real if name in reals else number)(v) if isinstance(v, Node) else v for name, v in fields.items()}
    )


def _with_update(found: Match, statistics: Node) -> Match:
    """The running statistics are recorded as an operator of their own."""
    for moments in statistics.users:
        for update in moments.users if unary(moments, "detach") else ():
            if update.target is torch.ops.normkit.update_running:
                *buffers, momentum = update.args[1:-1]
                running: Any = {row.name: node for row, node in zip(RUNNING, buffers, strict=True) if node is not None}
                return found.taking([moments, update], running, momentum=real(momentum))
    return found


def match(node: Node) -> Iterator[Match]:
    family = _FAMILIES.get(node.target) if node.op == "call_function" else None
    if family is None or node.kwargs or any(name_of(user) != "getitem" for user in node.users):
        return
    results: Any = {family.outputs[user.args[1]].name: user for user in node.users}  # type: ignore[index]
    operands: Any = {row.name: arg for row, arg in zip(family.operator_inputs, node.args, strict=False) if arg}
    if "y" not in results or not is_tensor(operands["x"]):
        return
    options, rank = _options(family, node.args[-len(family.fields) :]), example(operands["x"]).dim()
    axes = tuple(range(rank - len(options.normalized_shape), rank)) if family.by_rows else (1,)
    if "residual" in operands and "h" not in results:  # it was unused, but the call gives it
        with node.graph.inserting_after(node):
            results["h"] = node.graph.call_function(results["y"].target, (node, 2))
        results["h"].meta["example_value"] = example(node)[2]
    found = Match(
        family, options, operands, results["y"], frozenset([node, *results.values()]), axes, h=results.get("h")
    )
    yield _with_update(found, results["statistics"]) if "statistics" in results else found
