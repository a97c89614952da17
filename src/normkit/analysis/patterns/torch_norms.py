"""torch's own functions, which its layers call."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from normkit.analysis.functions import TORCH_NORMS
from normkit.analysis.graph.buffers import counter_of, counting_step, is_buffer
from normkit.analysis.graph.match import Match, along_axes
from normkit.analysis.graph.nodes import arguments, example, is_tensor, number, real
from normkit.ops.calls import machine_epsilon
from normkit.spec.families import CHANNELWISE
from normkit.spec.options import Channelwise


def _present(given: dict[str, Any], **names: str) -> dict[str, Node]:
    """The tensors among the arguments, under the operands' names."""
    names = {"x": "input", "weight": "weight", "bias": "bias", **names}
    return {name: given[theirs] for name, theirs in names.items() if given.get(theirs) is not None}


def _rows(node: Node, given: dict[str, Any]) -> Match | None:
    is_centred = "bias" in given
    eps = machine_epsilon(example(given["input"])) if given["eps"] is None else real(given["eps"])
    shape = example(given["normalized_shape"])
    rank = len(shape) if isinstance(shape, (tuple, list)) else 1
    found = along_axes(given["input"], node, range(-rank, 0), "std" if is_centred else "rms", eps)
    return found and dataclasses.replace(found.taking([], _present(given)), has_given_shape=True)


def _unit_length(node: Node, given: dict[str, Any]) -> Match | None:
    if number(given["p"]) != 2 or type(given["dim"]) is not int:
        return None
    found = along_axes(given["input"], node, [given["dim"]], "clamped_length", real(given["eps"]))
    return found and dataclasses.replace(found, unrounded=frozenset([example(node).dtype]))  # torch rounds the length


def _groups(node: Node, given: dict[str, Any]) -> Match:
    options = Channelwise(True, eps=real(given["eps"]), groups=number(given["num_groups"]))
    return Match(CHANNELWISE, options, _present(given), node, frozenset([node]))


def _planes(node: Node, given: dict[str, Any]) -> Match | None:
    per_sample, eps, momentum = "use_input_stats" in given, real(given["eps"]), given["momentum"]
    training = given["use_input_stats" if per_sample else "training"]
    if type(training) is not bool or (given["running_mean"] is None) != (given["running_var"] is None):
        return None
    if not training:
        operands = _present(given, mean="running_mean", variance="running_var")
        return Match(CHANNELWISE, Channelwise(False, eps=eps, fixed=True), operands, node, frozenset([node]))
    operands = _present(given, running_mean="running_mean", running_var="running_var")
    found = Match(CHANNELWISE, Channelwise(per_sample, eps=eps), operands, node, frozenset([node]))
    if given["running_mean"] is None:
        return found
    skipped = given["running_mean"].meta.get("skipped_updates")  # in a recorded graph, which holds the whole forward
    may_count = skipped is None or any(map(counter_of, node.graph.nodes))
    if not per_sample and is_buffer(given["running_mean"]) and may_count:
        # The call may skip its update, so it must do the layer's counting too, or a cumulative average would go wrong.
        if (step := counting_step(node, given["running_mean"])) is None:
            return None
        found = dataclasses.replace(found.taking([], {"num_batches_tracked": step.all_input_nodes[0]}), counting=step)
    if skipped is not None:
        found = found.taking([], {"skipped_updates": skipped})
    if momentum is None:  # there, the cumulative average
        return None if found.counting is None else found.taking([], momentum=None)
    return None if real(momentum) is None else found.taking([], momentum=real(momentum))


_READERS = {"batch": _planes, "instance": _planes, "group": _groups, "layer": _rows, "rms": _rows}


def match(node: Node) -> Iterator[Match]:
    if node.op != "call_function" or not is_tensor(node) or example(node).dim() == 0:
        return
    if node.target is F.normalize:
        read, given = _unit_length, arguments(node, "input", p=2, dim=1, eps=1e-12, out=None)
    elif (norm := TORCH_NORMS.get(node.target)) is not None:
        read, given = _READERS[norm.method], norm.bind(node.args, node.kwargs)
    else:
        return
    if given is not None and is_tensor(given["input"]) and given.get("out") is None and (found := read(node, given)):
        yield found
