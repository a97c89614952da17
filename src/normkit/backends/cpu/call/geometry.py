"""Sizes and strides, read at each call. `spec/shapes.py` says the same for tensors that have no memory."""

from normkit.backends.cpu.call import cpython, records
from normkit.backends.cpu.call.arguments import Arguments, padded, words_at
from normkit.backends.cpu.call.cpython import Words
from normkit.backends.cpu.call.records import AXES, CODES, IS_GRADIENT
from normkit.backends.cpu.call.tensors import Slot, extent_of, rank_of, slot_of
from normkit.backends.cpu.simd.functions import helper, routine
from normkit.backends.cpu.simd.record import WORDS, Record, address_of, on_stack
from normkit.spec.operands import Extent

INPUT, BROADCAST, FEATURES, POSITIONS, PLANES, STATISTICS, COUNTER, TWO_COUNTERS, STREAMS, TAPE, ANY = map(int, Extent)

MOST_DIMENSIONS = 64  # torch's own limit
axes_on_stack = on_stack(WORDS, MOST_DIMENSIONS)

# A reduced gradient's sums, in float32 elements for each column: one table in float32 and two in float64.
SUMS_PER_COLUMN = 5

_STD = CODES["std"]
_STEPS = 8 * records.SLOT.index("step_0")
_SIZES = 8 * (records.CALL_START + records.CALL.index("size_0"))


@helper
def measure_input(call: Arguments, context: Record, x: Slot) -> bool:
    """Reads the sizes of the call from x. False if it does not suit the options, or is empty."""
    rank = call.rank = rank_of(x)
    first, end = 1, 2
    if context.by_rows:
        first, end = rank - cpython.tuple_size(call.normalized_shape), rank
    if not 0 <= first < end <= rank <= MOST_DIMENSIONS:
        return False
    features, rows, outer_axes, channels_last = 1, 1, 0, not context.has_row_statistics
    for axis in range(rank):
        size = x.shape[axis]
        if first <= axis < end:
            features *= size
            if context.by_rows and size != cpython.as_int(cpython.tuple_item(call.normalized_shape, axis - first)):
                return False
        elif size != 1:
            rows *= size
            outer_axes += 1
            channels_last &= axis == 0 or 0 < x.strides[first] < x.strides[axis]
    if features * rows == 0 or features % max(1, call.groups) != 0:
        return False
    call.first_feature, call.end_feature, call.features, call.rows = first, end, features, rows
    call.elements, call.samples, call.positions = features * rows, x.shape[0], rows // x.shape[0]
    call.sets = call.num_segments or (call.samples if call.per_sample or context.has_row_statistics else 1)
    call.channels_last = channels_last and features > 1 and call.positions > 1
    call.is_tight = not context.by_rows or outer_axes > AXES
    return True


@routine
def expected_shape(call: Arguments, context: Record, extent: int, shape: Words) -> int:
    """Fills in the shape of any extent but BROADCAST and ANY, and gives its rank."""
    if extent == STATISTICS:
        if context.has_row_statistics:
            shape[0], shape[1], shape[2] = 3 if call.divisor == _STD else 1, call.groups, call.rows
        else:
            shape[0], shape[1], shape[2] = 3, call.sets, call.groups or call.features
        return 3
    if extent == PLANES or extent == STREAMS:  # noqa: SIM109 (Numba would compile a loop)
        shape[0], shape[1] = (call.sets, call.features) if extent == PLANES else (3, call.samples)
        return 2
    if extent == TAPE:
        shape[0] = cpython.as_int(cpython.tuple_item(call.tape, 0))
        return 1
    shape[0], rank = 2, int(extent == TWO_COUNTERS)
    for axis in range(call.rank):
        if extent == INPUT or extent == (FEATURES if call.first_feature <= axis < call.end_feature else POSITIONS):
            shape[rank] = slot_of(call, 0).shape[axis]
            rank += 1
    return rank


@routine
def dense_strides(rank: int, shape: Words, channels_last: bool, strides: Words) -> None:
    step = shape[1] if channels_last else 1
    for axis in range(rank - 1, -1, -1):
        if channels_last and axis == 1:
            strides[axis] = 1
        else:
            strides[axis] = step
            step *= shape[axis]


@helper
def is_fusable_broadcast(call: Arguments, context: Record, slot: Slot) -> bool:
    """Whether it has a value for each feature, and for each set or each run of consecutive rows."""
    missing, span, varies = call.rank - rank_of(slot), 1, False
    for axis in range(call.rank - 1, -1, -1):
        size, own = slot_of(call, 0).shape[axis], slot.shape[axis - missing] if axis >= missing else 1
        if call.first_feature <= axis < call.end_feature:
            expected = size
        elif not context.by_rows:
            expected = call.sets if axis == 0 else 1
        else:
            varies |= own != 1
            expected = size if varies else 1
            span *= 1 if varies else size
        if own != expected:
            return False
    slot.span = span
    return 0 <= missing < call.rank and call.num_segments == 0  # a scalar promotes by other rules


@routine
def has_its_shape(call: Arguments, context: Record, slot: Slot) -> bool:
    if extent_of(slot.role) == BROADCAST:
        return is_fusable_broadcast(call, context, slot)
    if extent_of(slot.role) == ANY:
        slot.span = 1
        for axis in range(rank_of(slot)):
            slot.span *= slot.shape[axis]
        return True
    shape = axes_on_stack()
    matches = expected_shape(call, context, extent_of(slot.role), shape) == rank_of(slot)
    for axis in range(rank_of(slot)):
        matches = matches and slot.shape[axis] == shape[axis]
    slot.span = call.rows
    return matches


@routine
def has_its_strides(call: Arguments, context: Record, slot: Slot) -> bool:
    """Kernels step freely from row to row, and from one sample's parameters to the next. The rest must be dense."""
    extent, rank, strides, first = extent_of(slot.role), rank_of(slot), axes_on_stack(), 0
    if extent == PLANES:
        first = 1
    elif (extent == BROADCAST and not context.by_rows) or (extent <= BROADCAST and not call.is_tight):
        first = max(0, call.first_feature - (call.rank - rank))
    if first == 1 and slot.shape[0] > 1 and not context.by_rows:
        slot.step_0 = slot.strides[0]
    dense_strides(rank, slot.shape, extent == INPUT and call.channels_last != 0, strides)
    matches = True
    for axis in range(first, rank):
        matches &= slot.shape[axis] == 1 or slot.strides[axis] == strides[axis]
    return matches


@helper
def stride_along(call: Arguments, slot: Slot, axis: int) -> int:
    """Along an axis of x, and 0 where the operand broadcasts."""
    own = axis - call.rank + rank_of(slot)
    return slot.strides[own] if extent_of(slot.role) <= BROADCAST and own >= 0 and slot.shape[own] > 1 else 0


@helper
def arrange_rows(call: Arguments, roles: Words, count: int) -> None:
    """Merges the axes outside the row wherever every operand allows it, and gives each reduced gradient its sums.

    At most AXES remain: either x has no more, or everything is dense and only a broadcast keeps two axes apart.
    """
    sizes, last = words_at(address_of(call) + _SIZES), -1
    for kept in range(AXES):
        sizes[kept] = 1
    for axis in range(call.first_feature - 1, -1, -1):
        size = slot_of(call, 0).shape[axis]
        merges = last >= 0
        for index in range(count if merges else 0):
            slot = slot_of(call, roles[index])
            merges &= stride_along(call, slot, axis) == words_at(address_of(slot) + _STEPS)[last] * sizes[last]
        if size > 1 and not merges:
            last += 1
            for index in range(count):
                slot = slot_of(call, roles[index])
                words_at(address_of(slot) + _STEPS)[last] = stride_along(call, slot, axis)
        sizes[max(last, 0)] *= size

    call.least_span = call.rows
    for index in range(count):
        slot = slot_of(call, roles[index])
        if slot.role & IS_GRADIENT and extent_of(slot.role) != INPUT:
            slot.sums, call.least_span = call.sums_size, min(call.least_span, slot.span)
            call.sums_size += SUMS_PER_COLUMN * row_pitch(call)


@helper
def row_pitch(call: Arguments) -> int:
    """The length of a scratch row. A whole vector may start at any column."""
    return padded(call.features) + padded(1)
