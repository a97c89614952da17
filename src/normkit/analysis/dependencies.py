"""Everything that a module's forward can reach by name: attributes, methods, children, globals and their like.

A recorded graph stands for the forward only while all of these are the objects that they were.
"""

import dis
import enum
import functools
import numbers
import re
import sys
from collections.abc import Callable, Iterator
from operator import call, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from normkit.analysis.functions import is_torchs
from normkit.internals import calls_forward_alone
from normkit.ops.shortcuts import Guards

_INERT = (type(None), numbers.Number, bytes, range, slice, type(...), enum.Enum, Tensor)
# Packages whose functions and objects neither change with time nor leave a trace.
_STEADY = {"torch", "numpy", "builtins", "math", "_operator", "itertools", "functools", "_functools", "typing"}
_STEADY |= {"abc", "collections", "contextlib", "numbers"}
_UNSTEADY_NAMES = {"print", "open", "input", "globals", "exec", "eval", "distributed", "random"}
_MUTATORS = {
    "setattr",
    "delattr",
    "next",
    "append",
    "extend",
    "insert",
    "pop",
    "remove",
    "clear",
    "update",
    "setdefault",
}
_MUTATORS |= {"popitem", "discard", "sort", "reverse", "__setattr__", "__setitem__"}
_LISTS_CHILDREN = {"children", "named_children", "modules", "named_modules", "_modules"}
_MOST_ITEMS, _MOST_OBJECTS = 64, 400


class _Code(NamedTuple):
    """What some code, and the code nested in it, holds."""

    names: set[str]
    global_names: set[str]
    strings: set[str]
    stores: set[str]  # its instructions that set anything but a local variable


@functools.lru_cache(maxsize=4096)
def _read_code(code: CodeType) -> _Code:
    steps = list(dis.get_instructions(code))
    stores = {step.opname for step in steps if re.fullmatch("(STORE|DELETE)_(ATTR|SUBSCR|SLICE|GLOBAL)", step.opname)}
    stores |= {"nonlocal" for step in steps if step.opname == "STORE_DEREF" and step.argval in code.co_freevars}
    global_names = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    strings = {value for value in code.co_consts if type(value) is str and value.isidentifier()}
    found = _Code(set(code.co_names), global_names, strings, stores)
    for nested in (value for value in code.co_consts if type(value) is CodeType):
        for own, more in zip(found, _read_code(nested), strict=True):
            own |= more
    return found


@functools.lru_cache(maxsize=256)
def _member_getter(kind: type) -> Callable[[str], Any]:
    return vars(kind).get


def _own_classes(kind: type) -> Iterator[type]:
    return (base for base in kind.__mro__ if base not in (nn.Module, object))


def names_in_methods(kind: type) -> set[str]:
    """The names in a class's forward and in the methods that it calls, without torch's own."""
    names, pending = set(), {"forward"}
    while pending:
        names |= pending
        members = [vars(base).get(name) for base in _own_classes(kind) for name in pending]
        functions = [member for member in members if type(member) is FunctionType and not is_torchs(member)]
        functions += [inner for outer in functions if type(inner := vars(outer).get("__wrapped__")) is FunctionType]
        pending = {name for function in functions for name in _read_code(function.__code__).names} - names
    return names


def _package_of(value: Any) -> str:
    if type(value) is FunctionType:
        return value.__globals__.get("__name__", "").partition(".")[0]
    owner = getattr(value, "__module__", None) if callable(value) else None
    return (owner or type(getattr(value, "__self__", value)).__module__).partition(".")[0]


class Dependencies:
    """It errs towards too many: each name in the code is looked up on each object that the code can reach."""

    def __init__(self, module: nn.Module) -> None:
        self.names = {"forward", "__call__"}
        self.skip_reason: str | None = None  # why this forward must never be recorded
        self._stores = self._reaches_state = False
        self._helpers: list[str] = []  # the functions through which the scan has come, from the forward on
        self._strings: set[str] = set()  # these may name an attribute or a key that is absent now
        self._reads: dict[tuple[int, Any], tuple[Callable[[Any], Any], Any, Any]] = {}  # a getter, its key, the value
        self._children: list[nn.Module] = []
        self._own: dict[str, Any] = {}  # kept apart, since a reference to the module's attributes would be a cycle
        seen: dict[int, Any] = {id(module): module}
        self._holders: list[Any] = [module]  # the objects on which names are looked up
        self._seen, scanned = seen, (0, 0)
        while scanned != (len(self.names) + len(self._strings), len(seen)):
            scanned = len(self.names) + len(self._strings), len(seen)
            for holder in list(self._holders):
                self._scan(holder, holder is module)
        if self._stores and self._reaches_state:
            self._refuse("may change objects outside the module")
        self._getters, self._keys, self._values = zip(*self._reads.values(), strict=True)
        self._own_values = tuple(self._own.values())
        del self._seen, self._holders, self._reads

    def hold(self, module: nn.Module) -> bool:
        """Whether the module's forward would find what it found then."""
        return (
            all(map(is_, map(module.__dict__.get, self._own), self._own_values))
            and self.are_unchanged()
            and (not self._children or all(map(calls_forward_alone, self._children)))
        )

    def add_to(self, guards: Guards) -> None:
        """What `hold` checks, beyond the module's own attributes."""
        for child in self._children:
            guards.keep_neighbour(child)
        for getter, key, value in zip(self._getters, self._keys, self._values, strict=True):
            # Without the bound getters, modules of one class ask of the same objects, which then stay in the cache.
            if type(getter) is functools.partial:
                guards.expect(value, getter.func, *getter.args, key)
            elif type(table := getattr(getter, "__self__", None)) is not dict:
                guards.expect(value, getter, key)
            elif id(table) not in guards.tables:
                guards.expect(value, dict.get, table, key)

    def are_unchanged(self) -> bool:
        """Whether all that lies outside the module's own attributes is as it was."""
        return all(map(is_, map(call, self._getters, self._keys), self._values))

    def _read(self, source: Any, getter: Callable[[Any], Any], key: Any, follow: bool = True) -> None:
        if (id(source), key) not in self._reads:
            value = getter(key)
            self._reads[id(source), key] = getter, key, value
            if follow:
                self._reach(value)

    def _read_item(self, mapping: dict[Any, Any], key: Any) -> None:
        if isinstance(mapping.get(key), ModuleType):  # an import stays as it is
            self._reach(mapping[key])
        else:
            self._read(mapping, mapping.get, key)

    def _read_attribute(self, source: Any, name: str, follow: bool = True) -> None:
        self._read(source, functools.partial(getattr, source), name, follow)

    def _refuse(self, reason: str) -> None:
        who = f"`{self._helpers[1]}`, which it calls," if len(self._helpers) > 1 else "it"
        self.skip_reason = self.skip_reason or f"its forward is not provably one of the norms: {who} {reason}"

    def _reach(self, value: Any) -> None:
        if type(value) is str:
            self._strings.add(value)
        elif len(self._seen) > _MOST_OBJECTS:
            self._refuse("reaches too much other code")
        elif not isinstance(value, _INERT) and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._explore(value)

    def _explore(self, value: Any) -> None:
        parts: Any = ()
        if isinstance(value, (tuple, frozenset, list, set)):
            parts = self._items(value)
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, *value.keywords.values()
        elif isinstance(value, (staticmethod, classmethod, MethodType, property)):
            parts = [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
        elif isinstance(value, (dict, ModuleType, SimpleNamespace, nn.Module)):
            self._reaches_state |= isinstance(value, (dict, SimpleNamespace))
            self._holders.append(value)
            if isinstance(value, nn.Module):
                self._children.append(value)
                self._read_attribute(value, "__class__", follow=False)
        elif (package := _package_of(value)) not in _STEADY and package in sys.stdlib_module_names:
            self._refuse("may issue warnings" if "warn" in package else f"uses {package}")
        elif type(value) is FunctionType:
            if package not in _STEADY or value.__globals__["__name__"].startswith("torch.nn.modules"):
                self._helpers.append(value.__name__)
                self._enter(value)
                self._helpers.pop()
            else:  # one of torch's decorators
                parts = [vars(value).get("__wrapped__")]
        elif package not in _STEADY:
            self._reaches_state |= not callable(value)
            self._holders.append(value)
        elif hasattr(value, "__setitem__") and not isinstance(value, type):
            self._refuse(f"uses a {type(value).__name__}, which may change unseen")
        for part in parts:
            self._reach(part)

    def _items(self, items: Any) -> Any:
        if len(items) > _MOST_ITEMS:
            self._refuse("uses a long collection")
            return ()
        if isinstance(items, (list, set)):
            before = items.copy()
            self._read(items, lambda _: len(items) == len(before) and all(map(is_, items, before)), None)
            self._reaches_state = True
        return items

    def _enter(self, function: FunctionType) -> None:
        names, global_names, strings, stores = _read_code(function.__code__)
        self.names |= names
        if is_torchs(function):  # of its globals, only the namespaces that patches are made in
            global_names = global_names & {"F", "torch"}
        else:
            self._strings |= strings
            self._stores |= bool(stores or names & _MUTATORS)
            if stores & {"STORE_GLOBAL", "DELETE_GLOBAL", "nonlocal"}:
                self._refuse("sets a variable outside itself")
            self._read_attribute(function, "__code__", follow=False)
        for name in names & _UNSTEADY_NAMES:
            self._refuse(f"uses {name}")
        for name in global_names & function.__globals__.keys():
            self._read_item(function.__globals__, name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._read_attribute(cell, "cell_contents")
        self._reach((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))

    def _scan(self, holder: Any, is_root: bool) -> None:
        if isinstance(holder, dict):
            is_by_name = all(type(key) is str for key in holder) and not self.names & {"items", "values", "keys"}
            self._read(holder, lambda size: len(holder) == size, len(holder))
            for key in list(self._strings if is_by_name else self._items(tuple(holder))):
                self._read_item(holder, key)
            return
        names, attributes = self.names | self._strings, getattr(holder, "__dict__", {})
        if isinstance(holder, ModuleType):
            # Each check costs a small call time, so those packages count as fixed, but for the functions of layers.
            is_fixed = holder.__name__.partition(".")[0] in _STEADY and holder is not nn.functional
            for name in names & attributes.keys():
                if not is_fixed:
                    self._read_item(attributes, name)
                elif isinstance(attributes[name], ModuleType):
                    self._reach(attributes[name])
            return
        members = self._scan_class(holder if isinstance(holder, type) else type(holder), names)
        if isinstance(holder, type):
            return
        if isinstance(holder, nn.Module):
            children = holder._modules
            is_container = isinstance(holder, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
            is_container |= not self.names.isdisjoint(_LISTS_CHILDREN)
            for name in list(children) if is_container else names & children.keys():
                self._read_item(children, name)
            if is_container or "hasattr" in self.names or "getattr" in self.names:
                self._read(children, lambda size: len(children) == size, len(children))
        # An attribute may be set later that hides a method, or that the code only asks for.
        asked = self._strings if "hasattr" in self.names or "getattr" in self.names else set()
        for name in (names & attributes.keys()) | members | asked:
            if name in ("forward", "__call__") and isinstance(holder, nn.Module):
                continue
            if not is_root:
                self._read_item(attributes, name)
            elif name not in self._own and not isinstance(attributes.get(name), Tensor):
                self._own[name] = attributes.get(name)
                self._reach(self._own[name])

    def _scan_class(self, kind: type, names: set[str]) -> set[str]:
        """Notes the members of those names, in each class that has or could override one. Gives their names."""
        classes, found = list(_own_classes(kind)), set()
        for depth, base in enumerate(classes):
            for name in names & vars(base).keys():
                found.add(name)
                for nearer in classes[: depth + 1]:
                    self._read(nearer, _member_getter(nearer), name)
        return found
