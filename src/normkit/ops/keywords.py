"""The keywords that fuse neighbouring operations into a norm, and their place among its operands and options."""

import sys
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from normkit.ops.segments import checked_segments
from normkit.spec.activations import Act, parse
from normkit.spec.layout import per_channel


class Modulation(TypedDict, total=False):
    """The type of `**modulation` in `normalize`: the call's `scale`, `shift` and segments, if it has them."""

    scale: Tensor | None
    shift: Tensor | None
    segments: Tensor | None
    num_segments: int | None


class Epilogue(TypedDict, total=False):
    scale: Tensor | None
    shift: Tensor | None
    skip: Tensor | None
    act: Act


class ChannelwiseKeywords(Modulation, total=False):
    skip: Tensor | None
    act: Act
    mask: Tensor | None


class RowwiseKeywords(Epilogue, total=False):
    branch_scale: Tensor | None
    gate: Tensor | None
    gate_act: str
    gate_first: bool
    out_dtype: torch.dtype | None


class WithResidual(RowwiseKeywords):
    residual: Tensor


EPILOGUE, CHANNELWISE_KEYWORDS, ROWWISE_KEYWORDS = (
    frozenset(keywords.__annotations__) for keywords in (Epilogue, ChannelwiseKeywords, WithResidual)
)
_OPERANDS = {name: sys.intern(name) for name in CHANNELWISE_KEYWORDS | ROWWISE_KEYWORDS}  # as the kernels know them
_OPTIONS = "gate_act", "gate_first", "out_dtype", "num_segments"


def fuse(keywords: Any, allowed: frozenset[str], operands: dict[str, Any]) -> dict[str, Any]:
    """Adds the tensors among the keywords to the operands, and gives the rest as options."""
    options = {}
    for name, value in keywords.items():
        if name not in allowed:
            raise TypeError(f"unexpected keyword argument {name!r}; this norm can fuse {', '.join(sorted(allowed))}")
        if name in _OPTIONS:
            options[name] = value
        elif value is None:
            continue
        elif name != "act":
            operands[_OPERANDS[name]] = value
        else:
            options["act"], options["negative_slope"] = parse(value)
            if type(value) is nn.PReLU and isinstance(operands["x"], Tensor):
                operands["prelu"] = per_channel(value.weight, operands["x"])
    if "segments" in operands or options.get("num_segments") is not None:
        options["num_segments"] = checked_segments(operands, options.get("num_segments"))
    elif "num_segments" in options:
        del options["num_segments"]
    return options
