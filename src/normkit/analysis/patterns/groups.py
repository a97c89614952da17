"""An RMS norm between a view that splits the last axis into groups and one that joins them again, as in Mamba-2."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import RESHAPES, example, has_shape_of, is_tensor, name_of, number, readers


def match(norm: Match) -> Iterator[Match]:
    split: Any = norm.x
    is_bare = norm.family.by_rows and set(norm.operands) == {"x"} and norm.order is None and norm.factor == 1
    if not is_bare or norm.options.divisor != "rms" or norm.options.groups != 1 or len(norm.axes) != 1:
        return
    if name_of(split) not in RESHAPES or not split.args or not is_tensor(split.args[0]):
        return
    whole, grouped = example(split.args[0]), example(split)
    if grouped.dim() != whole.dim() + 1 or grouped.shape[:-2] != whole.shape[:-1] or grouped.dtype != whole.dtype:
        return
    for joined in readers(norm.y):
        is_join = name_of(joined) in RESHAPES and joined.args[0] is norm.y and has_shape_of(joined, split.args[0])
        if is_join and example(joined).dtype == example(norm.y).dtype:
            options = {"normalized_shape": (whole.shape[-1],), "groups": number(grouped.shape[-2])}
            found = norm.ending_at(joined).taking([split], {"x": split.args[0]}, **options)
            yield dataclasses.replace(found, axes=(whole.dim() - 1,))
