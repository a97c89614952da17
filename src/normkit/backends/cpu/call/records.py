"""The layout of the records that Python and the compiled code share. Every field is one 8-byte word."""

import sys
import typing

from normkit.spec.activations import ACTIVATIONS
from normkit.spec.families import FAMILIES, RECORDED
from normkit.spec.operands import BIAS_COPY, FLOAT_DTYPES, Operand
from normkit.spec.options import Divisor

# What compiled code tells its caller. After REFUSED nothing has changed, and Python finds out why.
DONE, REFUSED, RAISED, OUT_OF_MEMORY = range(4)

# Each value that a constant option may have, as a number.
CODES = {
    value: code
    for code, value in enumerate((False, True, None, *ACTIVATIONS, *typing.get_args(Divisor), *FLOAT_DTYPES))
}
REAL, INTEGER, SHAPE, TAPE, CONSTANT = range(5)  # the kinds of option

# The axes outside a row that the rowwise kernels can step along: one, and another for each operand that broadcasts.
AXES = 1 + max(len(family.modulations) for family in FAMILIES)

# One tensor of a call. The first six words are DLPack's DLTensor.
SLOT = (
    *("data", "device", "format", "shape", "strides", "byte_offset"),
    *("object", "name", "role"),
    *(f"step_{axis}" for axis in range(AXES)),  # in elements, from one row or sample to the next
    "span",  # the consecutive rows that share its values; for a rule's tensor, its elements
    "sums",  # where in a worker's scratch the gradient's sums lie
)
_FAMILIES = *FAMILIES, RECORDED
OPERANDS = (*dict.fromkeys(sys.intern(name) for family in _FAMILIES for name in family.table), BIAS_COPY.name)
assert len(OPERANDS) <= 64  # each has a bit in one word

_OPTIONS = {field.name: field.kind for family in _FAMILIES for field in family.fields}
REAL_OPTIONS = tuple(name for name, kind in _OPTIONS.items() if kind == "real")

# A call: a slot for each operand, then these, then whatever a family's kernels add.
CALL = (
    *_OPTIONS,
    *("rank", "first_feature", "end_feature"),  # the axes of x, and which of them are normalized or the channels
    *("elements", "features", "rows"),  # rows: the elements for each feature
    *("samples", "positions", "sets", "channels_last"),  # a set is the samples that share statistics
    *("is_tight", "sums_size", "least_span", *(f"size_{axis}" for axis in range(AXES))),
    "workers",
    "streams",  # whether the results go past the caches
    "plan",
)
CALL_START = len(OPERANDS) * len(SLOT)
SPARE_START = CALL_START + len(CALL)
CALL_WORDS = SPARE_START + 24

# What one builtin knows. Most are Python objects. Names and constants are known by identity, so strings are interned.
CONTEXT = (
    *("none", "tensor_type", "parameter_type", "float_type", "int_type"),
    *("handle_word", "keys_word", "lazy_keys"),
    *("names", "roles", "constants", "plans", "make_plan", "make_readable"),
    *("by_rows", "has_row_statistics", "advises_huge_pages", "streams_from", "options", "option_count"),
)
OPTION = "kind", "word", "lowest", "highest", "may_be_none"

# A remembered call. All are Python objects.
SHORTCUT = (
    *("none", "int_type", "error_type", "x_name", "nothing"),
    *("module_type", "tables", "items", "questions", "keywords", "operand_questions"),
    *("launcher", "options", "operands", "needs_grad", "saving", "finish"),
)

# What serves one kind of call. `steps` are the addresses of further kernels, and `passes` those of further plans.
PLAN = (
    *("driver", "results", "result_count"),
    *("steps", "step_count", "sweeping_steps", "last_step", "least_values", "passes"),
)
RESULT = "name", "role", "dtype", "owner"  # the owner is the operand whose gradient it is

# A role is an operand's row of the table in one word: its slot, then its extent, then these flags.
ROLE_BITS = 8
IS_UPDATED, IS_GRADIENT = 1 << 2 * ROLE_BITS, 2 << 2 * ROLE_BITS


def role_of(operand: Operand, is_gradient: bool = False) -> int:
    flags = IS_UPDATED * operand.is_updated | IS_GRADIENT * is_gradient
    return OPERANDS.index(operand.name) | operand.extent << ROLE_BITS | flags
