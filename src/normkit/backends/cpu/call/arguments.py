"""The call's record as kernels see it, and the services of the process that they may use."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from numba import types

from normkit.backends.cpu.call import records
from normkit.backends.cpu.call.variants import Alias, Variant
from normkit.backends.cpu.simd.formats import ELEMENTS
from normkit.backends.cpu.simd.functions import external, helper
from normkit.backends.cpu.simd.record import WORD, WORDS, Fields, RecordType, at_address, in_order
from normkit.backends.cpu.tuning import ELEMENTS_PER_WORKER

Arguments = Any  # for annotations in kernels

FLOATS, DOUBLES = types.CPointer(types.float32), types.CPointer(types.float64)
PLAN = RecordType(in_order(dict.fromkeys(records.PLAN, WORD) | {"steps": WORDS, "passes": WORDS}))
plan_at = at_address(PLAN)

_WIDEST_VECTOR = 32
_CACHE_LINE = 64


class Signature(NamedTuple):
    """Each module of kernels has one, as `SIGNATURE`."""

    spare: Mapping[str, types.Type]  # the fields that it adds to the call's record
    tile: RecordType | None = None  # what its steps take before the record


def _word_of(operand: str, field: str = "data") -> int:
    return records.OPERANDS.index(operand) * len(records.SLOT) + records.SLOT.index(field)


def _untyped_fields(spare: Mapping[str, types.Type]) -> Fields:
    own = {name: types.float64 if name in records.REAL_OPTIONS else WORD for name in records.CALL} | {"plan": PLAN}
    fields = {**in_order(own, records.CALL_START), **in_order(spare, records.SPARE_START)}
    assert records.SPARE_START + len(spare) <= records.CALL_WORDS
    for name in records.OPERANDS:
        fields |= {f"{name}_{field}": (_word_of(name, field), WORD) for field in records.SLOT}
    return fields


def record_type(variant: Variant, spare: Mapping[str, types.Type]) -> RecordType:
    """Each tensor `t` of the variant gives a pointer `t` and a constant `has_t`. `t_data` is its bare address."""
    fields, constants = dict(_untyped_fields(spare)), {}
    for name, value in variant.items():
        if isinstance(value, int):
            constants[name] = value
            continue
        owner, dtype = value if isinstance(value, Alias) else (name, value)
        pointer = types.CPointer(ELEMENTS[dtype]) if isinstance(dtype, torch.dtype) else types.none
        # A name that is no operand's has only a dtype, and its address is never used.
        fields[name] = _word_of(owner if owner in records.OPERANDS else "x"), pointer
        constants[f"has_{name}"] = dtype is not None
    return RecordType(fields, constants)


def types_of(function: Any, variant: Variant) -> tuple[types.Type, ...]:
    """The argument types of a driver `(args)` or a step `(tile, args)`."""
    spare, tile = sys.modules[function.__module__].SIGNATURE
    record = record_type(variant, spare)
    return (record,) if function.__code__.co_argcount == 1 else (tile.frozen(), record.frozen())


words_at, floats_at, doubles_at = at_address(WORDS), at_address(FLOATS), at_address(DOUBLES)

allocate_zeros = external("calloc", WORD, WORD, WORD)
allocate = external("malloc", WORD, WORD)
free = external("free", types.void, WORD)


@helper
def aligned(address: int) -> int:
    """Within an allocation that has `SLACK` bytes to spare."""
    return (address + _CACHE_LINE - 1) & -_CACHE_LINE


SLACK = _CACHE_LINE


@helper
def padded(width: int) -> int:
    """The length of a scratch table, which kernels may read and write in whole vectors."""
    return (width + _WIDEST_VECTOR - 1) & -_WIDEST_VECTOR


@helper
def share_of(worker: int, workers: int, tasks: int) -> tuple[int, int]:
    """The worker's first task, and its end."""
    return tasks * worker // workers, tasks * (worker + 1) // workers


@helper
def count_workers(threads: int, elements: int) -> int:
    return max(1, min(threads, elements // ELEMENTS_PER_WORKER))
