"""Making a call of a given kind, with data that shows a kernel's faults."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.backends.triton.kinds import (
    ACROSS_CHANNELS,
    CHANNELS_LAST,
    FUSED_OPERANDS,
    PLANE_METHODS,
    ROW_METHODS,
    Kind,
)
from normkit.ops.engine import run
from normkit.ops.pooled import pool_and_apply
from normkit.ops.rules import BoundRule
from normkit.reference import rules
from normkit.reference.running import separated
from normkit.spec import activations
from normkit.spec.families import CHANNEL_NORM, CHANNELWISE, ROWWISE, RULE
from normkit.spec.layout import in_layout
from normkit.spec.operands import Results
from normkit.spec.options import Channelwise, Rowwise

_DIVISORS = {prefix + name: divisor for prefix in ("", ACROSS_CHANNELS) for divisor, name in ROW_METHODS.items()}
_GATES = {
    place + ("" if act == "silu" else f"_{act}"): {"gate_first": place == "gate_first", "gate_act": act}
    for place in ("gate", "gate_first")
    for act in ("silu", "sigmoid", "identity")
}
METHODS = *_DIVISORS, *PLANE_METHODS
WORDS = "groups", "offset", "rounded", "tracked", "untracked", *_GATES, *FUSED_OPERANDS, *activations.NAMES, "prelu"

_EPS, _ROW_GROUPS = 1e-5, 2
# Far from zero beside a spread of 1, but near enough that the dtype still holds steps of 1/8.
_OFFSETS = {torch.float32: 1000.0, torch.float16: 100.0, torch.bfloat16: 16.0}


class Variant(NamedTuple):
    """Calls of one kind still differ in these, and Triton compiles a kernel for each."""

    dtype_beside: str = "usual"  # that of the other tensors: "usual", "input", "result" or "float32"
    has_parameters: bool = True
    frozen: tuple[str, ...] = ()
    is_shared: bool = False  # one modulation for all samples; a rule pools the batch; the average is cumulative


VARIANTS = (
    Variant("input"),
    Variant("float32", frozen=("weight", "bias", "scale"), is_shared=True),
    Variant("result", has_parameters=False),
    Variant("float32", frozen=("x",)),
)
USUAL_VARIANT = Variant()


def _method(kind: Kind) -> str:
    return kind.name.partition("+")[0]


def _is_by_channels(kind: Kind) -> bool:
    return kind.layout == CHANNELS_LAST or _method(kind).startswith(ACROSS_CHANNELS)


def widths_of(kind: Kind) -> tuple[int, ...]:
    """Those to time: see `ops.kinds.width_of`."""
    if _method(kind) in ROW_METHODS.values():
        return 128, 1024, 4096, 32768
    return (32, 256, 2048) if _is_by_channels(kind) else (7**2, 28**2, 112**2, 256**2)


def shape_for(kind: Kind, width: int, size: int) -> tuple[int, ...]:
    """Of this width, and of about this size or else the least that it can have."""
    rest = size // width
    if _method(kind) in ROW_METHODS.values():
        groups = _ROW_GROUPS if "groups" in kind.name.split("+") else 1
        samples = min(8, max(1, rest // groups))
        return samples, max(1, rest // groups // samples), width * groups
    if _is_by_channels(kind):
        side = min(64, max(2, math.isqrt(rest // 2)))
        return max(2, rest // side**2), width, side, side
    channels = 2 ** min(8, max(2, (rest // 2).bit_length() - 1))
    return max(2, rest // channels), channels, math.isqrt(width), math.isqrt(width)


def odd_shape_for(kind: Kind, width: int) -> tuple[int, ...]:
    """A small one of nearly this width, which leaves a tail in every loop."""
    if _method(kind) in ROW_METHODS.values():
        return 3, 5, shape_for(kind, width - 3, 1)[2]
    return (
        (3, (width // 3 | 1) * 3, 5, 7)
        if _is_by_channels(kind)
        else (3, 9, math.isqrt(width) | 1, math.isqrt(width) + 2 | 1)
    )


def ragged_shape_for(kind: Kind, width: int) -> tuple[int, ...]:
    """A small one of whole vectors, which do not fill the tiles of this width. Most models have such shapes."""
    if _method(kind) in ROW_METHODS.values():
        return 3, 5, shape_for(kind, width * 3 // 4, 1)[2]
    if _is_by_channels(kind):
        return 3, width * 3 // 4, 4, 10
    return 3, 8, math.isqrt(width), math.isqrt(width) + 2


class Sample:
    """The family, options and operands of one call. Words that its method does not have are left out."""

    def __init__(self, kind: Kind, shape: tuple[int, ...], device: torch.device, variant: Variant = USUAL_VARIANT):
        self._method, *self._words = kind.name.split("+")
        self._shape, self._variant, self._is_channels_last = shape, variant, kind.layout == CHANNELS_LAST
        self._generator = torch.Generator(device).manual_seed(0)
        names = kind.dtype.split(":")
        self.dtype, self.out_dtype = getattr(torch, names[0]), getattr(torch, names[-1])
        beside = {"float32": torch.float32, "result": self.out_dtype}
        self._beside = beside.get(variant.dtype_beside, self.dtype)

        if self._method in PLANE_METHODS:
            self.family = RULE if self._method == "rule" else CHANNELWISE
        else:
            self.family = CHANNEL_NORM if self._method.startswith(ACROSS_CHANNELS) else ROWWISE
        self._table = self.family.table
        self.operands: dict[str, Any] = {name: t for name, t in self._data().items() if name in self._table}
        self.options: Any = self._options()
        for name, tensor in self.operands.items():
            tensor.requires_grad_(self._table[name].has_gradient and name not in variant.frozen)

    def _random(self, shape: Any, dtype: torch.dtype, offset: float = 0.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=torch.float32)
        if "residual" in self._words:  # on this grid h is exact in every dtype
            values = (values.clamp(-4, 4) * 4).round() / 4
        return (values + offset).to(dtype)

    def like_input(self, dtype: torch.dtype, offset: float = 0.0) -> Tensor:
        return in_layout(self._random(self._shape, dtype, offset), self._is_channels_last)

    def _data(self) -> dict[str, Tensor]:
        words, shape, beside, offset = self._words, self._shape, self._beside, _OFFSETS[self.dtype]
        by_rows, has_residual = self.family is ROWWISE, "residual" in words
        features = shape[-1] if by_rows else shape[1]
        samples = 1 if self._variant.is_shared or self._method == "batch" else shape[0]
        per_sample = (samples, 1, features) if by_rows else (samples, features, 1, 1)

        data = {"x": self.like_input(self.dtype, 0 if has_residual else offset)}
        if self._variant.has_parameters:
            # The usual dtype is that in which torch's operator needs no cast, so that the comparison is fair to it.
            is_tracked = self._method in ("batch", "eval", "rule") or "tracked" in words
            usual = torch.float32 if is_tracked else self.out_dtype
            dtype = usual if self._variant.dtype_beside == "usual" else beside
            names = ("weight", "bias") if "rms" not in self._method or self._variant.is_shared else ("weight",)
            data |= {name: self._random((features,), dtype) for name in names}
        data |= {name: self._random(per_sample, beside) for name in ("scale", "shift") if name in words}
        if "branch_scale" in words:
            data["branch_scale"] = torch.where(self._random(per_sample, beside) > 0, 0.5, -2.0).to(beside)
        if has_residual:
            data["residual"] = self.like_input(beside, offset)
        if "skip" in words:
            data["skip"] = self.like_input(beside)
        if any(word in _GATES for word in words):
            data["gate"] = self.like_input(beside)
        if "prelu" in words and self._method != "rule":
            data["prelu"] = self._random((1,) if by_rows else (features, 1, 1), beside)
        if "mask" in words and "mask" in self._table:
            data["mask"] = mask = self._random((shape[0], *shape[2:]), torch.float32) > -0.5
            mask[0], mask[2:3] = True, False
            data["x"].masked_fill_(~mask.unsqueeze(1), torch.nan)
        return data | self._statistics(features, offset)

    def _statistics(self, channels: int, offset: float) -> dict[str, Tensor]:
        mean, variance = (
            self._random((channels,), torch.float32, offset),
            self._random((channels,), torch.float32).exp(),
        )
        if self._method == "eval":
            return {"mean": mean, "variance": variance}
        is_tracked = {"batch": "untracked" not in self._words, "instance": "tracked" in self._words}
        if not is_tracked.get(self._method, self._method == "rule" and self._variant.is_shared):
            return {}
        counters = {"num_batches_tracked": 2, "skipped_updates": [3, 1]}
        statistics = {"running_mean": mean, "running_var": variance}
        return statistics | {name: torch.tensor(value, device=mean.device) for name, value in counters.items()}

    def _options(self) -> Any:
        words, method = self._words, self._method
        act: Any = next((word for word in words if word in activations.NAMES), "identity")
        shared = {"eps": _EPS, "act": "leaky_relu" if "prelu" in words else act, "out_dtype": self.out_dtype}
        if method not in PLANE_METHODS:
            gate: Any = next((_GATES[word] for word in words if word in _GATES), {})
            by_rows = self.family is ROWWISE
            options = Rowwise((self._shape[-1 if by_rows else 1],), divisor=_DIVISORS[method], **shared, **gate)  # type: ignore[arg-type]
            return options._replace(
                groups=_ROW_GROUPS if "groups" in words and by_rows else 1,
                unit_offset="offset" in words,
                round_to=min(self.dtype, self.out_dtype, key=lambda dtype: dtype.itemsize)
                if "rounded" in words
                else None,
            )
        is_modulated = "scale" in words or "shift" in words
        channels = self._shape[1]
        return Channelwise(
            per_sample=method != "batch" and (method != "eval" or is_modulated),
            groups=(3 if channels % 2 else min(32, channels // 2)) if method == "group" else 0,
            fixed=method == "eval",
            momentum=None if self._variant.is_shared and "running_mean" in self.operands else 0.1,
            **shared,
        )

    def call(self, options: Any, operands: dict[str, Any]) -> Results:
        """On the backend that is chosen, with its own options and operands or with others like them."""
        if self.family is not RULE:
            return run(self.family, options, dict(operands))
        keywords = {name: operands.get(name) for name in ("scale", "shift", "skip", "mask")}
        keywords["act"] = options.act
        decide = BoundRule(rules.standardize, (operands.get("weight"), operands.get("bias")), (options.eps,))
        running, by_batch = separated(options, operands)[1], self._variant.is_shared
        return {"y": pool_and_apply(decide, operands["x"], keywords, running, by_batch, options.out_dtype)}
