"""Whether a pooling rule computes from its arguments alone, so that a recording can stand in for it."""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

Guard = tuple[dict[str, Any], str, Any]  # a namespace, a name, and the object that it must keep

_BUILTINS = "abs all any bool enumerate float int isinstance len list map max min range reversed sum tuple zip"
_MODULES = "torch", "torch.nn.functional", "math", "normkit", "normkit.extend"
# These read or change something that no recorded operator shows.
_UNSEEN = "tolist numpy data_ptr untyped_storage register_hook backward grad autograd distributed compiler jit seed"
_QUESTIONS = "is_", "get_", "are_", "set_", "initial_", "manual_", "__"
_OUTSIDE = "IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR"
_CONSTANT_TYPES = frozenset((bool, int, float, str, type(None)))
_MOST_FUNCTIONS = 8  # of one definition, which may run anew at each call

_known: dict[CodeType, dict[FunctionType, list[Guard] | None]] = {}


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANT_TYPES


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _steps(inner)


def _add_guards(function: FunctionType, guards: list[Guard]) -> bool:
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if function.__closure__ is not None or not is_constant(defaults):
        return False
    for step in _steps(function.__code__):
        name, namespace = step.argval, function.__globals__
        if step.opname in _OUTSIDE:
            return False
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and (name in _UNSEEN.split() or name.startswith(_QUESTIONS)):
            return False
        if step.opname != "LOAD_GLOBAL" or any(guard[0] is namespace and guard[1] == name for guard in guards):
            continue
        if name not in namespace:
            if name not in _BUILTINS.split():
                return False
            continue
        guards.append((namespace, name, value := namespace[name]))
        if isinstance(value, FunctionType):
            is_known = _add_guards(value, guards)
        elif isinstance(value, ModuleType):
            is_known = value.__name__ in _MODULES
        else:
            is_ours = isinstance(value, type) and value.__module__.startswith(("torch", "normkit.reference"))
            is_known = is_ours or is_constant(value)
        if not is_known:
            return False
    return True


def _guards_of(rule: FunctionType) -> list[Guard] | None:
    known = _known.get(rule.__code__) or _known.setdefault(rule.__code__, {})
    if rule not in known and len(known) < _MOST_FUNCTIONS:
        guards: list[Guard] = []
        known[rule] = guards if _add_guards(rule, guards) else None
    return known.get(rule)


def is_pure(rule: Any) -> bool:
    """False, too, once a global that it reads has changed."""
    guards = _guards_of(rule) if type(rule) is FunctionType and rule.__closure__ is None else None
    if guards is None:
        return False
    for namespace, name, value in guards:  # noqa: SIM110 (a generator takes twice as long)
        if namespace.get(name) is not value:
            return False
    return True
