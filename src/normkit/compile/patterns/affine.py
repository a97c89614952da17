"""Products and sums after a norm: a constant factor, a weight and a bias written by hand, and modulation."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from normkit.compile.match import Match
from normkit.compile.nodes import binary, either_way, example, is_tensor, number, readers
from normkit.ops.modulation import aligned_shape
from normkit.spec.families import CHANNELWISE


def is_per_feature(node: Any, norm: Match) -> bool:
    """Whether it broadcasts against x as a weight does."""
    x = example(norm.x)
    shape = aligned_shape(example(node), x) if is_tensor(node) else None
    if shape is None or example(node).dim() == 0 or (len(norm.axes) > 1 and example(node).dim() != len(norm.axes)):
        return False
    return all(size == (x.shape[axis] if axis in norm.axes else 1) for axis, size in enumerate(shape))


def _is_modulation(node: Any, norm: Match) -> bool:
    return is_tensor(node) and aligned_shape(example(node), example(norm.x)) is not None


def _weighted(norm: Match, node: Node, weight: Node) -> Iterator[Match]:
    found, dtype = norm.ending_at(node), example(norm.y).dtype
    if norm.family is not CHANNELWISE:
        if dtype != torch.float32 and norm.factor == 1:  # Llama rounds before its weight, and so will the kernel
            found = dataclasses.replace(found.taking([], round_to=dtype), unrounded=norm.unrounded)
        for one, offset in either_way(weight, "add"):  # Gemma's 1 + w. In half precision that sum would be rounded
            if number(one) == 1 and is_tensor(offset) and example(weight).dtype == torch.float32 and norm.factor == 1:
                yield found.taking([weight], {"weight": offset}, unit_offset=True)
    yield found.taking([], {"weight": weight})


def _by_constant(norm: Match, node: Node, factor: float) -> Iterator[Match]:
    joins_weight = norm.family is not CHANNELWISE and norm.has_room_for("bias") and not norm.options.unit_offset
    if factor == 1 or (joins_weight and math.isfinite(factor)):
        yield dataclasses.replace(norm.ending_at(node), factor=norm.factor * factor)


def product(norm: Match) -> Iterator[Match]:
    for node in readers(norm.y):
        numerator, denominator = binary(node, "div")
        if numerator is norm.y and number(denominator):
            yield from _by_constant(norm, node, 1 / number(denominator))
    for node, other in norm.following("mul"):
        if number(other) is not None:
            yield from _by_constant(norm, node, number(other))
        if norm.has_room_for("weight") and is_per_feature(other, norm):
            yield from _weighted(norm, node, other)
        if norm.has_room_for("scale") and _is_modulation(other, norm):
            yield norm.ending_at(node).taking([], {"scale": other})


def addition(norm: Match) -> Iterator[Match]:
    for node, other in norm.following("add"):
        if number(other) == 0:
            yield norm.ending_at(node)
        if norm.has_room_for("bias") and is_per_feature(other, norm):
            yield norm.ending_at(node).taking([], {"bias": other})
        if norm.has_room_for("shift") and _is_modulation(other, norm):
            yield norm.ending_at(node).taking([], {"shift": other})
