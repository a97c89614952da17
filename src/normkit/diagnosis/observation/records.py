"""What one observed step leaves for the rules."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from normkit.analysis.recognize import Found
from normkit.backends.tensors import has_own_dispatch
from normkit.reference.moments import Moments
from normkit.registry import method_of
from normkit.weights.spectral_vectors import SpectralVectors

Change = Literal["dropout flipped", "norms in eval"]

_NAMES_A_SHIFT = re.compile(r"bias|beta|shift|offset")


def values_at_hand(tensor: Tensor | None) -> Tensor | None:
    """Of a sharded tensor, this rank's part, since the other ranks may not be asking. None if it shows no values."""
    if tensor is None:
        return None
    tensor = getattr(tensor, "to_local", tensor.detach)().detach()
    return None if tensor.is_meta or not tensor.numel() or has_own_dispatch(tensor) else tensor


@dataclasses.dataclass
class Depth:
    """The output of one call of a norm, or of a layer with weights.

    Attributes:
        layer: Its name in `named_modules`.
        is_norm: Whether it is a norm.
        mean: The mean of its output.
        variance: The variance of its output.
        gradient_norm: The norm of that output's gradient, or None if no gradient reached it.
        input_quantiles: The 5%, 50% and 95% quantiles of its input, when two runs are compared.
        peak: The largest magnitude in its input or output.
    """

    layer: str
    is_norm: bool
    mean: float
    variance: float
    gradient_norm: float | None = None
    input_quantiles: tuple[float, ...] | None = None
    peak: float = 0.0


class Dropout(NamedTuple):
    layer: str  # the module that applies it
    is_module: bool  # that does nothing else
    rate: float
    is_active: bool


class Lineage(NamedTuple):
    """What a tensor's values have been through."""

    padding: float = 0.0  # its share in the model's input that they come from
    padded_positions: frozenset[int] = frozenset()  # how many rows that input may have, if batch and time are one axis
    is_normalized: bool = False
    dropouts: tuple[Dropout, ...] = ()  # since the last norm
    features_from: str | None = None  # the layer whose features still lie along the last axis


class Outlier(NamedTuple):
    """The largest of the channels that a norm takes its statistics over."""

    channel: int
    width: int
    peak: float
    peak_ratio: float  # of the largest value to the median one
    usual_ratio: float  # of its median magnitude to that of the median channel


@dataclasses.dataclass
class NormInput:
    """What a norm took its statistics from, which is not its argument if it transposes that first."""

    shape: tuple[int, ...]
    lineage: Lineage
    is_masked: bool = False
    moments: Moments | None = None  # (1, C), comparable with the running statistics
    variance: float | None = None  # the median of those to which eps is added, without the exact zeros
    outlier: Outlier | None = None


@dataclasses.dataclass
class NormVisit:
    """What one norm saw, in its first call."""

    found: Found
    is_model_training: bool
    calls: int = 0
    shape: tuple[int, ...] = ()  # of its argument
    size: tuple[float, float] | None = None  # the root mean square of its input, and the largest magnitude
    input: NormInput | None = None
    is_held_by_call: bool = False  # it used its running statistics, whatever its mode
    # What it was seen to do, which also serves where its code was not recognized.
    called: dict[str, Any] = dataclasses.field(default_factory=dict)  # torch's function: "method", "eps", "momentum"
    added_to_eps: float | None = None  # at the median
    biased_source: str | None = None  # the layer with a bias whose output only this norm reads
    updated_in_backward: bool = False
    skipped: tuple[int, int] = (0, 0)
    gain_gradient: float | None = None  # the median magnitude, known only from a real loss

    @property
    def name(self) -> str:
        return self.found.name

    @property
    def method(self) -> str | None:
        if self.found.norm is not None:
            return self.found.norm.method
        by_class = getattr(method_of(self.found.module), "name", "batch" if self.statistics else None)
        return self.called.get("method", by_class)

    @property
    def statistics(self) -> list[Tensor]:
        """The running mean and variance, if it has both."""
        source = self.found.norm or self.found.module
        buffers = [getattr(source, name, None) for name in ("running_mean", "running_var")]
        held = [buffer for buffer in buffers if isinstance(buffer, Tensor) and not buffer.is_meta]
        return held if len(held) == 2 else []

    @property
    def gain(self) -> Tensor | None:
        weight = self.found.norm.weight if self.found.norm else None
        own = self.found.module._parameters
        others = (parameter for name, parameter in own.items() if not _NAMES_A_SHIFT.search(name))
        return own.get("weight", next(others, None)) if weight is None else weight

    @property
    def is_centred(self) -> bool:
        """False where that is not known, since the mean square is never below the variance."""
        return self.found.norm is not None and self.found.norm.is_centred and self.method != "custom"

    @property
    def eps(self) -> tuple[str | None, float] | None:
        """With the name of its attribute, which differs from one library to the next. A literal has none."""
        held = {name: value for name, value in vars(self.found.module).items() if "eps" in name.lower()}
        value = getattr(self.found.norm, "eps", self.called.get("eps"))
        if value is None and isinstance(self.found.module, torch.nn.RMSNorm):
            return "eps", torch.finfo(torch.float32).eps
        named = [(name, each) for name, each in held.items() if type(each) in (int, float) and value in (None, each)]
        return next(iter(named), (None, value) if isinstance(value, (int, float)) else None)

    @property
    def measures_its_input(self) -> bool:
        """As against using running statistics."""
        norm = self.found.norm
        if self.method is None or self.is_held_by_call or (norm is not None and norm.is_fixed):
            return False
        if norm is None:
            return self.found.module.training or not self.statistics
        return self.found.module.training or norm.running_mean is None or norm.ignores_mode


class Attention(NamedTuple):
    """Over the queries of one attention that have several keys to choose from."""

    layer: str
    one_hot_share: float
    logit_range: float  # from the smallest logit to the largest, for the median query
    widest_range: float  # likewise, in the head where that is widest
    largest: float
    is_capped: bool  # by a tanh. The numbers are then from before it


class Origin(NamedTuple):
    """Where values first stopped being finite."""

    layer: str
    dtype: torch.dtype
    place: Literal["input", "inside", "output"]
    is_overflow: bool  # they are infinite there, and not just NaN


class Loudest(NamedTuple):
    """Where a layer's output has its largest magnitude, among its channels."""

    layer: str
    channel: int
    width: int
    peak: float


@dataclasses.dataclass
class Examination:
    norms: list[NormVisit] = dataclasses.field(default_factory=list)
    depths: list[Depth] = dataclasses.field(default_factory=list)
    attentions: list[Attention] = dataclasses.field(default_factory=list)
    loudest: list[Loudest] = dataclasses.field(default_factory=list)
    spectral_vectors: list[SpectralVectors] = dataclasses.field(default_factory=list)
    float16_peaks: dict[str, float] = dataclasses.field(default_factory=dict)  # as `Depth.peak`, of float16 tensors
    optimizers: dict[str, torch.optim.Optimizer] = dataclasses.field(default_factory=dict)  # by how a fix names them
    has_real_data: bool = True
    reads_only_tokens: bool = False
    has_float16_autocast: bool = False
    has_residuals: bool = False
    has_closed_gate: bool = False  # a parameter that starts at zero holds the gradient back, and is about to move
    has_finite_loss: bool = True
    has_hidden_calls: bool = False  # inside a transform of torch.func
    nonfinite: Origin | None = None
    nonfinite_parameter: str | None = None  # the first, looked for only if an activation is not finite
    failure: Exception | None = None  # what the forward pass raised
    failed_layer: str | None = None
    backward_failure: Exception | None = None
    # The moments of each norm's input in one more forward pass, which is run only if a rule asks.
    moments_with: Callable[[Change], dict[str, Moments]] = lambda change: {}

    @property
    def norms_in_order(self) -> list[NormVisit]:
        """As they ran."""
        order = {depth.layer: index for index, depth in reversed(list(enumerate(self.depths)))}
        return sorted(self.norms, key=lambda visit: order.get(visit.name, len(self.depths)))
