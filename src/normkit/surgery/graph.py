"""A forward pass as a list of steps on symbolic values, and the Python function that runs it again."""

import dataclasses
import dis
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


class Untraceable(Exception):
    """The forward does something that a list of steps cannot repeat faithfully."""


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    kinds = (bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
    return value is None or value is Ellipsis or isinstance(value, kinds)


class Symbol:
    """Stands for whatever the Python expression `code_` gives when the graph runs. Any other attribute is traced."""

    __slots__ = ("code_", "graph_")
    code_: str
    graph_: "Graph"

    def __init__(self, graph: "Graph", code: str) -> None:
        object.__setattr__(self, "graph_", graph)
        object.__setattr__(self, "code_", code)

    def _refuse(self, *_: Any) -> Any:
        raise Untraceable("its control flow or side effects depend on values")

    __bool__ = __setattr__ = __index__ = __float__ = __format__ = __str__ = __contains__ = __hash__ = _refuse


class Value(Symbol):
    """A tensor, or anything else that is known only at run time. `facts_` computes the attributes known already."""

    __slots__ = ("facts_",)
    facts_: Mapping[str, Callable[[], Any]]

    def __init__(self, graph: "Graph", code: str, facts: Mapping[str, Callable[[], Any]] | None = None) -> None:
        super().__init__(graph, code)
        object.__setattr__(self, "facts_", facts or {})

    def __getattr__(self, name: str) -> Any:
        if name in self.facts_:
            return self.facts_[name]()
        if name == "dim" and "ndim" in self.facts_:
            return self.facts_["ndim"]
        if name.startswith("__") or not hasattr(torch.Tensor, name):
            raise Untraceable(f"it reads .{name} of a value that may not be a tensor")
        if callable(getattr(torch.Tensor, name)):
            return lambda *args, **kwargs: self.graph_.record(name, (self, *args), kwargs)
        return self.graph_.record(getattr, (self, name))

    def __iter__(self) -> Iterator["Value"]:
        """Only for `a, b = value`, whose bytecode tells the length."""
        frame = sys._getframe(1)
        instruction = next(found for found in dis.get_instructions(frame.f_code) if found.offset == frame.f_lasti)
        if instruction.opname != "UNPACK_SEQUENCE":
            self._refuse()
        items = self.graph_.record(_unpack, (self, instruction.argval))
        return iter([items[index] for index in range(instruction.argval)])

    def __getitem__(self, index: Any) -> "Value":
        return self.graph_.record(operator.getitem, (self, index))


def _unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    items = tuple(iterable)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def _recorder(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Value]:
    return lambda self, *others: self.graph_.record(function, (*others, self) if reflected else (self, *others))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul"):
    setattr(Value, f"__{_name}__", _recorder(getattr(operator, _name)))
    setattr(Value, f"__r{_name}__", _recorder(getattr(operator, _name), reflected=True))
    setattr(Value, f"__i{_name}__", _recorder(getattr(operator, f"i{_name}")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "setitem"):
    setattr(Value, f"__{_name}__", _recorder(getattr(operator, _name)))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(function, item) for item in tree)
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if type(tree) is slice:
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def _holds_container(items: tuple[Any, ...]) -> bool:
    return any(type(item) in (list, dict) or (type(item) is tuple and _holds_container(item)) for item in items)


def _checked(leaf: Any) -> Any:
    if issubclass(type(leaf), Symbol) or is_constant(leaf):
        return leaf
    raise Untraceable(f"it passes on a {type(leaf).__name__}")


@dataclasses.dataclass(eq=False)
class Step:
    target: Any  # a callable, a Symbol for one, or the name of a method of the first argument
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Value

    @property
    def name(self) -> str:
        """The name of a tensor method, or of a function of torch or Python itself; otherwise empty."""
        if type(self.target) is str:
            return self.target
        if issubclass(type(self.target), Symbol):
            return ""
        package = (getattr(self.target, "__module__", None) or "").split(".")[0]
        return getattr(self.target, "__name__", "") if package in ("torch", "_operator", "builtins") else ""

    def operands(self) -> list[str]:
        return symbols_in((self.target, self.args, self.kwargs))


def symbols_in(tree: Any) -> list[str]:
    return [leaf.code_ for leaf in leaves(tree) if issubclass(type(leaf), Symbol)]


class Graph:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.steps: list[Step] = []
        self.output: Any = None
        self.constants: dict[str, Any] = {}  # the objects that generated code refers to
        self.before_step: Callable[[], None] = lambda: None  # may raise Untraceable
        self._values = 0

    def new_value(self, facts: Mapping[str, Callable[[], Any]] | None = None) -> Value:
        self._values += 1
        return Value(self, f"v{self._values}", facts)

    def record(self, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> Value:
        self.before_step()
        step = Step(target, map_leaves(_checked, args), map_leaves(_checked, dict(kwargs or {})), self.new_value())
        if not step.name and _holds_container((*step.args, *step.kwargs.values())):
            raise Untraceable("it passes a list or dict to code that may change it")
        self.steps.append(step)
        return step.result

    def finish(self, output: Any) -> None:
        self.output = map_leaves(_checked, output)

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def users(self, value: Value) -> list[Step]:
        """The steps that read `value`, each as often as it does."""
        return [step for step in self.steps for code in step.operands() if code == value.code_]

    def is_returned(self, value: Value) -> bool:
        return value.code_ in symbols_in(self.output)

    def sole_user(self, value: Value) -> Step | None:
        """The one step that reads `value`, if it reads it once and nothing else does."""
        users = self.users(value)
        return users[0] if len(users) == 1 and not self.is_returned(value) else None

    def is_used(self, value: Value) -> bool:
        return self.is_returned(value) or len(self.users(value)) > 0

    def producer(self, value: Any) -> Step | None:
        return next((step for step in self.steps if step.result is value), None)

    def render(self, tree: Any) -> str:
        if issubclass(type(tree), Symbol):
            return tree.code_
        if type(tree) is dict:
            return "{" + "".join(f"{self.render(key)}: {self.render(item)}, " for key, item in tree.items()) + "}"
        if type(tree) is slice:
            return f"slice{self.render((tree.start, tree.stop, tree.step))}"
        if type(tree) in (tuple, list):
            items = "".join(f"{self.render(item)}, " for item in tree)
            return f"({items})" if type(tree) is tuple else f"[{items}]"
        return self.constant(tree)

    def function(self, parameters: list[str], lines: list[str]) -> Callable[..., Any]:
        namespace = dict(self.constants)
        source = "\n    ".join([f"def traced({', '.join(parameters)}):", *lines])
        exec(compile(source, "<normkit.accelerate>", "exec"), namespace)
        return namespace["traced"]

    def compile(self, parameters: list[str] | None = None) -> Callable[..., Any]:
        """A function of the module and the inputs. It drops each value after its last use, to free its memory."""
        last_use = {code: step for step in self.steps for code in (step.result.code_, *step.operands())}
        locals_ = {step.result.code_ for step in self.steps} - set(symbols_in(self.output))
        lines = []
        for step in self.steps:
            arguments = [*map(self.render, step.args), *(f"{key}={self.render(v)}" for key, v in step.kwargs.items())]
            callee = f"{arguments.pop(0)}.{step.target}" if type(step.target) is str else self.render(step.target)
            lines.append(f"{step.result.code_} = {callee}({', '.join(arguments)})")
            used = dict.fromkeys((*step.operands(), step.result.code_))
            lines += [f"del {code}" for code in used if code in locals_ and last_use[code] is step]
        lines.append(f"return {self.render(self.output)}")
        return self.function(parameters or ["self", *[value.code_ for value in self.inputs]], lines)
