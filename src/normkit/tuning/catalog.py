"""The kinds of call to judge: the usual ones, or those that the user names."""

from collections.abc import Sequence

import torch

from normkit.backends.triton.kinds import CHANNELS_LAST, CONTIGUOUS, DTYPE_NAMES, PLANE_METHODS, Kind, kind_of
from normkit.errors import ArgumentError
from normkit.tuning.samples import METHODS, WORDS, Sample, shape_for

# The commonest come first, since a slow machine may run out of time.
USUAL = (
    *("layer", "rms", "layer+residual", "rms+residual", "batch", "batch+relu", "batch+skip+relu", "group+silu"),
    *("group", "rms+rounded", "rms+rounded+residual", "layer+scale+shift", "group+scale+shift+silu", "batch+silu"),
    *("batch+relu6", "eval", "eval+relu", "instance", "rms+offset", "rms+gate_first", "channel_layer", "batch+mask"),
    "rule",
)
_WIDENED_BY_AUTOCAST = "layer", "rms", "channel_layer"


def _dtypes_of(words: list[str], dtype: str) -> list[str]:
    if not {*dtype.split(":", 1)} <= {*DTYPE_NAMES.values()}:
        raise ArgumentError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPE_NAMES.values())}")
    if "rounded" in words:
        return [] if dtype == "float32" else [dtype]
    is_widened = words[0] in _WIDENED_BY_AUTOCAST and dtype in ("bfloat16", "float16")
    return [dtype, f"{dtype}:float32"] if is_widened else [dtype]


def _as_looked_up(kind: Kind) -> Kind:
    """With its words in the order that a call's kind has them."""
    method, *words = kind.name.split("+")
    if method not in METHODS or not set(words) <= set(WORDS):
        raise ArgumentError(
            f"unknown kind {kind.name!r}. A kind is one of {', '.join(METHODS)}, and then, each after a +, any of"
            f" {', '.join(WORDS)}"
        )
    sample = Sample(kind, shape_for(kind, 4, 1), torch.device("cpu"))
    found = kind_of(sample.family, sample.options, sample.operands)
    if found is None or sorted(found.name.split("+")) != sorted([method, *words]):
        raise ArgumentError(f"no kernel computes {kind.name!r} in {kind.dtype}")
    return found


def kinds_to_judge(names: Sequence[str] | None, dtypes: Sequence[str] | None) -> list[Kind]:
    kinds = [
        _as_looked_up(Kind(name, variant, layout))
        for dtype in dtypes or DTYPE_NAMES.values()
        for name in names or USUAL
        for variant in _dtypes_of(name.split("+"), dtype)
        for layout in ((CHANNELS_LAST, CONTIGUOUS) if name.split("+")[0] in PLANE_METHODS else (CONTIGUOUS,))
    ]
    if not kinds:
        raise ArgumentError("rounded norms exist only in half precision")
    return list(dict.fromkeys(kinds))
