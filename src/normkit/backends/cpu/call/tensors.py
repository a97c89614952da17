"""Taking a tensor's pointer. Every pointer that a kernel sees is taken here, and `geometry.py` checks its extent."""

from typing import Any

from numba import types

from normkit.backends.cpu.call import cpython, records
from normkit.backends.cpu.call.arguments import Arguments, words_at
from normkit.backends.cpu.call.cpython import Object, Words
from normkit.backends.cpu.call.records import ROLE_BITS
from normkit.backends.cpu.simd.functions import external, helper, routine
from normkit.backends.cpu.simd.record import WORD, WORDS, Record, RecordType, address_of, at_address, in_order, on_stack
from normkit.backends.cpu.tuning import HUGE_PAGES_FROM

Slot = Any  # for annotations

_slot_at = at_address(RecordType(in_order(dict.fromkeys(records.SLOT, WORD) | {"shape": WORDS, "strides": WORDS})))
_SLOT_BYTES = 8 * len(records.SLOT)
_ROLE_MASK = (1 << ROLE_BITS) - 1

_describe = external("dltensor_from_py_object", types.int32, WORD, WORD)
_storage_bytes = external("aoti_torch_get_storage_size", types.int32, WORD, WORDS)
_storage_offset = external("aoti_torch_get_storage_offset", types.int32, WORD, WORDS)
_empty_strided = external("aoti_torch_empty_strided", types.int32, WORD, WORDS, WORDS, *[types.int32] * 3, WORDS)
_delete = external("aoti_torch_delete_tensor_object", types.int32, WORD)
_wrap = external("wrap_tensor", WORD, WORD)
_advise = external("madvise", types.int32, WORD, WORD, types.int32)

_DLPACK_CPU, _TORCH_CPU = 1, 0
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14

one_word = on_stack(WORDS, 1)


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
    handle, size, offset = slot.object + 8 * context.handle_word, one_word(), one_word()
    if words_at(words_at(handle)[0])[context.keys_word] & context.lazy_keys:
        return False
    if _storage_bytes(handle, size) != 0 or _storage_offset(handle, offset) != 0:
        return False
    last = offset[0]
    for axis in range(rank_of(slot)):
        last += (slot.shape[axis] - 1) * slot.strides[axis]
    return slot.data != offset[0] * item_size(slot) and (last + 1) * item_size(slot) <= size[0]


@helper
def new_tensor(slot: Slot, dtype: int, rank: int, shape: Words, strides: Words) -> Object:
    """Uninitialized, and described in the slot. This takes a third of the time of `torch.empty_like`."""
    handle = one_word()
    if _empty_strided(rank, shape, strides, dtype, _TORCH_CPU, -1, handle) != 0:
        return cpython.raise_memory_error()
    tensor = _wrap(handle[0])
    _delete(handle[0])
    if tensor:
        _describe(tensor, address_of(slot))
    return tensor


@helper
def prefer_huge_pages(slot: Slot, elements: int) -> None:
    """As NumPy does. Faulting fresh memory in 4 KiB at a time takes several times as long as a kernel that fills it."""
    size = elements * item_size(slot)
    if size >= HUGE_PAGES_FROM:
        start = (slot.data + _HUGE_PAGE - 1) & -_HUGE_PAGE
        _advise(start, ((slot.data + size) & -_HUGE_PAGE) - start, _MADV_HUGEPAGE)  # a refusal does not matter
