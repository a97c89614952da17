"""The kinds of call that `tune` judges. Calls of one kind run the same Triton code, and differ in their sizes.

A kind's name is a method and what is fused with it, such as "batch+skip+relu".
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.spec.families import CHANNEL_NORM, CHANNELWISE, ROWWISE, RULE, Family
from normkit.spec.layout import is_channels_last
from normkit.spec.operands import Operands
from normkit.spec.shapes import input_of, output_dtype

ROW_METHODS = {"std": "layer", "rms": "rms", "length": "l2", "clamped_length": "clamped_l2"}
ACROSS_CHANNELS = "channel_"  # before one of those
PLANE_METHODS = "batch", "eval", "instance", "group", "rule"  # "eval" has fixed statistics, "rule" a pooling rule
FUSED_OPERANDS = "branch_scale", "residual", "scale", "shift", "skip", "mask"

DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float32: "float32", torch.float16: "float16"}
CONTIGUOUS, CHANNELS_LAST = "contiguous", "channels-last"


class Kind(NamedTuple):
    name: str
    dtype: str  # of the input, and after a colon that of the result if it is another
    layout: str

    def key(self) -> str:
        return f"{self.name} {self.dtype} {self.layout}"


def _row_words(family: Family, options: Any, operands: Operands) -> list[str]:
    method = (ACROSS_CHANNELS if family is CHANNEL_NORM else "") + ROW_METHODS[options.divisor]
    gate = ("gate_first" if options.gate_first else "gate") + (
        "" if options.gate_act == "silu" else f"_{options.gate_act}"
    )
    flags = (
        ("groups", options.groups != 1),
        ("offset", options.unit_offset),
        ("rounded", options.round_to not in (None, torch.float32)),
        (gate, operands.get("gate") is not None),
    )
    return [method, *[word for word, is_set in flags if is_set]]


def _plane_words(family: Family, options: Any, operands: Operands) -> list[str]:
    is_tracked = operands.get("running_mean") is not None
    if family is RULE:
        return ["rule"]
    if options.fixed or options.groups != 0:
        return ["eval" if options.fixed else "group"]
    if options.per_sample:
        return ["instance", "tracked"] if is_tracked else ["instance"]
    return ["batch"] if is_tracked else ["batch", "untracked"]


def _is_interleaved(x: Tensor) -> bool:
    """With one position, as in (N, C) input, the channels are adjacent too."""
    return is_channels_last(x) or math.prod(x.shape[2:]) == 1


def kind_of(family: Family, options: Any, operands: Operands) -> Kind | None:
    """None if `tune` cannot judge the call."""
    if family not in (ROWWISE, CHANNEL_NORM, CHANNELWISE, RULE):
        return None
    x, result = input_of(operands), output_dtype(family, options, operands)
    checked = x.dtype, result, torch.float32
    others = [tensor.dtype for tensor in operands.values() if tensor is not None and tensor.is_floating_point()]
    if (
        torch.float64 in checked
        or any(dtype not in checked for dtype in others)
        or getattr(options, "round_to", None) not in (None, *checked)
    ):
        return None
    has_rows = family is ROWWISE or family is CHANNEL_NORM
    words = (_row_words if has_rows else _plane_words)(family, options, operands)
    words += [name for name in FUSED_OPERANDS if operands.get(name) is not None]
    if options.act != "identity":
        words.append(options.act if operands.get("prelu") is None else "prelu")
    dtype = DTYPE_NAMES[x.dtype] + ("" if result == x.dtype else f":{DTYPE_NAMES[result]}")
    return Kind("+".join(words), dtype, CHANNELS_LAST if not has_rows and _is_interleaved(x) else CONTIGUOUS)


def width_of(family: Family, options: Any, x: Tensor) -> int:
    """What shapes a kernel's work besides the size: the length of a row, the channels, or the positions of a plane."""
    if family is ROWWISE:
        return math.prod(options.normalized_shape) // options.groups
    return x.shape[1] if family is CHANNEL_NORM or _is_interleaved(x) else math.prod(x.shape[2:])
