"""torch's own operator for the norm, with the formula for what is fused around it."""

from functools import partial
from typing import Any

import torch

from normkit.backends.backend import Backend, Launcher, decline
from normkit.backends.native.norms import planned
from normkit.backends.prepared import Prepared, launcher_of
from normkit.backends.tensors import limit_of_kernels
from normkit.spec.families import CHANNELWISE, Family
from normkit.spec.operands import Operands
from normkit.spec.shapes import NeedsGrad, input_of


class _Native(Backend):
    """torch's operators bring their derivatives, so it has launchers for the forward pass alone."""

    implementation = "torch"

    def why_unsupported(self, family: Family, options: Any, operands: Operands) -> str | None:
        if (reason := super().why_unsupported(family, options, operands)) is not None:
            return reason
        if family is CHANNELWISE:
            return "torch may refuse eps=0" if options.eps == 0 else None
        # The tracing ONNX exporter has no rms_norm.
        has_operator = options.divisor == "std" or (options.divisor == "rms" and not torch.jit.is_tracing())
        return None if has_operator else "torch has no operator for this norm"

    def make_launcher(self, family: Family, is_backward: bool) -> Launcher:
        return launcher_of(family, partial(self._prepare, family))

    def _prepare(self, family: Family, options: Any, operands: Operands, needs_grad: NeedsGrad) -> Prepared:
        is_usual = input_of(operands).numel() > 0 and limit_of_kernels(family, options, operands) is None
        is_served = is_usual and self.why_unsupported(family, options, operands) is None
        return planned(family, options, operands) if is_served else decline


# torch has no masks, and its Local Response Norm overflows.
NATIVE = _Native(
    "native",
    families="rowwise channel_norm channelwise",
    operands="""
        x branch_scale residual weight bias scale shift skip prelu gate mean variance
        running_mean running_var num_batches_tracked skipped_updates
    """,
    options="""
        normalized_shape eps divisor groups unit_offset out_dtype act negative_slope gate_act gate_first sum_dtype
        round_to per_sample fixed momentum x_is_output
    """,
)
