"""torch's own functions, which its layers call."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from normkit.compile.buffers import counting_step, is_buffer
from normkit.compile.match import Match, along_axes
from normkit.compile.nodes import arguments, example, is_tensor, number
from normkit.ops.calls import machine_epsilon
from normkit.spec.families import CHANNELWISE
from normkit.spec.options import Channelwise

_AFFINE = {"weight": None, "bias": None}


def _present(given: dict[str, Any], **names: str) -> dict[str, Node]:
    """The tensors among the arguments, under the operands' names."""
    names = {"x": "input", "weight": "weight", "bias": "bias", **names}
    return {name: given[theirs] for name, theirs in names.items() if given.get(theirs) is not None}


def _rows(node: Node, given: dict[str, Any]) -> Match | None:
    is_centred = "bias" in given
    eps = machine_epsilon(example(given["input"])) if given["eps"] is None else number(given["eps"])
    shape = example(given["normalized_shape"])
    rank = len(shape) if isinstance(shape, (tuple, list)) else 1
    found = along_axes(given["input"], node, range(-rank, 0), "std" if is_centred else "rms", eps)
    return found and found.taking([], _present(given))


def _unit_length(node: Node, given: dict[str, Any]) -> Match | None:
    if number(given["p"]) != 2 or type(given["dim"]) is not int:
        return None
    return along_axes(given["input"], node, [given["dim"]], "clamped_length", number(given["eps"]))


def _groups(node: Node, given: dict[str, Any]) -> Match:
    options = Channelwise(True, eps=number(given["eps"]), groups=number(given["num_groups"]))
    return Match(CHANNELWISE, options, _present(given), node, frozenset([node]))


def _planes(node: Node, given: dict[str, Any]) -> Match | None:
    per_sample, eps, momentum = "use_input_stats" in given, number(given["eps"]), given["momentum"]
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
    if not per_sample and is_buffer(given["running_mean"]):
        # The call may skip its update, so it must do the layer's counting too, or a cumulative average would go wrong.
        if (step := counting_step(node, given["running_mean"])) is None:
            return None
        found = dataclasses.replace(found.taking([], {"num_batches_tracked": step.all_input_nodes[0]}), counting=step)
    if isinstance(momentum, Node):
        return dataclasses.replace(found, momentum=momentum)
    return None if momentum is None else found.taking([], momentum=float(momentum))


_RUNNING = "running_mean", "running_var"
_FUNCTIONS: dict[object, tuple[Any, tuple[str, ...], dict[str, Any]]] = {
    **dict.fromkeys(
        (F.layer_norm, torch.layer_norm),
        (_rows, ("normalized_shape",), {**_AFFINE, "eps": 1e-5, "cudnn_enable": True}),
    ),
    **dict.fromkeys((F.rms_norm, torch.rms_norm), (_rows, ("normalized_shape",), {"weight": None, "eps": None})),
    **dict.fromkeys(
        (F.group_norm, torch.group_norm), (_groups, ("num_groups",), {**_AFFINE, "eps": 1e-5, "cudnn_enabled": True})
    ),
    F.normalize: (_unit_length, (), {"p": 2, "dim": 1, "eps": 1e-12}),
    F.batch_norm: (_planes, _RUNNING, {**_AFFINE, "training": False, "momentum": 0.1, "eps": 1e-5}),
    F.instance_norm: (
        _planes,
        (),
        {**dict.fromkeys(_RUNNING), **_AFFINE, "use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
    ),
}


def match(node: Node) -> Iterator[Match]:
    if node.op == "call_function" and node.target in _FUNCTIONS and is_tensor(node) and example(node).dim() > 0:
        read, required, optional = _FUNCTIONS[node.target]
        given = arguments(node, "input", *required, **optional)
        if given is not None and is_tensor(given["input"]) and (found := read(node, given)):
            yield found
