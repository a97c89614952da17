"""The kinds of function that kernels call.

`numba.njit` would optimize each one and make machine code for it before inlining it and doing both again. Here they
are only lowered. Likewise to save time, kernels unpack tuples, since Numba compiles each index.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from normkit.backends.cpu.simd.scalars import BUILTINS
from normkit.backends.cpu.simd.vector import HAS_STREAMING_STORES, I32, I64, LANES, call

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel never raises, and has no objects of Numba's to count references to.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "boundscheck": False, "no_rewrites": True}

_NEEDLESS_PASSES = "with_lifting", "inline_closure_likes", "inline_inlinables", "inline_overloads"

_REGISTERED: set[Callable[..., Any]] = set()
_ROUTINES: set[Callable[..., Any]] = set()


@functools.cache
def names_in(function: Callable[..., Any]) -> frozenset[str]:
    """Every attribute and global that the function mentions, or one that it calls does."""
    names = set(function.__code__.co_names)
    for name in function.__code__.co_names:
        called = function.__globals__.get(name)
        if callable(called) and called in _REGISTERED:
            names |= names_in(called)
    return frozenset(names)


class _UnoptimizedLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(compiler.CompilerBase):
    """Numba's own, without the passes for features that no kernel uses."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [(step, text) for step, text in pipeline.passes if step.name() not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]


@functools.cache
def lowered_for(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), {**_OPTIONS, "forceinline": function not in _ROUTINES})
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _UnoptimizedLibrary(target.codegen(), function.__qualname__)
    with_ours = FunctionType(function.__code__, function.__globals__ | BUILTINS, closure=function.__closure__)
    return compiler.compile_extra(typing, target, with_ours, arguments, None, flags, {}, library, _Pipeline)


def call_lowered(context: Any, builder: Any, lowered: Any, *values: Any) -> Any:
    return context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, values)[1]


def register(
    name: Callable[..., Any], typer: Callable[..., Any], emit: Callable[..., Any], by_literal: bool = False
) -> None:
    """In a kernel, `name(...)` has the type `typer(*types)`, and is `emit(context, builder, types, *values)`."""

    class Typing(AbstractTemplate):
        key, prefer_literal = staticmethod(name), by_literal

        def generic(self, arguments: tuple[Any, ...], keywords: Any) -> Any:
            result = typer(*arguments)
            return result and result(*arguments)

    _REGISTERED.add(name)
    infer_global(name, types.Function(Typing))
    lower_builtin(name, types.VarArg(types.Any))(
        lambda context, builder, signature, values: emit(context, builder, signature.args, *values)
    )


def linked(context: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """The function for these types, made part of the code that is being emitted."""
    lowered = lowered_for(function, tuple(arguments))
    context.add_linking_libs([lowered.library])
    return lowered


def _wrapped(function: Function, emit: Callable[..., Any]) -> Function:
    register(
        function,
        lambda *arguments: lowered_for(function, arguments).signature.return_type,
        lambda context, builder, kinds, *values: emit(context, builder, linked(context, function, kinds), *values),
    )
    return function


def helper(function: Function) -> Function:
    """Always inlined."""
    return _wrapped(function, call_lowered)


def routine(function: Function) -> Function:
    """Inlined only where LLVM sees fit, which is quicker to compile."""
    _ROUTINES.add(function)
    return helper(function)


def _loop(context: Any, builder: Any, lowered: Any, begin: Any, end: Any, first: Any, *others: Any) -> Any:
    carried, is_fold = cgutils.alloca_once_value(builder, first), lowered.signature.return_type != types.none

    def visit(index: Any, lanes: Any) -> None:
        result = call_lowered(context, builder, lowered, index, lanes, builder.load(carried), *others)
        if is_fold:
            builder.store(result, carried)

    leftover = builder.and_(builder.sub(end, begin), I64(LANES - 1))
    tail = builder.sub(end, leftover)
    with cgutils.for_range_slice(builder, begin, tail, I64(LANES)) as (index, _):
        visit(index, I64(LANES))
    with builder.if_then(cgutils.is_not_null(builder, leftover)):
        visit(tail, leftover)
    return builder.load(carried) if is_fold else context.get_dummy_value()


def each_vector(body: Function) -> Function:
    """Makes `body(index, lanes, *operands)` a loop over a range, which kernels call as `body(begin, end, *operands)`.

    The body is inlined twice, for whole vectors and for the tail, so the main loop holds no trace of tails.
    What it returns, if anything, is the first operand of its next call, and in the end the loop's result.
    """
    return _wrapped(body, _loop)


def one_of(functions: Mapping[int, Callable[..., Any]]) -> Callable[..., Any]:
    """A helper `(key, *arguments)` that calls one of the functions. The key must be a compile-time constant."""

    def chosen(key: int, *arguments: Any) -> Any:
        return functions[key](*arguments)

    def typer(key: Any, *arguments: Any) -> Any:
        is_known = isinstance(key, types.IntegerLiteral)
        return lowered_for(functions[key.literal_value], arguments).signature.return_type if is_known else None

    def emit(context: Any, builder: Any, kinds: Any, _: Any, *values: Any) -> Any:
        return call_lowered(context, builder, linked(context, functions[kinds[0].literal_value], kinds[1:]), *values)

    register(chosen, typer, emit, by_literal=True)
    return chosen


def parallel(body: Function) -> Function:
    """Makes `body(worker, args)` run on torch's thread pool. Kernels call it as `body(workers, args)`.

    Work and partial sums are divided by worker number and not by thread, so the bits of a result do not depend on how
    torch hands out the workers. The body sees the record frozen.
    """

    def emit(context: Any, builder: Any, kinds: Any, workers: Any, args: Any) -> Any:
        lowered = linked(context, body, (types.int64, kinds[1].frozen()))
        signature = ir.FunctionType(ir.VoidType(), [I64, I64, args.type])
        task = cgutils.get_or_insert_function(builder.module, signature, f"{lowered.fndesc.mangled_name}.task")
        if task.is_declaration:
            task.linkage = "internal"
            task.attributes.add("noinline")  # the caller changes the record
            inner = ir.IRBuilder(task.append_basic_block())
            with cgutils.for_range_slice(inner, task.args[0], task.args[1], I64(1)) as (worker, _):
                call_lowered(context, inner, lowered, worker, task.args[2])
            if HAS_STREAMING_STORES:  # which other threads might otherwise see late
                call(inner, "llvm.x86.sse.sfence", ir.VoidType(), [])
            inner.ret_void()
        with builder.if_else(builder.icmp_signed("==", workers, I64(1))) as (alone, together):
            with alone:
                builder.call(task, [I64(0), workers, args])
            with together:
                call(builder, "normkit_torch_parallel_for", I32, [I64(0), workers, I64(1), task, args])
        return context.get_dummy_value()

    register(body, lambda *_: types.none, emit)
    return body


def external(name: str, result: types.Type, *arguments: types.Type) -> Any:
    """A C function from the loader's table of symbols. Compiled code holds its name, and never an address."""
    return types.ExternalFunction(f"normkit_{name}", result(*arguments))
