"""The options of each family of norms.

Numbers and shapes are read at each call. Every other field is a constant, for which a kernel is compiled.
"""

import functools
import math
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import torch

from normkit.spec.activations import DEFAULT_SLOPE, Activation, GateActivation


class Range(NamedTuple):
    lowest: float
    highest: float = math.inf


NonNegative = Annotated[float, Range(0)]
Real = Annotated[float, Range(-math.inf)]
Momentum = Annotated[float | None, Range(0, 1)]  # None: the cumulative average

# What a row is divided by. Only "std" subtracts the mean.
#   std: √(variance + eps)    rms: √(mean(x²) + eps)    length: √(Σx² + eps)    clamped_length: max(√Σx², eps)
Divisor = Literal["std", "rms", "length", "clamped_length"]


class Rowwise(NamedTuple):
    """Statistics over the trailing axes. `ChannelNorm` has the same options, with the channels as its row."""

    normalized_shape: tuple[int, ...]
    eps: NonNegative
    divisor: Divisor
    groups: Annotated[int, Range(1)] = 1  # runs of neighbouring values, each with statistics of its own
    unit_offset: bool = False  # multiply by 1 + weight
    out_dtype: torch.dtype | None = None  # None: what the operands promote to
    act: Activation = "identity"
    negative_slope: Real = DEFAULT_SLOPE
    gate_act: GateActivation = "silu"
    gate_first: bool = False  # the gate multiplies the norm's input, and not its output
    sum_dtype: torch.dtype | None = None  # as `out_dtype`, for h
    round_to: torch.dtype | None = None  # round the normalized values to this before the weight, as Llama does


class Channelwise(NamedTuple):
    """Statistics over space and more."""

    per_sample: bool  # otherwise all samples share their statistics, and their scale and shift
    act: Activation = "identity"
    negative_slope: Real = DEFAULT_SLOPE
    eps: NonNegative = 0.0
    groups: Annotated[int, Range(0)] = 0  # 0: each channel on its own
    fixed: bool = False  # the statistics are given, and do not come from the input
    momentum: Momentum = 0.0
    out_dtype: torch.dtype | None = None
    x_is_output: bool = False  # in backward: y stands in for x, and its sign tells the activation's derivative
    num_segments: Annotated[int, Range(0)] = 0  # with the operand `segments`; they take the place of the samples


class Tape(NamedTuple):
    """A pooling rule, recorded for tensors of certain shapes. See `backends/cpu/tape`."""

    inputs: int  # the numbers in the moments and in the rule's tensors
    forward: bytes
    backward: bytes
    tables: Callable[..., dict[str, Any]]  # the same in torch: from the moments and the tensors, to what it decides
    unused: tuple[int, ...]  # the tensors that require a gradient and get none


class Recorded(NamedTuple):
    """Both passes around a pooling rule, with the rule played from a tape."""

    tape: Tape
    act: Activation = "identity"
    negative_slope: Real = DEFAULT_SLOPE
    momentum: Momentum = 0.0
    out_dtype: torch.dtype | None = None
    num_segments: Annotated[int, Range(0)] = 0
    floored: bool = False  # the tape gives a floor too
    per_sample: bool = True
    fixed: bool = False  # `statistics` is an operand: those of an earlier call, which this one repeats

    def of_passes(self) -> Channelwise:
        return Channelwise(
            self.per_sample, self.act, self.negative_slope, out_dtype=self.out_dtype, num_segments=self.num_segments
        )


class LocalResponse(NamedTuple):
    size: Annotated[int, Range(1)]
    alpha: NonNegative
    beta: Real
    k: NonNegative


Options = Rowwise | Channelwise | Recorded | LocalResponse


class Field(NamedTuple):
    """One field of a tuple of options, as its annotation describes it."""

    name: str
    kind: Literal["real", "integer", "shape", "flag", "dtype", "choice", "tape"]
    range: Range = Range(0)
    may_be_none: bool = False
    choices: tuple[str, ...] = ()

    @property
    def is_constant(self) -> bool:
        return self.kind in ("flag", "dtype", "choice")


def _described(name: str, annotation: Any) -> Field:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        number, limits = arguments
        return Field(name, "integer" if number is int else "real", limits, may_be_none=number not in (int, float))
    if typing.get_origin(annotation) is Literal:
        return Field(name, "choice", choices=arguments)
    kinds: dict[Any, Any] = {bool: "flag", torch.dtype | None: "dtype", tuple[int, ...]: "shape", Tape: "tape"}
    return Field(name, kinds[annotation])


@functools.cache
def fields_of(options_type: type) -> tuple[Field, ...]:
    return tuple(_described(*item) for item in typing.get_type_hints(options_type, include_extras=True).items())
