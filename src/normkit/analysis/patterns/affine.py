"""Products and sums after a norm: a constant factor, a weight and a bias written by hand, and modulation."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import (
    Variable,
    arguments,
    binary,
    either_way,
    example,
    is_tensor,
    name_of,
    readers,
    real,
)
from normkit.ops.modulation import aligned_shape


def is_per_feature(node: Any, norm: Match) -> bool:
    """Whether it broadcasts against x as a weight does."""
    x = example(norm.x)
    shape = aligned_shape(example(node), x) if is_tensor(node) else None
    if shape is None or example(node).dim() == 0 or (len(norm.axes) > 1 and example(node).dim() != len(norm.axes)):
        return False
    return all(size == (x.shape[axis] if axis in norm.axes else 1) for axis, size in enumerate(shape))


def _is_literal(value: Any, expected: int) -> bool:
    return type(value) in (int, float) and value == expected


def _is_modulation(node: Any, norm: Match) -> bool:
    return is_tensor(node) and aligned_shape(example(node), example(norm.x)) is not None


def _weighted(norm: Match, node: Node, weight: Node) -> Iterator[Match]:
    found, dtype = norm.ending_at(node), example(norm.y).dtype
    if not norm.is_channelwise:
        if dtype != torch.float32 and _has_no_factor(norm):  # Llama rounds before its weight, and so will the kernel
            found = dataclasses.replace(found.taking([], round_to=dtype), unrounded=norm.unrounded)
        for one, offset in either_way(weight, "add"):  # Gemma's 1 + w. In half precision that sum would be rounded
            if (
                _is_literal(one, 1)
                and is_tensor(offset)
                and example(weight).dtype == torch.float32
                and _has_no_factor(norm)
            ):
                yield found.taking([weight], {"weight": offset}, unit_offset=True)
    yield found.taking([], {"weight": weight})


def _by_number(norm: Match, node: Node, factor: float) -> Iterator[Match]:
    joins_weight = not norm.is_channelwise and norm.has_room_for("bias") and not norm.options.unit_offset
    if isinstance(factor, Variable) or isinstance(norm.factor, Variable):  # the call takes one, as it is
        yield from [dataclasses.replace(norm.ending_at(node), factor=factor)] * (joins_weight and _has_no_factor(norm))
    elif factor == 1 or (joins_weight and math.isfinite(factor)):
        yield dataclasses.replace(norm.ending_at(node), factor=norm.factor * factor)


def _has_no_factor(norm: Match) -> bool:
    return _is_literal(norm.factor, 1)


def product(norm: Match) -> Iterator[Match]:
    for node in readers(norm.y):
        numerator, denominator = binary(node, "div")
        if numerator is norm.y and type(denominator) in (int, float) and denominator != 0:
            yield from _by_number(norm, node, 1 / denominator)
    for node, other in norm.following("mul"):
        if (factor := real(other)) is not None:
            yield from _by_number(norm, node, factor)
        if norm.has_room_for("weight") and is_per_feature(other, norm):
            yield from _weighted(norm, node, other)
        if norm.has_room_for("scale") and _is_modulation(other, norm):
            yield norm.ending_at(node).taking([], {"scale": other})


def addition(norm: Match) -> Iterator[Match]:
    for node, other in norm.following("add"):
        if _is_literal(other, 0):
            yield norm.ending_at(node)
        if norm.has_room_for("bias") and is_per_feature(other, norm):
            yield norm.ending_at(node).taking([], {"bias": other})
        if norm.has_room_for("shift") and _is_modulation(other, norm):
            yield norm.ending_at(node).taking([], {"shift": other})
    for node in readers(norm.y) if norm.has_room_for("weight") else ():
        given = arguments(node, "input", "tensor1", "tensor2") if name_of(node) == "addcmul" else None
        if given is not None and example(norm.y).dtype == torch.float32 and is_per_feature(given["input"], norm):
            weight = given["tensor2" if given["tensor1"] is norm.y else "tensor1"]
            if is_per_feature(weight, norm):
                yield norm.ending_at(node).taking([], {"weight": weight, "bias": given["input"]})


def floor(norm: Match) -> Iterator[Match]:
    """The learned threshold of Filter Response Norm."""
    for node, other in norm.following("maximum") if norm.rule is not None and norm.has_room_for("floor") else ():
        if is_per_feature(other, norm) and example(node).dtype == example(norm.y).dtype == torch.float32:
            yield norm.ending_at(node).taking([], {"floor": other})


def _only_reader(node: Node) -> Any:
    return readers(node)[0] if len(readers(node)) == 1 else None


def between_permutations(norm: Match) -> Iterator[Match]:
    """(weight·y.transpose(1, −1) + bias).transpose(1, −1), as models of speech write it."""
    moved = _only_reader(norm.y)
    if name_of(moved) != "transpose" or len(moved.args) != 3 or not norm.has_room_for("weight") or len(norm.axes) > 1:
        return
    rank, steps, operands = example(norm.x).dim(), [moved], {}
    if {axis % rank for axis in moved.args[1:] if type(axis) is int} != {norm.axes[0], rank - 1}:
        return
    for name, operation in (("weight", "mul"), ("bias", "add")):
        for own, vector in either_way(step := _only_reader(steps[-1]), operation):
            if own is steps[-1] and is_tensor(vector) and example(vector).shape == example(moved).shape[-1:]:
                operands[name] = vector
                steps.append(step)
                break
    back = _only_reader(steps[-1])
    if operands and name_of(back) == "transpose" and back.args[1:] == moved.args[1:]:
        yield norm.ending_at(back).skipping(*steps).taking([], operands)
