"""From a Python function to an object file: Numba types and lowers it, and LLVM optimizes the whole once."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from normkit.backends.cpu.simd.functions import call_lowered, lowered_for
from normkit.backends.cpu.simd.vector import I64, TARGET


def compile_function(function: Callable[..., Any], arguments: Sequence[types.Type], symbol: str) -> bytes:
    """An object file that exports `symbol`, a C function which returns a word: `function`'s result, or 0.

    It also exports the word `{symbol}_linked`, which stays 0 unless the linker has resolved every symbol.
    """
    machine = _machine()
    return bytes(machine.emit_object(optimized(function, arguments, symbol, machine)))


def _machine() -> Any:
    triple, processor, features = TARGET
    relocation = "static" if triple.startswith("x86") else "default"  # as Numba has it
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


def optimized(function: Callable[..., Any], arguments: Sequence[types.Type], symbol: str, machine: Any) -> Any:
    with global_compiler_lock, _without_garbage_collection():
        context = cpu_target.target_context
        context.refresh()
        lowered = lowered_for(function, tuple(arguments))
        wrapper = context.create_module(symbol)
        exported = ir.Function(wrapper, ir.FunctionType(I64, [*map(context.get_value_type, arguments)]), symbol)
        builder = ir.IRBuilder(exported.append_basic_block())
        result = call_lowered(context, builder, lowered, *exported.args)
        builder.ret(I64(0) if lowered.signature.return_type == types.none else result)

        module = binding.parse_assembly(str(wrapper))
        module.link_in(lowered.library._get_module_for_linking(), preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    # LLVM fills in no outside address unless it has found them all, and does not tell us whether it has.
    module.link_in(
        binding.parse_assembly(f"declare i64 @normkit_malloc(i64) @{symbol}_linked = constant ptr @normkit_malloc")
    )
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return module


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba allocates enough to set off several full collections, each of which walks all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
