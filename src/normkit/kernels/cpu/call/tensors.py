"""Taking a tensor's pointer. Every pointer that a kernel sees is taken here, and `geometry.py` checks its extent."""

from typing import Any

from numba import types

from normkit.kernels.cpu.call import cpython, records
from normkit.kernels.cpu.call.arguments import Arguments
from normkit.kernels.cpu.call.cpython import Object, Words
from normkit.kernels.cpu.call.records import ROLE_BITS
from normkit.kernels.cpu.simd.functions import external, helper, routine
from normkit.kernels.cpu.simd.record import WORD, WORDS, Record, RecordType, address_of, at_address, in_order, on_stack
from normkit.kernels.cpu.tuning import HUGE_PAGES_FROM

Slot = Any  # for annotations

_slot_at = at_address(RecordType(in_order(dict.fromkeys(records.SLOT, WORD) | {"shape": WORDS, "strides": WORDS})))
_SLOT_BYTES = 8 * len(records.SLOT)
_ROLE_MASK = (1 << ROLE_BITS) - 1

_describe = external("dltensor_from_py_object", types.int32, WORD, WORD)
_storage_bytes = external("aoti_torch_get_storage_size", types.int32, WORDS, WORDS)
_storage_offset = external("aoti_torch_get_storage_offset", types.int32, WORDS, WORDS)
_advise = external("madvise", types.int32, WORD, WORD, types.int32)

_DLPACK_CPU = 1
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14

one_word, four_words = on_stack(WORDS, 1), on_stack(WORDS, 4)


@helper
def slot_of(call: Arguments, role: int) -> Slot:
    return _slot_at(address_of(call) + (role & _ROLE_MASK) * _SLOT_BYTES)


@helper
def extent_of(role: int) -> int:
    return role >> ROLE_BITS & _ROLE_MASK


@helper
def rank_of(slot: Slot) -> int:
    return slot.format & 0xFFFFFFFF


@helper
def dtype_of(slot: Slot) -> int:
    """DLPack's code, bits and lanes."""
    return slot.format >> 32


@helper
def item_size(slot: Slot) -> int:
    return slot.format >> 43 & 0x1F


@routine
def view(context: Record, slot: Slot, tensor: Object) -> bool:
    """Describes a plain, strided CPU tensor in the slot. False for anything else."""
    kind = cpython.type_of(tensor)
    if kind != context.tensor_type and kind != context.parameter_type:
        return False
    if _describe(tensor, address_of(slot)) != 0:
        cpython.clear_error()
        return False
    slot.object = tensor
    slot.data += slot.byte_offset
    return slot.device & 0xFFFFFFFF == _DLPACK_CPU


@routine
def holds_its_values(context: Record, slot: Slot) -> bool:
    """False for a negated view, a zero gradient without memory, and a view of storage that was freed or shrunk."""
    negated = cpython.call_with_one(context.is_neg, slot.object)
    implementation = cpython.attribute(slot.object, context.implementation) if negated else 0
    is_plain = implementation != 0 and cpython.is_true(negated) == 0
    handle, size, offset = one_word(), one_word(), one_word()
    handle[0] = cpython.as_int(implementation) if is_plain else 0  # torch's C++ tensor is that one pointer
    cpython.release(negated)
    cpython.release(implementation)
    if not is_plain or _storage_bytes(handle, size) != 0 or _storage_offset(handle, offset) != 0:
        cpython.clear_error()
        return False
    last = offset[0]
    for axis in range(rank_of(slot)):
        last += (slot.shape[axis] - 1) * slot.strides[axis]
    return slot.data != offset[0] * item_size(slot) and (last + 1) * item_size(slot) <= size[0]


@routine
def new_tensor(context: Record, model: Slot, result: Record, rank: int, shape: Words, strides: Words) -> Object:
    """`empty_like` is the faster way, where the model is just what is wanted."""
    is_alike = dtype_of(model) == result.format and rank_of(model) == rank
    for axis in range(rank):
        is_alike = is_alike and model.shape[axis] == shape[axis] and model.strides[axis] == strides[axis]
    if is_alike:
        return cpython.call_with_one(context.empty_like, model.object)
    arguments, tensor = four_words(), 0
    sizes, steps = cpython.new_tuple_of(shape, rank), cpython.new_tuple_of(strides, rank)
    if sizes != 0 and steps != 0:
        arguments[0], arguments[1], arguments[2], arguments[3] = model.object, sizes, steps, result.dtype
        tensor = cpython.call_with(context.new_empty_strided, arguments, 3, context.dtype_keyword)
    cpython.release(sizes)
    cpython.release(steps)
    return tensor


@helper
def prefer_huge_pages(slot: Slot, elements: int) -> None:
    """As NumPy does. Faulting fresh memory in 4 KiB at a time takes several times as long as a kernel that fills it."""
    size = elements * item_size(slot)
    if size >= HUGE_PAGES_FROM:
        start = (slot.data + _HUGE_PAGE - 1) & -_HUGE_PAGE
        _advise(start, ((slot.data + size) & -_HUGE_PAGE) - start, _MADV_HUGEPAGE)  # a refusal does not matter
