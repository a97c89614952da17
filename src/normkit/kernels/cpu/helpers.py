"""Functions that kernels call, always inlined.

`numba.njit` would optimize each one and make machine code for it before inlining it and doing both again. Skipping
that takes a fifth off the time to the first result. Likewise kernels unpack tuples, since Numba compiles each index.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from normkit.kernels.cpu.vector import I64, LANES

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel never raises or allocates: an exception in a cfunc is only printed.
OPTIONS = {"error_model": "numpy", "_nrt": False, "boundscheck": False, "no_rewrites": True}

HELPERS: set[Callable[..., Any]] = set()


class _InlinedLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), {**OPTIONS, "forceinline": True})
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _InlinedLibrary(target.codegen(), function.__qualname__)
    return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library)


def _call(context: Any, builder: Any, lowered: Any, *values: Any) -> Any:
    return context.call_internal(builder, lowered.fndesc, lowered.signature, values)


def _register(
    name: Callable[..., Any],
    resolve: Callable[[Sequence[Any]], Any],
    emit: Callable[..., Any],
    by_literal: bool = False,
) -> None:
    """In a kernel, a call of `name` is what `emit` makes of the function that `resolve` compiles for its types."""

    class Typing(AbstractTemplate):
        key, prefer_literal = staticmethod(name), by_literal

        def generic(self, arguments: tuple[Any, ...], keywords: Any) -> Any:
            lowered = resolve(arguments)
            return lowered and lowered.signature.return_type(*arguments)

    infer_global(name, types.Function(Typing))

    @lower_builtin(name, types.VarArg(types.Any))
    def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lowered = resolve(signature.args)
        context.add_linking_libs([lowered.library])
        return emit(context, builder, lowered, *values[by_literal:])


def helper(function: Function) -> Function:
    HELPERS.add(function)
    _register(function, lambda arguments: _lowered(function, tuple(arguments)), _call)
    return function


def _loop(context: Any, builder: Any, lowered: Any, begin: Any, end: Any, first: Any, *others: Any) -> Any:
    carried, is_fold = cgutils.alloca_once_value(builder, first), lowered.signature.return_type != types.none

    def visit(index: Any, lanes: Any) -> None:
        result = _call(context, builder, lowered, index, lanes, builder.load(carried), *others)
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
    HELPERS.add(body)
    _register(body, lambda arguments: _lowered(body, tuple(arguments)), _loop)
    return body


def one_of(functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """A helper `(index, *arguments)` that calls one of the functions. The index must be a compile-time constant."""

    def chosen(index: int, *arguments: Any) -> Any:
        return functions[index](*arguments)

    def resolve(arguments: Sequence[Any]) -> Any:
        index, *rest = arguments
        return (
            _lowered(functions[index.literal_value], tuple(rest)) if isinstance(index, types.IntegerLiteral) else None
        )

    _register(chosen, resolve, _call, by_literal=True)
    return chosen
