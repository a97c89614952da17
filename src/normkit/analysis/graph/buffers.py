"""The buffers of layers among a graph's arguments, and the step in which torch's Batch Norm counts a batch."""

from typing import Any

from torch.fx import Node

from normkit.analysis.graph.nodes import is_in_place, is_tensor, name_of

_COUNTER = "num_batches_tracked"


def _origin(node: Node) -> Node:
    """The graph's argument behind a buffer that may have been sliced, or changed in place."""
    while name_of(node) == "getitem" or is_in_place(node):
        node = node.all_input_nodes[0]
    return node


def is_buffer(node: Any) -> bool:
    """Dynamo names an argument after the path to it. normkit's count of skipped updates is a buffer in all but name."""
    return is_tensor(node) and any(part in _origin(node).name for part in ("_buffers_", "skipped_updates"))


def counter_of(node: Node) -> Node | None:
    """The count of batches, if this step adds 1 to it."""
    is_step = name_of(node) == "add" and is_in_place(node) and node.args[1:] == (1,) and not node.kwargs
    return _origin(node) if is_step and _COUNTER in _origin(node).name else None


def counting_step(call: Node, running_mean: Node) -> Node | None:
    """The step that counted this call, unless something has read the count since, as `momentum=None` does."""
    name, step = _origin(running_mean).name.replace("running_mean", _COUNTER), call.prev
    while step.op != "root" and not (running_mean in step.all_input_nodes and name_of(step) == "batch_norm"):
        if (counter := counter_of(step)) is not None and counter.name == name:
            return None if any(user < call for user in step.users) else step
        step = step.prev
    return None
