"""The table of operands. One formula holds them all:

    h = residual + branch_scale · x
    y = act(norm(h) · scale + shift + skip) · gate_act(gate)

Checks, schemas, fake outputs, saved tensors, gradient buffers and the kernels' records derive from these rows. A new
operand or result costs a row, a line of `reference/fusion.py`, and a line each way in each backend that declares it.
"""

import enum
import sys
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Operands = Mapping[str, Tensor | None]  # by name; None or no entry for an absent one
Results = dict[str, Tensor]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)


class Extent(enum.IntEnum):
    """An operand's shape, given that of x."""

    INPUT = 0  # the same
    BROADCAST = 1  # any that broadcasts against it
    FEATURES = 2  # the normalized axes of a rowwise norm, or else (C,)
    POSITIONS = 3  # x without its channels
    PLANES = 4  # (sets, C): a row for each sample or segment, or one for the whole batch
    STATISTICS = 5  # see `shapes.py`
    COUNTER = 6  # ()
    TWO_COUNTERS = 7  # (2,)
    STREAMS = 8  # (3, N)
    TAPE = 9  # the numbers that a tape is played on, in one row
    ANY = 10


class Operand(NamedTuple):
    name: str
    extent: Extent
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    is_parameter: bool = False  # float64 only beside float64 input
    widens: Literal["h", "y"] | None = None  # the result that a wider dtype widens
    has_gradient: bool = True  # a result that has one is returned to the caller; the others serve backward
    # Whether backward needs it. "with_act": only to recompute what an activation or a gate was applied to.
    # "held": outside autograd's saved tensors, so that an optimizer may step it before backward, as with torch's bias.
    kept: Literal["always", "with_act", "held", "never"] = "always"
    is_updated: bool = False  # in place, so no copy can stand in for it
    # Of a result:
    given_with: str | None = None  # the operand without which there is none
    dtype_option: str | None = None  # sets its dtype. Unless it does, the operands that widen it decide


def _constant(name: str, extent: Extent, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> Operand:
    return Operand(name, extent, dtypes, has_gradient=False)


X = Operand("x", Extent.INPUT, widens="h")
BRANCH_SCALE = Operand("branch_scale", Extent.BROADCAST, widens="h")
RESIDUAL = Operand("residual", Extent.INPUT, widens="h", kept="never")  # h is kept in its place
WEIGHT = Operand("weight", Extent.FEATURES, is_parameter=True)
BIAS = Operand("bias", Extent.FEATURES, is_parameter=True, kept="held")
SCALE = Operand("scale", Extent.BROADCAST, widens="y")
SHIFT = Operand("shift", Extent.BROADCAST, widens="y")
SKIP = Operand("skip", Extent.INPUT, widens="y", kept="with_act")
PRELU = Operand("prelu", Extent.BROADCAST, is_parameter=True)  # learned negative slopes of a leaky ReLU
FLOOR = Operand("floor", Extent.FEATURES, is_parameter=True)  # a rule's result is raised to it
GATE = Operand("gate", Extent.INPUT, widens="y")
MASK = _constant("mask", Extent.POSITIONS, (torch.bool,))
SEGMENTS = _constant("segments", Extent.POSITIONS, (torch.int64,))  # for x of (rows, C): the set of each row

# Fixed statistics, to normalize with. Backward finds them in the saved statistics, since they may have moved by then.
MEAN, VARIANCE = (
    _constant(name, Extent.FEATURES)._replace(is_parameter=True, kept="never") for name in ("mean", "variance")
)

# Running statistics, to update.
RUNNING = tuple(
    operand._replace(kept="never", is_updated=True)
    for operand in (
        MEAN._replace(name="running_mean"),
        VARIANCE._replace(name="running_var"),
        _constant("num_batches_tracked", Extent.COUNTER, (torch.int64, *FLOAT_DTYPES)),
        _constant("skipped_updates", Extent.TWO_COUNTERS, (torch.int64,)),
    )
)

# What a pooling rule decided: y = max((x − centre)·scale + shift, floor).
_WIDE = torch.float64, torch.float32
RULE_TABLES = tuple(Operand(name, Extent.PLANES, _WIDE) for name in ("centre", "scale", "shift", "floor"))
# What it decided from. No kernel reads this: it ties the two passes together in autograd's graph.
MOMENTS = Operand("moments", Extent.STATISTICS, _WIDE, kept="never")
# In backward, how x acts through its moments: dx gains (x − centre)·dx_factor + dx_offset.
THROUGH_MOMENTS = tuple(_constant(name, Extent.PLANES, (torch.float64,)) for name in ("dx_factor", "dx_offset"))

# The tensors that a recorded rule takes. Backward needs only their shapes, since it finds their values in TAPE_INPUTS.
ARGUMENTS = tuple(
    Operand(sys.intern(f"argument_{index}"), Extent.ANY, (*FLOAT_DTYPES, torch.int64), kept="held")
    for index in range(8)
)

# The count, mean and biased variance of each stream's earlier frames.
STATE = _constant("state", Extent.STREAMS, _WIDE)

# Results.
NEXT_STATE = STATE._replace(name="next_state", kept="never")
H = Operand("h", Extent.INPUT, widens="y", given_with="residual", dtype_option="sum_dtype")
Y = Operand("y", Extent.INPUT, kept="never", dtype_option="out_dtype")
BIAS_COPY = _constant("bias_copy", Extent.FEATURES)  # a launcher may give it, which saves the call an operator
ROW_STATISTICS = _constant("statistics", Extent.STATISTICS, (torch.float32,))
PLANE_STATISTICS = _constant("statistics", Extent.STATISTICS, (torch.float64,))
TAPE_INPUTS = PLANE_STATISTICS._replace(extent=Extent.TAPE)  # those, and then the values of the ARGUMENTS


def gradient_of(operand: Operand) -> Operand:
    return _constant(sys.intern(f"d{operand.name}"), operand.extent, operand.dtypes)
