"""The launchers. A call is checked and planned once for each signature, and its tensors' memory at every call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit.errors import BackendError
from normkit.internals import is_lazy_zero
from normkit.kernels.gpu.channelwise import ChannelwisePlan
from normkit.kernels.gpu.rowwise import RowwisePlan
from normkit.kernels.gpu.running import UpdatePlan
from normkit.kernels.readable import readable
from normkit.spec import checks, families, shapes
from normkit.spec.families import Family
from normkit.spec.layout import dense_strides, is_channels_last
from normkit.spec.operands import Extent, Operand, Operands, Results
from normkit.spec.options import Options, Rowwise
from normkit.spec.shapes import Wanted, input_of
from normkit.spec.signature import Cache, signature

_PLANS: dict[Family, Any] = {
    families.ROWWISE: RowwisePlan,
    families.CHANNEL_NORM: RowwisePlan,
    families.CHANNELWISE: ChannelwisePlan,
    families.PLANE_MOMENTS: ChannelwisePlan,
    families.PLANE_AFFINE: ChannelwisePlan,
    families.UPDATE: UpdatePlan,
}

_prepared = Cache()


def _is_read_in_place(
    family: Family, options: Any, row: Operand, tensor: Tensor, x: Tensor, channels_last: bool
) -> bool:
    """Kernels step freely from row to row, and from one sample's parameters to the next. The rest must be dense."""
    first = 0
    if family.by_rows and row.extent in (Extent.INPUT, Extent.BROADCAST):
        first = max(0, tensor.dim() - len(options.normalized_shape))
    elif row.extent is Extent.PLANES or (row.extent is Extent.BROADCAST and tensor.dim() == x.dim()):
        first = 1
    dense = dense_strides(tensor, channels_last)
    return all(tensor.shape[axis] == 1 or tensor.stride(axis) == dense[axis] for axis in range(first, tensor.dim()))


class _Call:
    def __init__(self, family: Family, is_backward: bool, options: Options, operands: Operands, wanted: Wanted) -> None:
        self.family, self.options, self.is_backward = family, options, is_backward
        self.results = (
            shapes.gradients(family, operands, wanted) if is_backward else shapes.outputs(family, options, operands)
        )
        x, self.plan = input_of(operands), None
        # For each operand: its layout, whether its strides will do, and how many elements of storage it reaches over.
        self.reads: dict[str, tuple[bool, bool, int]] = {}
        self.is_possible = x.numel() > 0
        for name, tensor in operands.items():
            if tensor is not None:
                row = family.table[name]
                channels_last = (
                    row.extent is Extent.INPUT and family.options_type is not Rowwise and is_channels_last(x)
                )
                fits = _is_read_in_place(family, options, row, tensor, x, channels_last)
                self.reads[name] = channels_last, fits, checks.reach_of(tensor)
                self.is_possible &= not row.is_updated or (fits and tensor.dtype is not torch.float64)

    def __call__(self, operands: Any) -> Results | None:
        tensors = {}
        for name, (channels_last, fits, reach) in self.reads.items():
            tensor = operands[name]
            has_memory = (tensor.storage_offset() + reach) * tensor.itemsize <= tensor.untyped_storage().nbytes()
            if not (fits and has_memory) or tensor.is_neg() or is_lazy_zero(tensor):
                if self.family.table[name].is_updated:
                    return None
                tensor = readable(channels_last, name, tensor)
            tensors[name] = tensor
        results = shapes.allocate(self.family, self.options, operands, self.results)
        tensors |= results
        if self.plan is None:
            self.plan = _PLANS[self.family](self.family, self.options, tensors)
        (self.plan.backward if self.is_backward else self.plan.forward)(tensors)
        return results


def _launch(family: Family, is_backward: bool, options: Options, operands: Operands, wanted: Wanted) -> Results | None:
    key = signature(operands, family, options, wanted)
    call = _prepared.get(key)
    if call is None:
        checks.call(family, options, operands)
        call = _prepared.add(key, _Call(family, is_backward, options, operands, wanted))
    return call(operands) if call.is_possible else None


def make_launcher(family: Family, is_backward: bool) -> Callable[[Options, Operands, Wanted], Results | None]:
    if family not in _PLANS:
        raise BackendError(f"the triton backend has no {family.name} kernel")
    return functools.partial(_launch, family, is_backward)
