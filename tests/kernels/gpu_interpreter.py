"""Adjustments to Triton's interpreter, and an audit of the accesses that it makes."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from normkit.backends.cache import cache
from normkit.backends.triton import device
from normkit.spec.checks import reach_of

_BUILDER = interpreter.interpreter_builder


def round_like_a_gpu():
    """The interpreter truncates to bfloat16, where the hardware rounds to nearest."""
    cast = InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, target):
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, source, target)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    InterpreterBuilder.cast_impl = rounding_cast


def hurry():
    """The interpreter patches `triton.language` again at each call inside a kernel, and finds overflows that it then
    does not report. Those take most of its time."""
    _BUILDER.options = dataclasses.replace(_BUILDER.options, sanitize_overflow=False)
    call, modules = InterpretedFunction.__call__, set()

    def quick_call(function, *args, **kwargs):
        if function.fn.__module__ in modules:
            return function.rewrite()(*args, **kwargs)
        modules.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    InterpretedFunction.__call__ = quick_call


@contextlib.contextmanager
def replanned(owner, name, value):
    """Changes something that plans depend on."""
    with mock.patch.object(owner, name, value), mock.patch.dict(cache, clear=True):
        yield


class _Accesses:
    """Those of one launch. The interpreter runs its programs in order, on the host's memory, and so forgives much."""

    def __init__(self, at):
        self.tensors = {name: tensor for name, tensor in at._asdict().items() if tensor is not None}
        self.reads, self.writes, self.ends = [], [], set()

    def add(self, found, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)].astype(np.int64)
        if addresses.size:
            spans = {n: (t.data_ptr(), t.data_ptr() + (reach_of(t) - 1) * t.itemsize) for n, t in self.tensors.items()}
            owners = [name for name, (low, high) in spans.items() if low <= addresses.min() <= addresses.max() <= high]
            assert owners, "an access lies beyond every tensor"
            self.ends.update(name for name in owners if spans[name][1] == addresses.max())
            found.append((addresses, _BUILDER.grid_idx[0] if pointers.data.size == 1 else None))

    def assert_no_race(self):
        """One thread makes all of a program's scalar stores. Any other order of accesses is left to chance."""
        written = np.concatenate([addresses for addresses, _ in self.writes] or [[]])
        assert len(np.unique(written)) == len(written), "an address is written twice"
        scalars = {(addresses[0], program) for addresses, program in self.writes if program is not None}
        read = [addresses for addresses, program in self.reads if (addresses[0], program) not in scalars]
        assert not np.isin(np.concatenate(read or [[]]), written).any(), "an address is both read and written"


def _as_64_bits(convert):
    def wide(argument):
        is_size = type(argument) is int
        return tl.tensor(TensorHandle(np.array([argument]), tl.int64), tl.int64) if is_size else convert(argument)

    return wide


def _checked_constancy(block, lengths):
    runs = block.handle.data.reshape(-1, int(lengths[0]))
    assert block.shape[1] == 1 and (runs == runs[:, :1]).all(), "a false hint"
    return block


@contextlib.contextmanager
def audited(processors, last_program_only=False):
    """Splits work as for so many multiprocessors, and fails on a stray access, a race or a false hint to the compiler.

    Fresh memory holds NaN, so that a value which was never written shows. With `last_program_only` the tensors may be
    huge, and any 32-bit overflow fails too. Gives a list with each launch's accesses.
    """
    launches = []
    run, load, store = GridExecutor.__call__, _BUILDER.create_masked_load, _BUILDER.create_masked_store

    def launch(executor, at, index_type, *arguments):
        launches.append(_Accesses(at))
        with contextlib.ExitStack() as stack:
            if index_type == tl.int64:  # the interpreter would choose each size's type by its value
                stack.enter_context(mock.patch.object(interpreter, "_implicit_cvt", _as_64_bits(convert)))
            if last_program_only:
                (programs,), executor = executor.grid, GridExecutor(executor.fn, executor.arg_names, (1,))
                only_last = lambda *_: setattr(_BUILDER, "grid_idx", (programs - 1, 0, 0))  # noqa: E731
                strict = dataclasses.replace(_BUILDER.options, sanitize_overflow=True, debug=True)
                stack.enter_context(mock.patch.multiple(_BUILDER, set_grid_idx=only_last, options=strict))
            run(executor, at, index_type, *arguments)
        launches[-1].assert_no_race()

    def checked_load(pointers, mask, *rest):
        launches[-1].add(launches[-1].reads, pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers, values, mask, *rest):
        launches[-1].add(launches[-1].writes, pointers, mask)
        return store(pointers, values, mask, *rest)

    def patch_core(language, scope):
        patch(language, scope)
        scope.set_attr(language, "max_constancy", _checked_constancy)

    def allocate(shape, strides, dtype):
        fresh = torch.empty_strided(shape, strides, dtype=dtype)
        return fresh if last_program_only else fresh.fill_(255 if dtype is torch.uint8 else torch.nan)

    convert, patch = interpreter._implicit_cvt, interpreter._patch_lang_core
    stand_in = device.Device(None, processors, True, allocate, lambda: None)
    with (
        replanned(device, "describe", lambda _: stand_in),
        mock.patch.object(GridExecutor, "__call__", launch),
        mock.patch.object(interpreter, "_patch_lang_core", patch_core),
        mock.patch.multiple(_BUILDER, create_masked_load=checked_load, create_masked_store=checked_store),
    ):
        yield launches
