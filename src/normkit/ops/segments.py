"""The keywords `segments` and `num_segments`, which give each row of (rows, C) input to a graph or a sequence."""

from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.internals import is_exported, is_recorded
from normkit.spec import checks

_INDEX_DTYPES = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
# Each segment has tables of its own, even an empty one. An index of identifiers would ask for terabytes.
_MOST_BEYOND_ROWS = 2**16


def checked_segments(operands: dict[str, Any], count: Any) -> int:
    """Brings the index among the operands into the kernels' form, and gives the number of segments."""
    x, index = operands["x"], operands.get("segments")
    if index is None:
        raise ArgumentError("num_segments goes with segments=")
    checks.channels_first("input", x)
    if x.dim() != 2:
        raise ArgumentError(f"with segments the input must have shape (rows, C), got {tuple(x.shape)}")
    if "mask" in operands:
        raise ArgumentError("segments and mask do not go together; give the padded rows a segment of their own")
    checks.companion("segments", index, x, None if torch.jit.is_tracing() else x.shape[:1], _INDEX_DTYPES)
    index = operands["segments"] = index.long()
    if count is not None:
        checks.integer("num_segments", count, lowest=0)
    elif is_exported():
        raise ArgumentError("an exported graph cannot count the segments; pass num_segments=, or more than there are")
    if count is None or checks.is_readable(index):
        reached = checks.segment_range(index, count if index.numel() else None)
        count = count or reached
    if not is_recorded() and count > len(index) + _MOST_BEYOND_ROWS:
        raise ArgumentError(
            f"{count} segments are too many for {len(index)} rows; number them from 0, as the second result of "
            "torch.unique(index, return_inverse=True) does"
        )
    return count


def without_segments(keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in ("segments", "num_segments")}


def refuse_segments(keywords: Any, reason: str) -> None:
    if isinstance(keywords.get("segments"), Tensor):
        raise ArgumentError(f"this norm takes no segments: {reason}")
