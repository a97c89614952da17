"""Following chosen layers and norms through every method of a model."""

import ast
import builtins
import dis
import functools
import inspect
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.source.attributes import Attributes
from normkit.analysis.source.events import Event, Place, Record
from normkit.analysis.source.functions import (
    CONCATENATIONS,
    LIKE_ANOTHER,
    LINEAR_MAPS,
    RESHAPES,
    SAME_RANK,
    SAME_RANK_FILES,
    is_plain_layer,
)
from normkit.analysis.source.interpreter import Arguments, Frame
from normkit.analysis.source.sources import (
    can_be_closed,
    closure_of,
    codes_in,
    definitions_of,
    flags_of,
    is_installed,
    methods_of,
    package_of,
)
from normkit.analysis.source.values import (
    CONTAINERS,
    UNKNOWN,
    Bag,
    Bound,
    Closure,
    Data,
    Held,
    Items,
    Known,
    Listed,
    Method,
    Output,
    Value,
    as_sequence,
    constant,
    is_exact,
    items,
    known,
    leaves,
    members,
    one,
    outputs_in,
    shape_of,
    things_in,
    union,
)
from normkit.layers.containers import Sequential

# The code of torch's that is read. The rest hands no module's output on unchanged, and calls a module only as a whole.
_READ_IN_TORCH = (*(f"torch.nn.modules.{name}" for name in ("container", "conv", "linear", "flatten")), "torch.ao.nn")
_ADAPTIVE_POOLS = tuple(getattr(nn, f"Adaptive{kind}Pool{rank}d") for kind in ("Avg", "Max") for rank in (1, 2, 3))
_NEVER_A_PATH = {"__init__", "__new__", "__setstate__", "__getattr__", "__setattr__", "__init_subclass__"}
_CALLING = {"map", "starmap", "reduce", "functional_call", "vjp", "jvp", "jacobian", "hessian"}  # their first argument
_SETTING_A_CHILD = {"add_module", "register_module", "__setattr__", "__setitem__"}
_DEEPEST_RECURSION = 3


class Survey(Attributes):
    """What the code of a model can do with some of its linear layers and norms, without the `closed` methods."""

    def __init__(
        self,
        model: nn.Module,
        layers: Collection[nn.Module],
        norms: Collection[nn.Module],
        is_fixed: Callable[[nn.Module, str], bool] = lambda module, name: False,
        closed: Collection[tuple[nn.Module, str]] = (),
        feeding_norms: Collection[nn.Module] = (),
    ) -> None:
        """The output of each layer is followed, and that of the `feeding_norms`."""
        super().__init__(model, layers, norms, is_fixed)
        self._feeding_norms = set(feeding_norms)
        self._called: set[nn.Module] = set()  # by the code of another module
        self._places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        self._model, self._counts, self._last_return = model, Counter(map(type, model.modules())), ("", 0)
        self._definitions_of = functools.cache(definitions_of)
        self._modules_of = functools.cache(lambda module: set(module.modules()))
        self._own_methods: Callable[..., list[tuple[str, FunctionType]]] = functools.cache(_own_methods)
        # A side method has a record of its own, so that leaving it out takes no second reading of the rest.
        self._common = Record()
        self._records: dict[tuple[nn.Module, str], Record] = {}
        self.leave_out(closed)

    def leave_out(self, closed: Collection[tuple[nn.Module, str]]) -> None:
        """From now on these are the closed methods."""
        aliases = dict(self._aliases)
        records = self._enter_all(set(closed))
        while aliases != self._aliases:
            aliases, self._common, self._records = dict(self._aliases), Record(), {}
            records = self._enter_all(set(closed))
        self._events: dict[tuple[Event, nn.Module], list[tuple[Any, Place]]] = defaultdict(list)
        for record in (self._common, *records):
            for event, module, detail, place in record.events:
                self._events[event, module].append((detail, place))

    def events(self, event: Event, *modules: nn.Module) -> list[tuple[Any, Place]]:
        """The detail and the place of each. Those of side methods come last."""
        return [each for module in modules for each in self._events[event, module]]

    def is_whole_path(self, entry: nn.Module, layer: nn.Module, norm: nn.Module) -> bool:
        """A module that holds just one of them is used together with the other, unless it is a second, idle holder."""
        is_shared = self._places[layer] > 1 or self._places[norm] > 1
        is_idle = entry not in self._called and entry not in (layer, norm)
        return (is_shared and is_idle) or {layer, norm} <= self._modules_of(entry)

    def _enter_all(self, closed: set[tuple[nn.Module, str]]) -> list[Record]:
        """Gives the records of the side methods that are ways into the model."""
        records: list[Record] = []
        entered_by_them: set[tuple[FunctionType, Value]] = set()
        for module in filter(self._relevant.__contains__, self._model.modules()):
            if (module, "forward") not in self._records:
                self._enter_forward(module)
            methods = [] if module in self._norms else self._own_methods(type(module), frozenset(module._modules))
            for name, function in methods:
                if (module, name) not in closed and name not in vars(module):
                    record = self._enter_method(module, name, function, entered_by_them)
                    if record is not self._common:
                        records.append(record)
                        entered_by_them |= record.entered
        return records

    def _enter_forward(self, module: nn.Module) -> None:
        """And the hooks and functions that the module holds."""
        self._entry, self._is_forward, itself = module, True, known(module)
        self._side_method, self._is_called_by_torch = None, False
        self._record = self._records[module, "forward"] = self._common
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            self._call_from_outside(known(hook), itself)
        if module not in self._norms and not is_plain_layer(module):
            self._call_from_outside(one(Bound(itself, (), self._fixed_defaults(module))))
            self._is_forward = False
            for thing in vars(module).values():
                if isinstance(thing, (FunctionType, MethodType, functools.partial)):
                    self._call_from_outside(known(thing))

    def _fixed_defaults(self, module: nn.Module) -> tuple[tuple[str, Value], ...]:
        """The flags of an inner module's forward that no call from outside may set. Their names end in "="."""
        flags = {} if module is self._model else flags_of(type(module).forward)
        fixed = [name for name in flags if self._is_fixed(module, f"{name}=")]
        self.relied_on |= {(module, f"{name}="): None for name in fixed}
        return tuple((name, known(flags[name])) for name in fixed)

    def _enter_method(self, module: nn.Module, name: str, function: FunctionType, entered: Collection[Any]) -> Record:
        """`entered` holds the calls that side methods make."""
        member, call = inspect.getattr_static(type(module), name), (function, known(module))
        if isinstance(member, (staticmethod, classmethod)):
            kind = (known(type(module)),) * isinstance(member, classmethod)
            parameters = _parameters_that_may_be(module, function, len(kind))
            ways = [one(Bound(known(function), kind, ((each, known(module)),))) for each in parameters]
            is_called = bool(ways) and any(each is function for each, _ in (*self._common.entered, *entered))
        elif isinstance(member, functools.partialmethod):
            ways, is_called = [self._partial(member, known(module))], False
        else:
            ways = [one(Bound(known(function), (known(module),)))]
            is_called = call in self._common.entered or call in entered
        # A private method, or that of a block which the model repeats, is a way in only if no other calls it.
        if is_called and (name.startswith("_") or (self._counts[type(module)] > 1 and module is not self._model)):
            return self._common
        if (module, name) not in self._records:
            is_needed = call in self._common.entered and not isinstance(member, functools.partialmethod)
            self._side_method = name if can_be_closed(module, name) and not is_needed else None
            self._entry, self._is_forward, self._is_called_by_torch = module, False, hasattr(nn.Module, name)
            self._record = self._records[module, name] = Record() if self._side_method else self._common
            for way in ways:
                self._call_from_outside(way)
        return self._records[module, name]

    def _call_from_outside(self, function: Value, *args: Value) -> None:
        self._open, self.frame = [], Frame(type(self._entry).__name__, lambda name: UNKNOWN)
        try:
            result = self.call(function, Arguments(args, has_more=True))
        except Exception as error:  # looking at a foreign object can raise anything
            result = UNKNOWN
            for module in self._followed.intersection(self._entry.modules()):
                self._note(Event.UNREAD, module, f"{self.frame.name} could not be followed ({error!r})")
        self.frame.name, self.frame.line = self._last_return
        self.use(result)

    def _once(self, call: Any, read: Callable[[], Value]) -> Value:
        """What a forward has called needs no second reading, since that is read in the strictest way."""
        key = call, self._is_forward, self._is_called_by_torch
        for record, each in ((self._common, (call, True, False)), (self._common, key), (self._record, key)):
            if (result := record.results.get(each)) is not None:
                return result
        result = self._record.results[key] = read()
        return result

    def call(self, function: Value, arguments: Arguments, site: ast.AST | None = None) -> Value:
        return union(self._call(each, arguments, site) for each in function)

    def _call(self, each: Any, arguments: Arguments, site: ast.AST | None) -> Value:
        match each:
            case Bound(function, args, keywords):
                given = tuple((dict(keywords) | dict(arguments.keywords)).items())
                return self.call(function, Arguments((*args, *arguments.args), given, arguments.has_more), site)
            case Closure(definition, outer):
                call = each, *outer.variables.items(), arguments
                return self._once(call, lambda: self._run(definition, Frame(outer.name, outer), arguments))
            case Listed(modules):
                return self.call(modules, arguments)
            case Method(Known(thing=nn.Module() as module), name) if self._is_housekeeping(name, arguments):
                found = one(Listed(union(map(known, module.modules()))))
                member = found if name == "modules" else items([UNKNOWN, found])
                return found if name == "get_submodule" else one(Bag(member))
            case Method(Known(thing=nn.Module() as module), "get_parameter" | "get_buffer"):
                owner, _, name = str(constant(arguments.first)).rpartition(".")
                holder = dict(module.named_modules(remove_duplicate=False)).get(owner)
                return UNKNOWN if holder is None else self.attribute(known(holder), name)
            case Method(Known(thing=nn.Module() as module), "parameters") if module in self._followed:
                return one(Bag(one(Held(module, "weight"))))
            case Method(Known(thing=thing) as owner, name):
                if name in _SETTING_A_CHILD and len(arguments.args) == 2:
                    self.store_item(one(owner), *arguments.args)
                if name in (*_SETTING_A_CHILD, "update"):
                    self.rearrange(one(owner))
                result = self.call_method(thing, name, arguments)
                return self.use(*arguments.values) if result is None else result
            case Method(receiver, name):
                return self._call_by_name(name, arguments._replace(args=(one(receiver), *arguments.args)), site)
            case Items(values, may_end_early):  # a slice of an `nn.Sequential`
                results = [arguments.first]
                for step in values:
                    results.append(self.call(step, Arguments((results[-1],))))
                return union(results) if may_end_early else results[-1]
            case Bag(member):
                return self.use(self.call(member, arguments))
            case Known(thing=None):
                return frozenset()
            case Known(thing=thing):
                return self._call_object(thing, arguments, site)
        return self._call_by_name(getattr(getattr(site, "func", None), "attr", ""), arguments, None)

    def _is_housekeeping(self, name: str, arguments: Arguments) -> bool:
        """Outside the forward, such walks initialize, save or patch, through more code than is worth reading."""
        is_walk = name.endswith("modules") or (name == "get_submodule" and constant(arguments.first) is ...)
        return is_walk and not self._is_forward

    def _call_object(self, thing: Any, arguments: Arguments, site: ast.AST | None) -> Value:
        if isinstance(thing, nn.Module):
            return self._call_module(thing, arguments)
        if isinstance(thing, MethodType):
            return self._call(Bound(known(thing.__func__), (known(thing.__self__),)), arguments, site)
        if thing in (getattr, hasattr) and len(arguments.args) > 1:
            return self._by_name(thing, *arguments.args)
        if thing is setattr and len(arguments.args) == 3:
            self.store_item(*arguments.args)
        if (thing is isinstance or thing is type) and not self._is_called_by_torch:
            self._note_class_test(arguments.first, *arguments.args[1:2])
        if (result := self.call_builtin(thing, arguments)) is not None:
            return result
        if (inner := inspect.unwrap(thing)) is not thing:
            return self._call_object(inner, arguments, site)
        if isinstance(thing, functools.partial):
            return self.call(self._partial(thing), arguments, site)
        name = str(getattr(thing, "__name__", ""))
        if isinstance(thing, FunctionType) and _is_read(thing) and not _is_checkpoint(name):
            given = [each for each in leaves(known(thing), *arguments.values) if self._matters(each)]
            if not self._is_forward and is_installed(thing) and "." not in thing.__qualname__:
                # A library's function is given modules to save, hook or patch.
                given = [each for each in given if isinstance(each, (Output, Held))]
            if given or (name == "forward" and shape_of(union(arguments.args[1:2])) != UNKNOWN):
                return self._call_function(thing, arguments)
        return self._call_by_name(name, arguments, site)

    def _note_class_test(self, tested: Value, classes: Value | None = None) -> None:
        """Without `classes` it is `type(tested)`, which counts if the code around it names that class."""
        owners = things_in(self.frame.instance, object)
        for norm in self._norms.intersection(things_in(tested, nn.Module)):
            if classes is None:
                kinds = [type(norm) for owner in owners if type(norm).__name__ in names_in_methods(type(owner))]
            else:
                kinds = things_in(frozenset(leaves(classes)), type)
            if isinstance(norm, tuple(kinds)):
                self._note(Event.CLASS_TEST, norm, tuple(kinds))

    def _call_module(self, module: nn.Module, arguments: Arguments) -> Value:
        if module is not self._entry:
            self._called.add(module)
        if module in self._norms or (module in self._layers and is_plain_layer(module)):
            for each in arguments.first:
                self._note(Event.FEED, module, each)
                if isinstance(each, Output):
                    self._note(Event.USE, each.layer, module)
            for name in dict(arguments.keywords).keys() - {"input"}:
                self._note(Event.KEYWORD, module, name)
            self.use(*arguments.values[1:], frozenset(each for each in arguments.first if isinstance(each, Held)))
            if module in self._norms and module not in self._feeding_norms:
                return shape_of(arguments.first)
            return one(Output(module, Data.ANYTHING))
        forward = type(module).forward
        if forward is Sequential.forward:  # whose fusing changes no result
            return self._call(Items(tuple(map(known, module))), arguments, None)  # type: ignore[call-overload]
        file = str(getattr(forward, "__module__", "")).removeprefix("torch.nn.modules.")
        if file in SAME_RANK_FILES and module not in self._layers:
            self.use(*arguments.values)
            is_pooled = isinstance(module, _ADAPTIVE_POOLS) and module.output_size in (1, (1,), (1, 1), (1, 1, 1))
            shape = one(Data.POOLED) if is_pooled else shape_of(arguments.first)
            return _shape_after_convolution(shape) if file == "conv" else shape
        if isinstance(module, CONTAINERS) and forward is nn.Module.forward:
            return UNKNOWN
        return self.call(self._module_attribute(module, "forward"), arguments)

    def _call_by_name(self, name: str, arguments: Arguments, site: ast.AST | None) -> Value:
        """A function that is not read. `site` is None if only the name of the attribute that holds it is known."""
        first, rest = arguments.first, arguments.values[1:]
        if _is_checkpoint(name) and arguments.args:
            is_whole = name.endswith("sequential")  # whose second argument is the number of segments
            return self.call(first, Arguments(arguments.args[1 + is_whole :], has_more=arguments.has_more))
        if name == "requires_grad_":
            return first
        if name in CONCATENATIONS and all(map(_is_decided, rest)) and (parts := _listed_outputs(first)):
            return frozenset(
                each.reshaped((name, rest, at, len(parts))) for at, part in enumerate(parts) for each in part
            )
        if name in LIKE_ANOTHER:
            rest, first = (), first if site is not None else UNKNOWN
        shape = Data.POOLED if name in ("view", "reshape") and rest[-2:] == (known(1), known(1)) else Data.ANYTHING
        if isinstance(site, ast.Call) and (name in RESHAPES or name == "rearrange"):
            self.use(*rest, frozenset(each for each in first if not isinstance(each, Output)))
            is_by_size = name.startswith(("view", "reshape", "unflatten", "rearrange"))
            if not is_by_size and not all(map(_is_decided, rest)):  # the axes may differ from call to call
                self.use(first)
            written = site.args[len(arguments.args) == len(site.args) :]  # without the tensor
            step = name, rest, *map(ast.unparse, () if name in LIKE_ANOTHER else written)
            return frozenset(each.reshaped(step) if isinstance(each, Output) else shape for each in first)
        if name.endswith("_") and not self._is_forward:  # an initializer finds a folded norm gone, and does no harm
            first = frozenset(each for each in first if not (isinstance(each, Held) and each.module in self._norms))
        if name in LINEAR_MAPS and (layer := self._layer_of(arguments)) is not None:
            self.use(first)
            shapes = UNKNOWN if name == "linear" else _shape_after_convolution(first)
            return frozenset(Output(layer, shape) for shape in shapes)
        result = self.use(first, *rest)
        if rest and (self._is_forward or name in _CALLING):
            for each in (each for each in first if isinstance(each, (Known, Closure, Bound)) and self._matters(each)):
                self._call_back(each, *[self.use(*rest)] * len(rest))
        if shape is Data.POOLED or _pools_by_a_size(name, site):
            return one(Data.POOLED)
        if name.removesuffix("_") in SAME_RANK and site is not None:
            return shape_of(first)
        if name == "cat" and shape_of(members(as_sequence(first))) == one(Data.SPATIAL):
            return one(Data.SPATIAL)
        is_pooled = name.startswith("adaptive_") or constant(dict(arguments.keywords).get("keepdim", UNKNOWN)) is True
        return one(Data.POOLED) if is_pooled and constant(next(iter(rest), UNKNOWN), 1) == 1 else result

    def _layer_of(self, arguments: Arguments) -> nn.Module | None:
        """The one whose weight and bias these are."""
        given = dict(zip(("input", "weight", "bias"), arguments.args, strict=False)) | dict(arguments.keywords)
        layer = getattr(next(iter(given.get("weight") or UNKNOWN)), "module", None)
        is_whole = layer in self._layers and all(given.get(n) == one(Held(layer, n)) for n in ("weight", "bias"))
        return layer if is_whole else None

    def _call_function(self, function: FunctionType, arguments: Arguments) -> Value:
        self._record.entered.add((function, arguments.first))
        definitions = self._definitions_of(function)
        if not definitions:
            return self._call_without_source(function, arguments)

        def outer(name: str) -> Value:
            for table in (cells, function.__globals__, vars(builtins)):
                if name in table:
                    return self._value(table[name])
            return UNKNOWN

        cells, name = closure_of(function), function.__qualname__.rpartition("<locals>.")[2]
        runs = (self._run(each, Frame(name, outer), arguments) for each in definitions)
        return self._once((function, arguments), lambda: union(runs))

    def _run(self, definition: Any, frame: Frame, arguments: Arguments) -> Value:
        call = definition, arguments.first
        if self._open.count(call) >= _DEEPEST_RECURSION:
            return self.use(*arguments.values)
        self._open.append(call)
        result = self.run(definition, frame, arguments)
        self._open.pop()
        self._last_return = frame.name, frame.line
        return result

    def _call_without_source(self, function: FunctionType, arguments: Arguments) -> Value:
        """Only its names are known. If it is a forward with a single path, the example has shown that path."""
        steps = [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]
        names = {step.argval for step in steps if isinstance(step.argval, str)}
        picks = any(step.argrepr == "[]" or re.search("ITER|SUBSCR|SLICE|UNPACK", step.opname) for step in steps)
        picks |= not names.isdisjoint({"getattr", "get_submodule", "children"})
        branches = any("JUMP" in step.opname for step in steps)
        is_straight = function.__name__ in ("forward", "<lambda>") and not (picks or branches)
        given, reason = frozenset(leaves(*arguments.values)), f"the source of {function.__qualname__} is not available"
        for output in outputs_in(given):
            self._note(Event.UNREAD, output.layer, reason)
        roots = things_in(given, nn.Module)
        for module in self._followed.intersection(each for root in roots for each in _named_by(root, names, picks)):
            self._note(Event.STRAIGHT if is_straight else Event.UNREAD, module, reason)
            for name in names - {"weight", "bias"} if module in self._norms else ():
                if name in module._buffers:
                    self._note(Event.READ, module, name)
        return UNKNOWN


def _named_by(root: nn.Module, names: set[str], picks: bool) -> Iterator[nn.Module]:
    """The modules that code with these names can reach from the root. `picks` tells if it may index a container."""
    for path, module in root.named_modules(remove_duplicate=False):
        *owners, last = path.split(".")
        is_member = isinstance(root.get_submodule(".".join(owners)), CONTAINERS)
        container = [part for part in owners if part.isidentifier()][-1:]
        if not path or last in names or "getattr" in names or (picks and is_member and set(container) <= names):
            yield module


def _own_methods(kind: Any, children: Collection[str]) -> list[tuple[str, FunctionType]]:
    """The public ones first. Without those of a library's base class that name no child, as for saving and loading."""
    forward, own = inspect.unwrap(kind.forward), []
    homes = {kind.__module__, getattr(forward, "__module__", None)}
    for name, function in methods_of(kind):
        if package_of(function).startswith(("torch.", "normkit.")) or name in _NEVER_A_PATH or function is forward:
            continue
        if function.__module__ in homes or not is_installed(function) or _names_among(children, function):
            own.append((name, function))
    return sorted(own, key=lambda pair: pair[0].startswith("_"))


def _names_among(names: Collection[str], function: FunctionType) -> set[str]:
    return {name for code in codes_in(function.__code__) for name in code.co_names if name in names}


def _parameters_that_may_be(module: nn.Module, function: FunctionType, skipped: int) -> list[str]:
    """Of a static or class method."""
    code, children = function.__code__, _names_among(module._modules, function)
    nodes = [node for tree in definitions_of(function) for node in ast.walk(tree)]
    tensor_methods = {node.func for node in nodes if _calls_a_tensors_method(node)}  # type: ignore[attr-defined]
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in tensor_methods}
    parameters = code.co_varnames[skipped : code.co_argcount + code.co_kwonlyargcount]
    return list(parameters) if children & (named if nodes else children) else []


def _calls_a_tensors_method(node: ast.AST) -> bool:
    """As `x.norm(dim=1)` does. A child of the same name would be given just its input."""
    match node:
        case ast.Call(ast.Attribute(_, name), [argument], []):
            return hasattr(Tensor, name) and isinstance(argument, ast.Constant)
        case ast.Call(ast.Attribute(_, name)):
            return hasattr(Tensor, name)
    return False


def _is_read(function: FunctionType) -> bool:
    package = package_of(function)
    root = package.partition(".")[0]
    if root == "torch":
        return package.startswith(_READ_IN_TORCH)
    return root not in sys.stdlib_module_names and root not in ("einops", "numpy")


def _is_checkpoint(name: str) -> bool:
    """torch's, timm's and transformers' ways to call a module and keep less."""
    return name in ("checkpoint", "checkpoint_sequential", "checkpoint_seq", "_gradient_checkpointing_func")


def _listed_outputs(value: Value) -> tuple[Value, ...]:
    """The members of a list that holds nothing else."""
    sequence = as_sequence(value)
    is_plain = len(value) == 1 and is_exact(sequence) and all(part == outputs_in(part) for part in sequence.values)
    return sequence.values if is_plain else ()  # type: ignore[union-attr]


def _is_decided(value: Value) -> bool:
    return len(value) == 1 and all(isinstance(each, Known) for each in leaves(value))


def _pools_by_a_size(name: str, site: ast.AST | None) -> bool:
    """As `avg_pool2d(x, x.shape[2:])` does."""
    is_pool = name.startswith(("avg_pool", "max_pool")) and site is not None
    return is_pool and bool(re.search(r"\.(size|shape)\b", ast.unparse(site)))  # type: ignore[arg-type]


def _shape_after_convolution(value: Value) -> Value:
    return one(Data.POOLED if Data.POOLED in shape_of(value) else Data.SPATIAL)
