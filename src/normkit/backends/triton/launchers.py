"""The launchers. A call is planned once for each kind of operands."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from normkit import internals
from normkit.backends.backend import Launcher, decline
from normkit.backends.prepared import Prepared, launcher_of
from normkit.backends.readable import readable
from normkit.backends.triton import TRITON, device
from normkit.backends.triton.channelwise import plan_planes
from normkit.backends.triton.plan import Plan
from normkit.backends.triton.rowwise import plan_rows
from normkit.backends.triton.running import plan_update
from normkit.spec import families, shapes
from normkit.spec.families import Family
from normkit.spec.layout import dense_strides, is_channels_last
from normkit.spec.operands import Extent, Operand, Operands, Results
from normkit.spec.options import Options, Rowwise
from normkit.spec.shapes import NeedsGrad, input_of

_PLANNERS: dict[Family, Callable[[Plan, Family, Any], None]] = {
    families.ROWWISE: plan_rows,
    families.CHANNEL_NORM: plan_rows,
    families.CHANNELWISE: plan_planes,
    families.PLANE_MOMENTS: plan_planes,
    families.PLANE_AFFINE: plan_planes,
    families.UPDATE: plan_update,
}


def _wants_channels_last(family: Family, name: str, x: Tensor) -> bool:
    return family.table[name].extent is Extent.INPUT and family.options_type is not Rowwise and is_channels_last(x)


def _is_fusable(family: Family, options: Any, modulation: Tensor, x: Tensor) -> bool:
    """Whether it has a value for each feature, and for each set or each run of consecutive rows."""
    shape = (1,) * (x.dim() - modulation.dim()) + tuple(modulation.shape)
    if family.by_rows:
        outer = x.dim() - len(options.normalized_shape)
        fusable = [(*x.shape[:axis], *[1] * (outer - axis), *x.shape[outer:]) for axis in range(outer + 1)]
    else:
        fusable = [(x.shape[0] if getattr(options, "per_sample", True) else 1, x.shape[1], *[1] * (x.dim() - 2))]
    return modulation.dim() > 0 and shape in fusable


def _is_read_in_place(family: Family, options: Any, name: str, tensor: Tensor, x: Tensor) -> bool:
    """Kernels step freely from row to row, and from one sample's parameters to the next. The rest must be dense."""
    extent, first = family.table[name].extent, 0
    if family.by_rows and extent in (Extent.INPUT, Extent.BROADCAST):
        first = max(0, tensor.dim() - len(options.normalized_shape))
    elif extent is Extent.PLANES or (extent is Extent.BROADCAST and tensor.dim() == x.dim()):
        first = 1
    dense = dense_strides(tensor, _wants_channels_last(family, name, x))
    has_strides = all(
        tensor.shape[axis] == 1 or tensor.stride(axis) == dense[axis] for axis in range(first, len(dense))
    )
    return has_strides and not tensor.is_neg() and not internals.is_lazy_zero(tensor)


class _Call:
    """A planned call. `on_copies` serves it instead when an operand is misaligned."""

    def __init__(
        self,
        family: Family,
        options: Options,
        present: dict[str, Tensor],
        dtypes: dict[Operand, torch.dtype],
        on_copies: Callable[[Collection[str], Operands], Results | None],
    ) -> None:
        self.device, self.on_copies = device.describe(present["x"].device), on_copies
        results = shapes.allocate(family, options, present, dtypes)
        plan = Plan(present | results, self.device.processors)
        _PLANNERS[family](plan, family, options)
        with contextlib.nullcontext() if self.device.number is None else torch.cuda.device(self.device.number):
            self.runner = device.Runner(plan, self.device)
        self.reads = [(name, plan.alignments.get(name, 1)) for name in present]
        self.results = [(name, tuple(t.shape), t.stride(), t.dtype) for name, t in results.items()]

    def run(self, operands: Any) -> Results | None:
        number, _, is_interpreted, allocate, current_number = self.device
        if current_number() != number:
            with torch.cuda.device(number):
                return self.run(operands)
        addresses, results = [], {}
        for name, alignment in self.reads:
            address = operands[name].data_ptr()
            if address % alignment:
                return self.on_copies((name,), operands)
            addresses.append(address)
        for name, shape, strides, dtype in self.results:
            result = results[name] = allocate(shape, strides, dtype)
            addresses.append(result.data_ptr())
        if is_interpreted:
            self.runner.interpret([*[operands[read[0]] for read in self.reads], *results.values()])
        else:
            self.runner.run(addresses)
        return results


class _Launcher:
    def __init__(self, family: Family, is_backward: bool) -> None:
        self.family, self.is_backward, self.launch = family, is_backward, launcher_of(family, self._prepare)

    def _prepare(self, options: Options, operands: Operands, needs_grad: NeedsGrad) -> Prepared:
        family, x = self.family, input_of(operands)
        present = {name: tensor for name, tensor in operands.items() if tensor is not None}
        dtypes = shapes.launch_results(family, options, operands, needs_grad, self.is_backward)
        modulations = [present[name] for name in family.modulations if name in present]
        if x.numel() == 0 or dtypes is None or not all(_is_fusable(family, options, each, x) for each in modulations):
            return decline
        on_copies = functools.partial(self._on_copies, options, needs_grad)
        unreadable = [name for name, t in present.items() if not _is_read_in_place(family, options, name, t, x)]
        if unreadable:
            return functools.partial(on_copies, unreadable)
        with TRITON.building():
            return _Call(family, options, present, dtypes, on_copies).run
        return decline

    def _on_copies(
        self, options: Options, needs_grad: NeedsGrad, names: Collection[str], operands: Any
    ) -> Results | None:
        """A misaligned operand is copied too, so that the order of the sums never depends on an address."""
        if any(self.family.table[name].is_updated for name in names):
            return None
        copies = {}
        for name in names:
            copy = readable(_wants_channels_last(self.family, name, operands["x"]), name, operands[name])
            copies[name] = copy.clone() if copy.data_ptr() == operands[name].data_ptr() else copy
        return self.launch(options, {**operands, **copies}, needs_grad)


def make_launcher(family: Family, is_backward: bool) -> Launcher:
    return _Launcher(family, is_backward).launch
