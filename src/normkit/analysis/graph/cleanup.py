"""Taking out of a graph what would hide a pattern, and changes nothing."""

from torch.fx import Graph, Node

from normkit import internals
from normkit.analysis.graph.nodes import (
    arguments,
    asks_for_sizes,
    cast_source,
    example,
    is_in_place,
    name_of,
    tensors_of,
)

_RETURN_THEIR_ARGUMENT = {"add", "sub", "mul", "div", "relu", "relu6", "hardtanh", "leaky_relu", "silu", "hardswish"}


def _returns_its_input(node: Node) -> bool:
    if name_of(node) in ("dropout", "dropout1d", "dropout2d", "dropout3d") and node.op == "call_function":
        given = arguments(node, "input", p=0.5, training=True, inplace=False)
        return given is not None and len(node.args) > 0 and (given["training"] is False or given["p"] == 0)
    source = cast_source(node)
    if source is None or example(source).dtype != example(node).dtype:
        return False
    return internals.storage_key(example(source)) == internals.storage_key(example(node))


def _is_unused_question(node: Node) -> bool:
    """Checks of shapes leave these behind."""
    is_about_sizes = not tensors_of(node) and not any(map(tensors_of, node.all_input_nodes))
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator" and is_about_sizes
    is_pure = is_arithmetic or asks_for_sizes(node) or name_of(node) in ("getitem", "stride", "is_contiguous")
    return is_pure and not node.users


def remove_clutter(graph: Graph) -> None:
    for node in graph.nodes:
        if _returns_its_input(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif is_in_place(node) and name_of(node) in _RETURN_THEIR_ARGUMENT and node.args and tensors_of(node.args[0]):
            # After `y.relu_()`, later nodes still name y. They are users of the ReLU.
            for user in [user for user in node.args[0].users if user > node]:
                user.replace_input_with(node.args[0], node)
    for node in reversed(graph.nodes):
        if _is_unused_question(node):
            graph.erase_node(node)
