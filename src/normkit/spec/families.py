"""The families of norms: which operands and options each takes, and which results it gives."""

from collections.abc import Container

import torch

from normkit.spec import operands as rows
from normkit.spec.operands import Extent, Operand, gradient_of
from normkit.spec.options import Channelwise, LocalResponse, Recorded, Rowwise, fields_of


class Family:
    """Forward takes `inputs` and gives `outputs`.

    Backward takes the inputs and the outputs that were kept, the outputs' gradients, and `for_backward`. It
    gives a gradient for each input that is named in `needs_grad`.
    """

    def __init__(
        self,
        name: str,
        options_type: type,
        inputs: tuple[Operand, ...],
        outputs: tuple[Operand, ...],
        for_backward: tuple[Operand, ...] = (),
        by_rows: bool = False,
    ) -> None:
        self.name, self.options_type, self.fields = name, options_type, fields_of(options_type)
        self.by_rows = by_rows  # otherwise x is (N, C, *)
        self.inputs, self.outputs = inputs, outputs
        for_backward = *[gradient_of(result) for result in outputs if result.has_gradient], *for_backward
        kept = [operand for operand in (*inputs, *outputs) if operand.kept != "never"]
        self.backward_inputs = (*kept, *for_backward)
        self.gradients = {operand.name: gradient_of(operand) for operand in inputs if operand.has_gradient}
        self.table = {row.name: row for row in (*inputs, *outputs, *for_backward, *self.gradients.values())}
        self.operator_inputs = tuple(row for row in inputs if not row.is_updated)  # operators are functional
        # Kernels read these as float32 vectors, so float64 is beyond them.
        self.streamed = frozenset(
            name
            for name, row in self.table.items()
            if torch.float16 in row.dtypes and row.extent not in (Extent.COUNTER, Extent.ANY)
        )
        self.modulations = tuple(operand.name for operand in inputs if operand.extent is Extent.BROADCAST)

    def results_for(self, present: Container[str]) -> list[Operand]:
        """What forward gives for operands of these names."""
        return [row for row in self.outputs if row.given_with is None or row.given_with in present]

    def __repr__(self) -> str:
        return self.name


_EPILOGUE = rows.WEIGHT, rows.BIAS, rows.SCALE, rows.SHIFT, rows.SKIP, rows.PRELU

# LayerNorm, RMSNorm and L2Norm.
ROWWISE = Family(
    "rowwise",
    Rowwise,
    (rows.X, rows.BRANCH_SCALE, rows.RESIDUAL, *_EPILOGUE, rows.GATE),
    (rows.Y, rows.ROW_STATISTICS, rows.H),
    by_rows=True,
)

# The same over the channels of planar input.
CHANNEL_NORM = Family("channel_norm", Rowwise, (rows.X, *_EPILOGUE), (rows.Y, rows.ROW_STATISTICS))

# The same over the channels of all positions so far, for x of (N, C, T).
CUMULATIVE = Family("cumulative", Rowwise, (*CHANNEL_NORM.inputs, rows.STATE), (*CHANNEL_NORM.outputs, rows.NEXT_STATE))

# Batch, Instance and Group Norm.
CHANNELWISE = Family(
    "channelwise",
    Channelwise,
    (rows.X, *_EPILOGUE, rows.MASK, rows.SEGMENTS, rows.MEAN, rows.VARIANCE, *rows.RUNNING),
    (rows.Y, rows.PLANE_STATISTICS),
)

# The passes before and after a pooling rule.
PLANE_MOMENTS = Family(
    "plane_moments",
    Channelwise,
    (rows.X, rows.MASK, rows.SEGMENTS),
    (rows.PLANE_STATISTICS._replace(has_gradient=True),),
)
PLANE_AFFINE = Family(
    "plane_affine",
    Channelwise,
    (rows.X, *rows.RULE_TABLES, rows.SKIP, rows.PRELU, rows.MASK, rows.SEGMENTS, rows.MOMENTS),
    (rows.Y,),
    for_backward=rows.THROUGH_MOMENTS,
)

# The update of running statistics alone. x holds the moments, as (3·sets, C).
UPDATE = Family("update", Channelwise, (rows.X._replace(dtypes=rows.PLANE_STATISTICS.dtypes), *rows.RUNNING), ())

LOCAL_RESPONSE = Family("local_response", LocalResponse, (rows.X,), (rows.Y,))

FAMILIES = (ROWWISE, CHANNEL_NORM, CUMULATIVE, CHANNELWISE, PLANE_MOMENTS, PLANE_AFFINE, UPDATE, LOCAL_RESPONSE)

# Both passes around a rule, as one call. A backend is selected for it, but no kernel has this name.
RULE = Family("rule", Channelwise, (*CHANNELWISE.inputs, rows.FLOOR), (rows.Y,))

# The same as one launch. It has no operator, since whatever watches operators must see the rule's own.
RECORDED = Family(
    "recorded",
    Recorded,
    (rows.X, rows.SKIP, rows.PRELU, rows.MASK, rows.SEGMENTS, *rows.RUNNING, *rows.ARGUMENTS),
    (rows.Y, rows.TAPE_INPUTS),
)
