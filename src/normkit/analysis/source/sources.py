"""The syntax tree of a function, and what else it tells about itself."""

import ast
import functools
import inspect
import linecache
import site
from collections import defaultdict
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

Definition = ast.FunctionDef | ast.Lambda

_INSTALLED = *site.getsitepackages(), site.getusersitepackages()


@functools.lru_cache(maxsize=64)
def _definitions_in(text: str) -> dict[tuple[str, int], list[Definition]]:
    """By name and first line."""
    found: dict[tuple[str, int], list[Definition]] = defaultdict(list)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            found[node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno].append(node)
        elif isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
    return found


def definitions_of(function: FunctionType) -> list[Definition]:
    """Empty if there is no source, as for code typed at a prompt. Several if lambdas share a line."""
    code = function.__code__
    try:
        found = _definitions_in("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:  # the file has been edited since
        return []
    return found.get((code.co_name, code.co_firstlineno), [])


def package_of(function: FunctionType) -> str:
    """The dotted name of the module that defines it."""
    return function.__globals__.get("__name__") or ""


def is_installed(function: FunctionType) -> bool:
    """Whether an installed package defines it."""
    return function.__code__.co_filename.startswith(_INSTALLED)


def function_of(member: Any) -> Any:
    """What a property or a special kind of method runs. Anything else is given back."""
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    if isinstance(member, (functools.partialmethod, functools.cached_property)):
        return member.func
    return member.fget if isinstance(member, property) else member


def methods_of(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Those of the class and its bases that are not overridden, and its properties, without their decorators."""
    members: dict[str, Any] = {name: member for base in kind.__mro__[::-1] for name, member in vars(base).items()}
    for name, member in members.items():
        function = function_of(member)
        if isinstance(function, FunctionType) and isinstance(function := inspect.unwrap(function), FunctionType):
            yield name, function


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from codes_in(nested)


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def can_be_closed(module: nn.Module, name: str) -> bool:
    """Not a property, a method that is called on the class, nor one that Python or torch calls."""
    member = inspect.getattr_static(module, name)
    is_method = isinstance(member, (FunctionType, functools.partialmethod)) and name not in vars(module)
    return is_method and not name.startswith("__") and not hasattr(nn.Module, name)


def flags_of(function: Any) -> dict[str, bool]:
    """The parameters whose default is True or False."""
    parameters = inspect.signature(function).parameters.items()
    return {name: parameter.default for name, parameter in parameters if type(parameter.default) is bool}
