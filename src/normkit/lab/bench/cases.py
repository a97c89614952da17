"""What is timed: a method, the things fused with it, and a shape."""

import re
from dataclasses import dataclass

from normkit.errors import ArgumentError
from normkit.spec.activations import NAMES

ROWWISE = ("layer", "rms")
CHANNELWISE = ("batch", "instance", "group", "switchable", "batch-instance", "adain")
ACROSS = ("lrn", "channel")


@dataclass(frozen=True)
class Case:
    name: str
    method: str
    groups: int
    act: str | None
    adds: bool  # a skip or a residual
    masked: bool
    shape: tuple[int, ...]

    @staticmethod
    def parse(name: str, shape: tuple[int, ...]) -> "Case":
        """`name` is a method and what is fused with it: "batch+skip+relu", "group32+silu", "rms+residual"."""
        head, *fused = name.split("+")
        method, digits = re.fullmatch(r"(.*?)(\d*)", head, re.DOTALL).groups()  # type: ignore[union-attr]
        if method not in ROWWISE + CHANNELWISE + ACROSS or (digits and method != "group"):
            raise ArgumentError(f"unknown layer {head!r}; choose from {', '.join(ROWWISE + CHANNELWISE + ACROSS)}")
        acts = list(NAMES)
        allowed = ["residual"] if method in ROWWISE else ["skip", "mask", *acts] if method in CHANNELWISE else []
        for part in fused:
            if part not in allowed:
                raise ArgumentError(
                    f"{method} cannot be fused with {part!r}, only with: {', '.join(allowed) or 'nothing'}"
                )
        least = 1 if method in ROWWISE else 2 if method in ("batch", "group", "channel") else 3
        if len(shape) < least or (method not in ROWWISE and len(shape) > 5):
            raise ArgumentError(f"{method} needs a shape of {least} to 5 dimensions, got {shape}")
        act = next((part for part in fused if part in acts), None)
        return Case(
            name, method, int(digits or 32), act, "skip" in fused or "residual" in fused, "mask" in fused, shape
        )


def _cases(*entries: tuple[str, str]) -> list[Case]:
    return [Case.parse(name, tuple(map(int, shape.split("x")))) for name, shape in entries]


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
