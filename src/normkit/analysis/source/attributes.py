"""The attributes of real objects as values, and the record of where followed values end up."""

import enum
import functools
import inspect
from collections.abc import Callable, Collection
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from normkit.analysis.source.events import Event, Place, Record
from normkit.analysis.source.functions import METADATA, REACHING_IN, Builtins
from normkit.analysis.source.interpreter import Arguments, matching
from normkit.analysis.source.sources import closure_of, package_of
from normkit.analysis.source.values import (
    CONTAINERS,
    UNKNOWN,
    Bag,
    Bound,
    Closure,
    Data,
    Held,
    Known,
    Method,
    Output,
    Super,
    Value,
    as_sequence,
    constant,
    is_setting,
    items,
    known,
    leaves,
    members,
    one,
    outputs_in,
    things_in,
    union,
)


class Attributes(Builtins):
    """An attribute that holds a constant may be changed later, so it is unknown unless `is_fixed(module, name)`."""

    def __init__(
        self,
        model: nn.Module,
        layers: Collection[nn.Module],
        norms: Collection[nn.Module],
        is_fixed: Callable[[nn.Module, str], bool],
    ) -> None:
        self._record = Record()
        self.stored: set[str] = set()  # the names of attributes that the model sets as it runs
        self.relied_on: dict[tuple[nn.Module, str], None] = {}  # the fixed attributes that were read

        self._holding: dict[int, tuple[Any, bool]] = {}  # by identity; the object is kept so that its id stays its own
        self._layers, self._norms, self._is_fixed = set(layers), set(norms), is_fixed
        self._followed = self._layers | self._norms
        self._relevant = {module for module in model.modules() if not self._followed.isdisjoint(module.modules())}
        holders = {module for module in model.modules() if any(map(self._holds_relevant, _attributes_of(module)))}
        self._relevant |= {module for module in model.modules() if not holders.isdisjoint(module.modules())}
        self._holding.clear()
        self._aliases: dict[tuple[nn.Module, str], Value] = {}  # other modules that methods put into an attribute
        self._open: list[Any] = []
        self._entry, self._is_forward = model, True
        self._side_method: str | None = None
        self._is_called_by_torch = False  # as `train` is

    def _note(self, event: Event, module: nn.Module, detail: Any = None) -> None:
        here = Place(self._entry, self._side_method, self.frame.name, self.frame.line)
        self._record.events[event, module, detail, here] = None

    # Values

    def _holds_relevant(self, thing: Any, depth: int = 3) -> bool:
        if isinstance(thing, nn.Module):
            return thing in self._relevant
        if isinstance(thing, (ModuleType, Tensor, type)) or depth == 0:
            return False
        if depth == 3:
            if id(thing) not in self._holding:
                self._holding[id(thing)] = thing, self._has_relevant_part(thing, depth)
            return self._holding[id(thing)][1]
        return self._has_relevant_part(thing, depth)

    def _has_relevant_part(self, thing: Any, depth: int) -> bool:
        if isinstance(thing, FunctionType):
            parts: Any = closure_of(thing).values()
        elif isinstance(thing, MethodType):
            parts = [thing.__self__]
        else:
            parts = thing if isinstance(thing, (list, tuple, dict)) else getattr(thing, "__dict__", ())
        parts = parts.values() if isinstance(parts, dict) else parts
        return len(parts) < 1024 and any(self._holds_relevant(part, depth - 1) for part in parts)

    def _value(self, thing: Any, is_fixed: bool = False) -> Value:
        """Of a real object. Data may change, so it is unknown."""
        is_known = is_fixed or self._holds_relevant(thing)
        if isinstance(thing, (list, tuple, set)) and (is_known or _are_classes(thing)):
            return items(self._value(part, is_fixed) for part in thing)
        return known(thing) if is_known or callable(thing) or isinstance(thing, ModuleType) else UNKNOWN

    def _matters(self, each: Any) -> bool:
        if isinstance(each, Known):
            return self._holds_relevant(each.thing)
        return isinstance(each, (Output, Held, Closure, Bound))

    def use(self, *values: Value) -> Value:
        passed_on = []
        for each in leaves(*values):
            if isinstance(each, Output):
                self._note(Event.USE, each.layer)
            elif isinstance(each, Held):
                self._note(Event.READ, each.module, each.name)
            elif isinstance(each, Known) and isinstance(each.thing, dict):
                passed_on.append(self.use(*map(self._value, each.thing.values())))
            elif isinstance(each, (Closure, Bound)):
                self._call_back(each)
                passed_on.append(one(each))
            elif self._matters(each):
                passed_on += [one(each), members(as_sequence(one(each)))]
        inside = frozenset(each for each in leaves(*passed_on) if self._matters(each))
        return UNKNOWN | inside | one(Bag(inside | UNKNOWN)) if inside else UNKNOWN

    def _call_back(self, function: Any, *args: Value) -> None:
        """As code that is not read may do with a function that it is given."""
        if function not in self._open:
            self._open.append(function)
            self.use(self.call(one(function), Arguments(args, has_more=True)))
            self._open.pop()

    # Attributes

    def attribute(self, owner: Value, name: str) -> Value:
        return union(self._attribute(each, name) for each in owner)

    def _attribute(self, each: Any, name: str) -> Value:
        if isinstance(each, (Output, Held)) and name in METADATA:
            if isinstance(each, Held) and each.module in self._norms:
                self._note(Event.READ, each.module, each.name)
            return UNKNOWN
        if isinstance(each, Held) and name in ("data", "grad"):
            return one(each)
        if isinstance(each, Output) and name in ("T", "mT"):
            return one(each.reshaped(name))
        if isinstance(each, (Output, Held)) and not callable(getattr(Tensor, name, None)):
            return self.use(one(each))
        if isinstance(each, Super):
            return union(self._inherited(instance, each.kind, name) for instance in each.instance)
        if not isinstance(each, Known):
            return UNKNOWN if each is Data.ANYTHING or isinstance(each, Method) else one(Method(each, name))
        thing = each.thing
        if isinstance(thing, nn.Module):
            return self._module_attribute(thing, name) | self._aliases.get((thing, name), frozenset())
        if isinstance(thing, (str, dict)):
            return one(Method(each, name))
        if isinstance(thing, enum.EnumType) and name in thing.__members__:
            return known(thing.__members__[name])
        found = inspect.getattr_static(thing, name, None)
        if isinstance(thing, type) and isinstance(found, classmethod):
            return one(Bound(known(found.__func__), (one(each),)))
        if isinstance(thing, (ModuleType, type, SimpleNamespace)) or not isinstance(found, FunctionType):
            return self._value(found.__func__ if isinstance(found, staticmethod) else found)
        return one(Bound(known(found), (one(each),)))

    def _inherited(self, instance: Any, kind: type, name: str) -> Value:
        order = type(instance.thing).__mro__ if isinstance(instance, Known) else ()
        bases = order[order.index(kind) + 1 :] if kind in order else ()
        member = next((vars(base)[name] for base in bases if name in vars(base)), None)
        return one(Bound(known(member), (one(instance),))) if isinstance(member, FunctionType) else UNKNOWN

    def _module_attribute(self, module: nn.Module, name: str) -> Value:
        if name in ("__call__", "forward") and module in self._norms:
            return known(module)
        must_exist = module in self._norms and (self._is_forward or self._is_called_by_torch)
        if module in self._followed and name in ("weight", "bias") and not must_exist:
            return one(Held(module, name))
        if module in self._followed and name == "parameters":
            return one(Method(Known(module), name))
        if module in self._norms:
            if hasattr(module, name):
                self._note(Event.READ, module, name)
            if name == "train" and not self._is_called_by_torch:
                self._note(Event.RESET, module)
            return UNKNOWN
        if module in self._layers and name in REACHING_IN:
            self._note(Event.READ, module, name)
        if name in module._modules:
            return known(module._modules[name])
        if name in vars(module):
            thing = vars(module)[name]
            if type(module).__module__.startswith("torch.nn.") and name in getattr(module, "__constants__", ()):
                return self._value(thing, is_fixed=True)
            if is_fixed := (name != "training" and is_setting(thing) and self._is_fixed(module, name)):
                self.relied_on[module, name] = None
            return self._value(thing, is_fixed)
        member = inspect.getattr_static(type(module), name, None)
        if isinstance(member, property):
            return self.call(known(member.fget), Arguments((known(module),)))
        if isinstance(member, classmethod):
            return self._attribute(Known(type(module)), name)
        if isinstance(member, functools.partialmethod) and isinstance(member.func, FunctionType):
            return self._partial(member, known(module))
        if not isinstance(member, FunctionType):
            return self._value(member.__func__ if isinstance(member, staticmethod) else None)
        if name == "__call__" and package_of(member).startswith(("torch.", "normkit.")):
            return known(module)
        if package_of(member) in ("torch.nn.modules.module", "torch.nn.modules.container") and name != "forward":
            return one(Method(Known(module), name))
        return one(Bound(known(member), (known(module),)))

    def _partial(self, partial: Any, *instance: Value) -> Value:
        keywords = tuple((name, self._value(value)) for name, value in partial.keywords.items())
        return one(Bound(known(partial.func), (*instance, *map(self._value, partial.args)), keywords))

    def store_attribute(self, owner: Value, name: str, value: Value) -> None:
        if self._side_method is None and (self._is_forward or things_in(owner, nn.Module)):
            self.stored.add(name)
        self.use(outputs_in(leaves(value)), owner if name == "data" else UNKNOWN)
        self.store_item(owner, known(name), value)
        for module in things_in(owner, nn.Module):
            if module in self._followed and name in _tensors_of(module):
                self._note(Event.READ, module, name)
            elif module in self._norms and name in ("eps", "training") and not self._is_called_by_torch:
                self._note(Event.RESET, module)
            old = module._modules.get(name, vars(module).get(name, False))
            # Only these can stand between a layer and its norm, so nothing else is worth another reading.
            is_passage = isinstance(old, (nn.Identity, FunctionType)) or (old is None and name in module._modules)
            others = union(map(known, things_in(value, nn.Module))) | (UNKNOWN if is_passage else frozenset())
            if others and module not in self._norms:
                self._aliases[module, name] = self._aliases.get((module, name), frozenset()) | others

    def store_item(self, owner: Value, keys: Value, value: Value) -> None:
        """Or a child by its name."""
        for thing in things_in(owner, nn.Module | dict):
            table = thing._modules if isinstance(thing, nn.Module) else thing
            for old in map(table.get, matching(table, keys)):
                if isinstance(old, nn.Module) and old in self._followed and value != known(old):
                    self._note(Event.RENEWAL, old, self.frame.name)
                    if things_in(value, nn.Module | None):
                        self._note(Event.DISPLACEMENT, old)

    def rearrange(self, owner: Value) -> None:
        """What torch calls does so only to load an old checkpoint, which a rewritten model cannot anyway."""
        for container in () if self._is_called_by_torch else things_in(owner, CONTAINERS):
            for child in self._followed.intersection(container.children()):
                self._note(Event.DISPLACEMENT, child)

    def _by_name(self, function: Any, owner: Value, keys: Value, *default: Value) -> Value:
        """`getattr` or `hasattr`. An attribute that is absent now may be set later."""
        results, name = [], constant(keys)
        for each in owner:
            module = each.thing if isinstance(each, Known) else None
            if not isinstance(module, nn.Module):
                is_plain = function is getattr and isinstance(name, str)
                results.append(self._attribute(each, name) if is_plain else UNKNOWN)
            elif function is hasattr:
                results.append(known(True) if name in module._modules or name in dir(type(module)) else UNKNOWN)
            elif default and module in self._norms:
                results.append(UNKNOWN | one(Held(module, name)) if name in _tensors_of(module) else UNKNOWN)
            else:
                names = [name] if isinstance(name, str) else matching(module._modules, keys)
                results += [self._attribute(each, found) for found in names] or [UNKNOWN]
                results += default if name not in module._modules and name not in vars(module) else ()
        return union(results)


def _attributes_of(module: nn.Module) -> list[Any]:
    """They may refer to modules that are registered elsewhere."""
    return [
        value for name, value in vars(module).items() if value is not None and name not in ("_parameters", "_buffers")
    ]


def _tensors_of(module: nn.Module) -> set[str]:
    return {*module._parameters, *module._buffers}


def _are_classes(things: Any) -> bool:
    return bool(things) and all(isinstance(thing, type) for thing in things)
