"""Watching one forward pass: every module, through hooks."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from normkit.analysis.blocks import mask_in_force
from normkit.backends.tensors import has_own_dispatch
from normkit.diagnosis.observation import depths, norm_input
from normkit.diagnosis.observation.lineage import Lineages
from normkit.diagnosis.observation.nonfinite import NonFiniteWatch, extremes
from normkit.diagnosis.observation.padding import padded_inputs
from normkit.diagnosis.observation.records import Depth, Examination, Lineage, Loudest, NormVisit
from normkit.errors import ArgumentError
from normkit.internals import ConvolutionBase, is_transformed, unwatched, version_of
from normkit.recomputation import is_recomputing
from normkit.state import LINEAR_LAYERS, tensors_in


@dataclasses.dataclass
class Call:
    """Of a module, while it runs."""

    name: str
    module: nn.Module
    is_norm: bool
    visit: NormVisit | None  # in a norm's first call
    operands: list[Tensor] = dataclasses.field(default_factory=list)
    peak: float = 0.0
    quantiles: tuple[float, ...] | None = None
    running_mean: Tensor | None = None  # before it, where only a change can show that the norm measures its input


def is_measurable(x: Any) -> TypeGuard[Tensor]:
    is_dense = isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested and not has_own_dispatch(x)
    return is_dense and x.is_floating_point() and x.itemsize > 1 and x.numel() > 0


def _first_of(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output


@contextlib.contextmanager
def unseen(x: Tensor) -> Iterator[None]:
    """Measuring is no part of the model's computation."""
    if x.is_meta:
        raise ArgumentError("doctor needs values, and the model computes on the meta device; load its weights first")
    with unwatched(), torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        yield


class Recorder:
    """Fills in an examination."""

    def __init__(self, examination: Examination, with_quantiles: bool) -> None:
        self.examination, self.with_quantiles = examination, with_quantiles
        self.bias_nodes: list[tuple[NormVisit, Any]] = []
        self.lineages, self.nonfinite = Lineages(), NonFiniteWatch()
        self._visits = {visit.found.module: visit for visit in examination.norms}
        self._calls: list[Call] = []
        self._biased: dict[int, tuple[str, weakref.ref[Tensor], int]] = {}

    @property
    def current_call(self) -> Call | None:
        return self._calls[-1] if self._calls else None

    @property
    def current_block(self) -> str:
        """The module that is running or, if that is a mere softmax, the one that called it."""
        return next((call.name for call in reversed(self._calls) if not isinstance(call.module, nn.Softmax)), "")

    def attach(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if ".parametrizations." not in f".{name}.":
                module.register_forward_pre_hook(functools.partial(self.before, name), with_kwargs=True)
                module.register_forward_hook(self.after)

    def _is_hidden(self) -> bool:
        self.examination.has_hidden_calls |= is_transformed()
        return is_transformed() or is_recomputing()

    def before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_hidden():
            return
        with unwatched():
            parent, visit = self.current_call, self._visits.get(module)
            call = Call(name, module, visit is not None, visit if visit is not None and visit.calls == 0 else None)
            self._calls.append(call)
            if parent is None:
                self._see_arguments(name, module, args, kwargs)
            given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            call.operands = self.lineages.main_operands(given)
            self.examination.has_residuals |= any(kwargs.get(key) is not None for key in ("residual", "skip"))
            if visit is not None:
                visit.calls += 1
            if not is_measurable(x := args[0] if args else next(iter(kwargs.values()), None)):
                return
            if torch.is_autocast_enabled(kind := x.device.type if not x.is_meta else "cpu"):
                self.examination.has_float16_autocast |= torch.get_autocast_dtype(kind) is torch.float16
            with unseen(x):
                self.nonfinite.see(parent.name if parent else "", "inside", x)
                if visit is not None or depths.has_weights(module):
                    call.peak = self._peak(name, x)
                    call.quantiles = depths.quantiles_of(x) if self.with_quantiles else None
                if call.visit is not None:
                    self._see_norm(call.visit, x, len(args), kwargs)
                    call.visit.size = call.visit.size or depths.size_of(x)
                    if call.visit.found.norm is None and call.visit.statistics and module.training:
                        call.running_mean = call.visit.statistics[0].clone()

    def _see_arguments(self, name: str, model: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = list(padded_inputs(model, args, kwargs))
        self.examination.reads_only_tokens = all(x.dtype in (torch.int32, torch.int64) for x, _ in inputs)
        for x, padding in inputs:
            self.lineages.set(x, Lineage(padding, frozenset(len(x) * size for size in x.shape[1:] if size > 1)))
            if is_measurable(x) and not x.is_meta and (x is inputs[0][0] or not extremes(x)[1] < math.inf):
                self.nonfinite.see(name, "input", x)

    def _see_norm(self, visit: NormVisit, x: Tensor, positional: int, kwargs: Any) -> None:
        visit.shape, norm = tuple(x.shape), visit.found.norm
        if norm is None:
            has_its_channels = [buffer.numel() for buffer in visit.statistics[:1]] == list(x.shape[1:2])
            if positional + len(kwargs) == 1 and (has_its_channels or norm_input.is_rowwise(visit, x)):
                self.measure(visit, x, None)
            return
        is_combined = any(kwargs.get(key) is not None for key in ("residual", "gate")) or (
            positional > 1 and not norm.is_ours
        )
        # Any other norm shows what it normalizes when it calls torch's function.
        if not is_combined and (norm.tail is not None or norm.is_ours or norm_input.is_rowwise(visit, x)):
            self.measure(visit, x, kwargs.get("mask"))
        elif norm.is_ours and kwargs.get("gate") is None and kwargs.get("branch_scale") is None:
            self.measure(visit, x + kwargs["residual"], None)

    def measure(self, visit: NormVisit, x: Tensor, mask: Tensor | None) -> None:
        source, tensor, version = self._biased.get(id(x), (None, lambda: None, 0))
        if tensor() is x and version == version_of(x):
            visit.biased_source = source
            self.bias_nodes.append((visit, x.grad_fn))
        visit.size = depths.size_of(x)  # with any residual that the norm adds
        mask = mask_in_force(visit.found.module, x) if mask is None else mask
        visit.input = norm_input.measure(visit, x.detach(), mask, self.lineages.of(x) or Lineage(is_normalized=True))

    def _peak(self, name: str, x: Tensor) -> float:
        peak = depths.peak_of(x)
        if x.dtype is torch.float16:
            self.see_float16(name, peak)
        return peak

    def see_float16(self, name: str, peak: float) -> None:
        peaks = self.examination.float16_peaks
        if peak >= peaks.get(name, 0.0):
            peaks.pop(name, None)  # so that a block which peaks late comes after its layers
            peaks[name] = peak

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_hidden() or not any(call.module is module for call in self._calls):
            return
        while (call := self._calls.pop()).module is not module:  # the model has caught an error of that call
            pass
        with unwatched():
            if call.visit is not None and call.running_mean is not None and not call.visit.called:
                call.visit.is_held_by_call = torch.equal(call.running_mean, call.visit.statistics[0])
            if not is_measurable(y := _first_of(output)):
                return
            with unseen(y):
                self.nonfinite.see(call.name, "output", y)
                if self.lineages.of(y) is None:  # a kernel made it
                    self.lineages.pass_on(call.operands, y)
                if call.is_norm or depths.has_weights(module):
                    self._see_output(call, y)

    def see_result(self, output: Any) -> None:
        """Of the whole model."""
        for index, y in enumerate(filter(is_measurable, tensors_in(output))):
            high = extremes(y)[1]  # logits may rightly be −∞, and a distance beside them ∞
            if math.isnan(high) or (index == 0 and high == math.inf):
                self.nonfinite.see("", "output", y)
                self.nonfinite.settle(is_finite=False)
        self.examination.nonfinite = self.nonfinite.origin

    def _see_output(self, call: Call, y: Tensor) -> None:
        module: Any = call.module
        is_norm, peak = call.is_norm, self._peak(call.name, y)
        self.nonfinite.settle(math.isfinite(peak))
        depth = Depth(call.name, is_norm, *depths.mean_and_variance(y), None, call.quantiles, max(peak, call.peak))
        self.examination.depths.append(depth)
        if y.requires_grad:
            y.register_hook(functools.partial(_note_gradient, depth))

        is_linear = isinstance(module, depths.FEATURES_LAST)
        if (lineage := self.lineages.of(y)) is not None and is_norm:
            self.lineages.set(y, lineage._replace(is_normalized=True, dropouts=()))
        elif lineage is not None:
            self.lineages.set(y, lineage._replace(features_from=call.name if is_linear else None))
        spatial = len(module.kernel_size) if isinstance(module, ConvolutionBase) else 0
        if y.dim() > spatial:
            others = [axis for axis in range(y.dim() + 1) if axis != y.dim() - spatial]
            peaks = torch.maximum(y[None].amax(others), -y[None].amin(others))  # without a copy of y
            self.examination.loudest.append(Loudest(call.name, int(peaks.argmax()), len(peaks), peak))
        is_channels_first = y.dim() == 2 + spatial
        if isinstance(module, LINEAR_LAYERS) and is_channels_first and module.bias is not None and not y.is_inference():
            self._biased[id(y)] = call.name, weakref.ref(y), version_of(y)


def _note_gradient(depth: Depth, gradient: Tensor | None) -> None:
    if gradient is not None and not is_transformed():
        with unwatched():
            depth.gradient_norm = depths.length_of(gradient)
