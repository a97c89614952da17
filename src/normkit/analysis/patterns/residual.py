"""h = residual + branch_scale·x, and then norm(h)."""

import dataclasses
from collections.abc import Iterator

import torch

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import either_way, example, has_shape_of, is_tensor
from normkit.analysis.patterns import handwritten
from normkit.ops.modulation import aligned_shape


def match(norm: Match) -> Iterator[Match]:
    h = norm.x
    if not norm.family.by_rows or not norm.operands.keys().isdisjoint(("residual", "branch_scale")):
        return
    pairs = [pair for pair in either_way(h, "add") if all(has_shape_of(addend, h) for addend in pair)]
    summed = dataclasses.replace(norm.taking([h]), h=h)
    for branch, residual in pairs:
        for x, scale in either_way(branch, "mul"):
            is_scale = is_tensor(scale) and aligned_shape(example(scale), example(h)) is not None
            is_scale = is_scale and not any(handwritten.match(x))  # or it is the weight of the norm before
            if is_scale and has_shape_of(x, h) and example(branch).dtype in (torch.float32, example(h).dtype):
                yield summed.taking([branch], {"x": x, "branch_scale": scale, "residual": residual})
    for x, residual in pairs[:1]:
        yield summed.taking([], {"x": x, "residual": residual})
