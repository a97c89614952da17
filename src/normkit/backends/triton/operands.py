"""A call's operands as one argument of a kernel, with a field for each row of the table and each scratch table."""

import collections
import math
from collections.abc import Sequence

from torch import Tensor

from normkit.spec.families import FAMILIES

# The gradients that the rowwise backward sums over rows, and the table in which it leaves each one's partial sums.
PARTS = {name: f"{name}_parts" for name in ("dweight", "dbias", "dscale", "dshift", "dprelu", "dbranch_scale")}
_TABLES = "partial", "row_sums", "set_sums", "proposed", *PARTS.values()
NAMES = dict.fromkeys([*[name for family in FAMILIES for name in family.table], *_TABLES])

# Either pointers, with None for an absent operand, or the steps of each one's offsets.
ByName = collections.namedtuple("ByName", NAMES, defaults=[None] * len(NAMES))  # type: ignore[misc]


def terms_of(tensor: Tensor, outer: Sequence[int], inner_rank: int) -> list[tuple[int, int]]:
    """Row r of the `outer` axes starts at Σ (r // divisor)·factor. Contiguous axes, and broadcast ones, add no term."""
    missing, terms, divisor, continued = len(outer) + inner_rank - tensor.dim(), [], 1, 0
    for axis in reversed(range(len(outer))):
        if outer[axis] > 1:
            stride = tensor.stride(axis - missing) if axis >= missing and tensor.shape[axis - missing] > 1 else 0
            if stride != continued:
                terms.append((divisor, stride - continued))
            divisor, continued = divisor * outer[axis], stride * outer[axis]
    return terms


def span_of(gradient: Tensor, rows: int, features: int) -> int:
    """The consecutive rows that share one set of its values."""
    return rows * features // math.prod(gradient.shape)
