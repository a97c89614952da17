"""What is timed: a method, the things fused with it, and a shape."""

import re
from dataclasses import dataclass

from normkit.errors import ArgumentError
from normkit.registry import METHODS
from normkit.spec.activations import NAMES

# What a name may hold after its method, beside an activation.
_MODULATED = "skip", "modulation"  # the second is a scale and a shift for each sample and channel
_ROWWISE = *_MODULATED, "residual", "branch_scale", "gate", "gate_first", "split"  # the last: x is a third of qkv
_CHANNELWISE = *_MODULATED, "mask"
_PARTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("layer", "rms"), _ROWWISE),
    **dict.fromkeys(("batch", "switchable", "batch-instance", "global-response"), _CHANNELWISE),
    **dict.fromkeys(("instance", "group"), (*_CHANNELWISE, "segments")),
    "graph": ("skip", "segments"),
    "cumulative": _MODULATED,
    "running": (),
    "adain": ("skip", "mask"),
    "channel": (*_MODULATED, "rms"),
    "lrn": (),
}


@dataclass(frozen=True)
class Case:
    name: str
    method: str
    groups: int
    act: str | None
    parts: frozenset[str]
    shape: tuple[int, ...]
    varies: bool = False  # each call has another shape, up to this one

    @property
    def is_rowwise(self) -> bool:
        return METHODS[self.method].weight_along == "last axes" or self.method == "running"

    @staticmethod
    def parse(name: str, shape: tuple[int, ...], varies: bool = False) -> "Case":
        """`name` is a method and what is fused with it: "batch+skip+relu", "group32+silu", "rms+residual"."""
        head, *fused = name.split("+")
        method, digits = re.fullmatch(r"(.*?)([1-9]\d*|)", head, re.DOTALL).groups()  # type: ignore[union-attr]
        if method not in _PARTS or (digits and method not in ("group", "rms")):
            raise ArgumentError(f"unknown layer {head!r}; choose from {', '.join(_PARTS)}")
        allowed = [*_PARTS[method], *NAMES] if _PARTS[method] else []
        for part in fused:
            if part not in allowed:
                raise ArgumentError(
                    f"{method} cannot be fused with {part!r}, only with: {', '.join(allowed) or 'nothing'}"
                )
        act, groups = (
            next((part for part in fused if part in NAMES), None),
            int(digits or (32 if method == "group" else 1)),
        )
        case = Case(name, method, groups, act, frozenset(fused), shape, varies)
        if (method == "graph") > ("segments" in fused) or ("segments" in fused and len(shape) != 2):
            raise ArgumentError(f"graph goes with +segments, and segments with a shape of rows and channels: {name}")
        if "segments" in fused:
            return case
        least = 1 + ("split" in fused) if case.is_rowwise else 2 if method in ("batch", "group", "channel") else 3
        if len(shape) < least or (not case.is_rowwise and len(shape) > 5):
            raise ArgumentError(f"{method} needs a shape of {least} to 5 dimensions, got {shape}")
        return case


def _cases(*entries: tuple[str, str], varies: bool = False) -> list[Case]:
    return [Case.parse(name, tuple(map(int, shape.split("x"))), varies) for name, shape in entries]


SETS = {
    "large": _cases(
        ("layer", "4096x768"),
        ("rms", "1024x4096"),
        ("rms+residual", "1024x4096"),
        ("batch", "16x64x56x56"),
        ("batch+relu", "16x64x56x56"),
        ("batch+skip+relu", "16x256x28x28"),
        ("batch+silu", "32x1152x7x7"),
        ("group32+silu", "2x320x64x64"),
        ("instance", "4x64x128x128"),
    ),
    "small": _cases(("layer", "1x768"), ("rms", "1x4096"), ("batch+relu", "8x64x8x8"), ("group32+silu", "2x320x8x8")),
    # Sequences and images of ever new sizes.
    "varying": _cases(
        ("layer", "4x64x768"),
        ("rms", "2x32x4096"),
        ("batch+relu", "8x64x24x24"),
        ("group32+silu", "2x320x16x16"),
        ("instance", "4x80x400"),
        varies=True,
    ),
    # The blocks of DiT, diffusion UNets, Qwen3-Next, Mamba-2, attention, video autoencoders and ConvNeXt V2.
    "modern": _cases(
        ("layer+residual+branch_scale+modulation", "4x768x1152"),
        ("group32+modulation+silu", "2x320x64x64"),
        ("rms+gate", "2x512x32x128"),
        ("rms8+gate+gate_first", "2x512x4096"),
        ("rms+split", "2x1024x16x128"),
        ("channel+rms+silu", "1x96x4x96x96"),
        ("global-response", "8x384x32x32"),
    ),
    # Odd widths, 7×7 planes, 3 channels, batch 1 and volumes.
    "odd": _cases(
        ("layer", "4099x771"),
        ("rms", "1021x4099"),
        ("batch+relu", "16x67x55x55"),
        ("batch+relu", "32x2048x7x7"),
        ("batch+relu", "16x3x256x256"),
        ("group32+silu", "1x256x112x112"),
        ("instance", "2x32x40x40x40"),
    ),
    "masks": _cases(*[(f"{name}+mask", "16x64x56x56") for name in ("batch+relu", "instance", "group32+silu")]),
    "family": _cases(*[(name, "16x64x56x56") for name in ("switchable", "batch-instance", "adain", "lrn", "channel")]),
    # Batches of graphs, streams of speech, and observations.
    "irregular": _cases(
        *[(f"{name}+segments", "30000x128") for name in ("graph", "instance", "group1+relu")],
        ("cumulative", "4x512x3000"),
        ("running", "4096x376"),
    ),
    # Beyond the cache of a large GPU.
    "gpu": _cases(
        ("layer", "32768x4096"),
        ("rms", "32768x4096"),
        ("rms+residual", "32768x4096"),
        ("batch+skip+relu", "128x256x56x56"),
        ("group32+silu", "16x512x128x128"),
        ("instance", "32x128x128x128"),
    ),
}
