"""Reading a node of a graph, however the model's author spelled the operation."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normkit import internals
from normkit.spec.operands import PLAIN_TYPES

_IN_PLACE_OPERATORS = {
    f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
} | {"ilshift", "irshift", "setitem"}
_SYNONYMS = {
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "ipow": "pow",
    "subtract": "sub",
    "multiply": "mul",
    "linalg_vector_norm": "norm",
    "linalg_norm": "norm",
    "clip": "clamp",
    **dict.fromkeys(("truediv", "itruediv", "divide", "true_divide"), "div"),
}
_KEYWORD_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_WITH_INPLACE_FLAG = {"hardtanh": 3, "threshold": 3, "rrelu": 4, "leaky_relu": 2, "elu": 2, "celu": 2}  # its position
_WITH_INPLACE_FLAG |= dict.fromkeys(("relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid"), 1)
_WITH_INPLACE_FLAG |= dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), 3)
_WITH_INPLACE_FLAG |= dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), 3)

RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
PERMUTATIONS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes"}


def _spelling(node: object) -> str:
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        return str(node.target)
    is_known = node.op == "call_function" and getattr(node.target, "__module__", None) in internals.OPERATOR_MODULES
    return getattr(node.target, "__name__", "") if is_known else ""


def name_of(node: object) -> str:
    """The same for a function, a method and an operator, in place or not. Empty for what is not torch's or Python's."""
    name = _spelling(node).strip("_")
    return _SYNONYMS.get(name, name)


def is_in_place(node: Node) -> bool:
    """Whether it writes into its first argument."""
    spelling = _spelling(node)
    if spelling.strip("_") in _IN_PLACE_OPERATORS or node.kwargs.get("inplace"):
        return True
    position = _WITH_INPLACE_FLAG.get(spelling)
    if position is not None and len(node.args) > position:
        return bool(node.args[position])
    return spelling.endswith("_") and not spelling.endswith("__") and spelling not in ("and_", "or_", "not_", "is_")


def arguments(node: Node, *required: str, **optional: Any) -> dict[str, Any] | None:
    """By name. None if it has any that are not listed, such as `out` or `alpha`."""
    names = [*required, *optional]
    keywords = {_KEYWORD_SYNONYMS.get(name, name): value for name, value in node.kwargs.items()}
    given = dict(zip(names, node.args, strict=False)) | keywords
    fits = len(node.args) <= len(names) and set(required) <= set(given) <= set(names)
    return optional | given if fits else None


def unary(node: Any, *names: str) -> Any:
    """The only argument, if it is one of these operations."""
    return node.args[0] if name_of(node) in names and len(node.args) == 1 and not node.kwargs else None


def binary(node: Any, name: str) -> tuple[Any, Any]:
    """The two arguments if it is this operation, or else two Nones."""
    return tuple(node.args) if name_of(node) == name and len(node.args) == 2 and not node.kwargs else (None, None)


def either_way(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """The arguments of a sum or a product, in both orders."""
    first, second = binary(node, name)
    if first is not None:
        yield first, second
        yield second, first


def example(node: object) -> Any:
    """What stood for its result during tracing."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: object) -> bool:
    """Whether it gives a plain, dense tensor whose sizes do not depend on data."""
    value = example(node)
    is_plain = type(value) in (*PLAIN_TYPES, *internals.FAKE_TYPES) and value.layout == torch.strided
    return is_plain and not value.is_nested and (type(value) in PLAIN_TYPES or not _depends_on_data(value))


def _depends_on_data(value: Any) -> bool:
    # Only Dynamo's graphs come here. For the others, importing SymPy would take longer than all the rest.
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return has_free_unbacked_symbols(value)


def has_shape_of(node: object, other: Node) -> bool:
    return (
        is_tensor(node) and example(node).dim() == example(other).dim() and example(node).shape == example(other).shape
    )


def number(node: object) -> Any:
    """Its value, or None. A symbolic one becomes a constant, and Dynamo compiles again if it ever changes."""
    value = example(node)
    if isinstance(value, (torch.SymInt, torch.SymFloat)) and not _depends_on_data(value):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value if type(value) in (int, float) else None


class Variable(float):
    """A number that may change from call to call, with the value that it had while tracing."""

    node: Node


def real(node: Any) -> Any:
    """As `number`, for one that a kernel reads at each call, so that one graph serves all its values."""
    value = example(node)
    if not isinstance(value, (torch.SymInt, torch.SymFloat)) or value.node.hint is None:
        return number(node)
    variable = Variable(float(value.node.hint))  # type: ignore[arg-type]
    variable.node = node
    return variable


def cast_source(node: Any) -> Any:
    """The tensor whose dtype it sets, if that is all that it does."""
    if name_of(node) not in CASTS or not node.args or "memory_format" in node.kwargs:
        return None
    source = node.args[0]
    return source if is_tensor(node) and is_tensor(source) and example(node).device == example(source).device else None


def before_widening(node: Any) -> tuple[Any, list[Node]]:
    """The half-precision tensor that it is a float32 copy of, with the cast. Any other node comes back as it is."""
    source = cast_source(node)
    is_half = source is not None and example(source).dtype in (torch.float16, torch.bfloat16)
    return (source, [node]) if is_half and example(node).dtype == torch.float32 else (node, [])


def asks_for_sizes(node: Node) -> bool:
    return name_of(node) in ("size", "dim", "numel")


def adds_only_axes(node: Node) -> bool:
    """Whether it indexes a tensor as `weight[:, None, None]` does, and so leaves out nothing at any size."""
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    return all(part is None or part is ... or (isinstance(part, slice) and part == slice(None)) for part in index)


def readers(node: Node) -> list[Node]:
    """The users of its values."""
    return [user for user in node.users if not asks_for_sizes(user)]


def behind(node: Any, names: Collection[str]) -> Any:
    """What it was made from by a chain of these operations."""
    while name_of(node) in names and node.args:
        node = node.args[0]
    return node


def tensors_of(node: Node) -> list[Tensor]:
    return [leaf for leaf in internals.tree_leaves(example(node)) if isinstance(leaf, Tensor)]
