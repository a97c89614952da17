"""Which nodes share memory, and which change it or the state that others run in."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from normkit import internals
from normkit.analysis.graph.buffers import counter_of
from normkit.analysis.graph.nodes import example, is_in_place, name_of, tensors_of

# Whether these copy depends on strides and flags, about which tracing can be wrong.
_MAY_NOT_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
# After one of these, the example no longer shows what the tensor was like before.
_CHANGE_METADATA = {"t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided", "resize"}
_CHANGE_METADATA |= {"resize_as", "set", "detach", "requires_grad"}
_HARMLESS = {"log_api_usage_once", "assert", "assert_async", "check", "setitem"}  # though they return nothing


def _nodes_in(arguments: Any) -> list[Node]:
    return [leaf for leaf in internals.tree_leaves(arguments) if isinstance(leaf, Node)]


def _is_ours(node: Node) -> bool:
    names = str(node.target), getattr(node.target, "__module__", None) or ""  # an operator, or a function
    return node.op == "call_function" and any(name.startswith("normkit.") for name in names)


def is_opaque(node: Node) -> bool:
    """A call of something other than torch's, Python's or normkit's own operations."""
    return node.op.startswith("call") and not name_of(node) and not _is_ours(node)


def is_barrier(node: Node) -> bool:
    """Whether it is there for an unknown effect, such as entering autocast or turning gradients off."""
    is_known = name_of(node) in _HARMLESS or _is_ours(node)
    return node.op.startswith("call") and example(node) is None and not is_known


def _running_statistics(node: Node) -> list[Node]:
    """What it may update, which torch's operators do without counting a new version."""
    if node.target is torch.ops.normkit.update_running:
        return _nodes_in(node.args[1:5])
    if (counter := counter_of(node)) is not None:
        return [counter]
    if "batch_norm" not in name_of(node) and name_of(node) != "instance_norm":
        return []
    return [source for source in node.all_input_nodes[1:] if not isinstance(example(source), nn.Parameter)]


class Effects:
    """Errs on the side of sharing and of writing."""

    def __init__(self, graph: Graph) -> None:
        self._merged: dict[Hashable, Hashable] = {}
        self._holders: dict[Hashable, list[Node]] = collections.defaultdict(list)
        self._writers: dict[Hashable, list[Node]] = collections.defaultdict(list)
        self._reshaped: set[Hashable] = set()
        for node in graph.nodes:
            self._find_sharing(node)
        changed = set()
        for node in graph.nodes:
            self._holders[self._memory(node)].append(node)
            if any(not tensor.is_inference() and internals.version_of(tensor) > 0 for tensor in tensors_of(node)):
                changed.add(self._memory(node))
        for node in graph.nodes:
            self._find_writes(node, changed)
        for memory in changed:
            holders = self._holders[memory]
            is_made_here = all(node.op != "placeholder" for node in holders)  # an input's version may be older
            if is_made_here and not self._writers[memory]:  # changed by something that does not look as if it writes
                self._writers[memory] = [user for node in holders for user in node.users]

    def _memory(self, key: Hashable) -> Hashable:
        while key in self._merged:
            self._merged[key] = self._merged.get(self._merged[key], self._merged[key])
            key = self._merged[key]
        return key

    def _share(self, first: Hashable, second: Hashable) -> None:
        first, second = self._memory(first), self._memory(second)
        if first != second:
            self._merged[first] = second
            self._holders[second] += self._holders.pop(first, [])
            self._writers[second] += self._writers.pop(first, [])

    def _find_sharing(self, node: Node) -> None:
        for tensor in tensors_of(node):
            if internals.has_storage(tensor):
                self._share(node, internals.storage_key(tensor))
        if name_of(node) in _MAY_NOT_COPY or "dropout" in name_of(node) or is_in_place(node):
            for source in _nodes_in(node.args[:1]):
                self._share(node, source)
        is_argument = node.op == "placeholder" and tensors_of(node) and not isinstance(example(node), nn.Parameter)
        if is_argument and not any(node in _running_statistics(user) for user in node.users):
            # A later call may pass views of one tensor, and Dynamo would not compile again.
            self._share(node, tensors_of(node)[0].dtype)

    def _find_writes(self, node: Node, changed: set[Hashable]) -> None:
        written = _running_statistics(node) + _nodes_in(node.kwargs.get("out"))
        if is_in_place(node):
            written += _nodes_in(node.args[:1]) or node.all_input_nodes
        elif is_barrier(node) or internals.is_mutating_operator(node.target):
            written += node.all_input_nodes
        elif is_opaque(node):
            written += [source for source in node.all_input_nodes if self._memory(source) in changed]
        self.note_writes(node, written)
        if is_in_place(node) and name_of(node) in _CHANGE_METADATA:
            self._reshaped.update(map(self._memory, written))

    def note_writes(self, writer: Node, written: Iterable[Node]) -> None:
        for node in written:
            self._writers[self._memory(node)].append(writer)

    def note_replacement(self, old: Node, new: Node) -> None:
        self._share(new, old)
        self._holders[self._memory(new)].append(new)

    def aliases(self, node: Node) -> list[Node]:
        """The nodes whose results may share its memory, itself included."""
        return [other for other in self._holders[self._memory(node)] if not internals.is_erased(other)]

    def writers(self, node: Node) -> list[Node]:
        """The nodes that may write into its memory."""
        return [other for other in self._writers[self._memory(node)] if not internals.is_erased(other)]

    def has_true_example(self, node: Node) -> bool:
        return self._memory(node) not in self._reshaped
