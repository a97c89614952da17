"""Both passes and the rule between them as one launch, on the CPU, with the rule played from a tape.

`pooled.py` says what this computes, and serves every call that this declines.
"""

from typing import Any

import torch
from torch import Tensor

from normkit import fallback, internals
from normkit.backends.cpu import CPU
from normkit.ops.engine import run_directly
from normkit.ops.modulation import aligned_shape, fitted, is_per_plane
from normkit.ops.privacy import collects_per_sample_gradients
from normkit.ops.purity import is_constant, is_pure
from normkit.ops.rules import BoundRule
from normkit.ops.select import usual_backend
from normkit.ops.tapes import NAMES, tape_for
from normkit.reference.running import Running
from normkit.spec.families import CHANNELWISE, RECORDED
from normkit.spec.operands import ARGUMENTS, KERNEL_DTYPES, PLAIN_TYPES
from normkit.spec.options import Channelwise, Recorded
from normkit.spec.shapes import count_sets, output_dtype

_DTYPES = frozenset(ARGUMENTS[0].dtypes)


def _is_ordinary(bound: BoundRule, present: list[Tensor], operands: Any, running: Running | None) -> bool:
    x = operands["x"]
    if internals.is_watched() or type(x) is not Tensor or usual_backend(x.device) is not CPU:
        return False
    if x.is_nested or x.dim() < 2 or x.dtype not in KERNEL_DTYPES or len(present) > len(NAMES):
        return False
    for tensor in present:
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in _DTYPES or tensor.is_nested:
            return False
    # A checkpoint's repeat leaves these out, so they must not be what makes the launcher decline.
    for buffer in running[:-1] if running else ():
        if buffer is not None and not (type(buffer) in PLAIN_TYPES and buffer.is_contiguous()):
            return False
    is_pure_call = is_pure(bound.rule) and is_constant(tuple(bound.constants))
    must_be_seen = collects_per_sample_gradients(present) or torch.is_anomaly_enabled()
    return is_pure_call and not must_be_seen and fallback.why_off("rules") is None


def _axes_of(modulation: Tensor | None, operands: Any) -> Any:
    """Its sizes along the samples and the channels. False unless it has just those, and so can join the tables."""
    if modulation is None:
        return None
    is_table = modulation.is_floating_point() and "segments" not in operands and is_per_plane(modulation, operands["x"])
    return is_table and tuple(aligned_shape(modulation, operands["x"])[:2])  # type: ignore[index]


def run_recorded(
    bound: BoundRule,
    options: Channelwise,
    operands: Any,
    running: Running | None,
    floor: Tensor | None,
    by_batch: bool,
    in_turn: bool,
) -> Tensor | None:
    """None, with nothing changed, unless the call is an ordinary one of a rule that can be recorded."""
    given, operands = operands, dict(operands)
    x, scale, shift = operands["x"], operands.pop("scale", None), operands.pop("shift", None)
    tensors, constants = (*bound.tensors, floor, scale, shift), tuple(bound.constants)
    present = [tensor for tensor in tensors if tensor is not None]
    if not _is_ordinary(bound, present, operands, running):
        return None
    if False in (modulation := (_axes_of(scale, operands), _axes_of(shift, operands))):
        return None
    has_grad, planes = torch.is_grad_enabled(), (count_sets(options, x), x.shape[1])
    shapes = tuple([t if t is None else (t.shape, has_grad and t.requires_grad) for t in tensors])
    arguments = has_grad and x.requires_grad, shapes, constants, (*map(type, constants),), modulation
    if (tape := tape_for(bound.rule, planes, *arguments, bool(running), by_batch, in_turn)) is None:
        return None
    for index in tape.unused:
        present[index] = present[index].detach()
    operands.update(zip(NAMES, present))  # noqa: B905 (there are more names)
    operands |= running.operands() if running else {}
    dtype = output_dtype(CHANNELWISE, options, given) if any(modulation) else options.out_dtype
    fused = options.act, options.negative_slope, running.momentum if running else 0.0, dtype, options.num_segments
    call: Any = Recorded(tape, *fused, floor is not None, options.per_sample), operands
    if "prelu" in operands and (call := fitted(RECORDED, *call)) is None:
        return None
    results = run_directly(CPU, RECORDED, *call)
    return results and results["y"]  # type: ignore[return-value]
