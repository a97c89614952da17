"""Tracing one module's own forward, with its children as opaque steps.

torch.fx would bake in whatever the code read: the mode, a flag, a random number, `isinstance` of a tensor. Here the
code runs on a stand-in for the module and on stand-ins for its globals. Whatever it reads becomes a *guard*, checked
on each call, and whatever it calls becomes a step, so the graph does exactly what the code would. Nothing global is
patched, so this is safe while other threads run.
"""

import builtins
import functools
import inspect
from collections.abc import Callable
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.internals import assertion
from normkit.layers.base import is_unobserved
from normkit.surgery.bytecode import refuse_untestable_step, vetting
from normkit.surgery.graph import Graph, Symbol, Untraceable, Value, is_constant, leaves
from normkit.surgery.sites import TORCH_LAYERS, activation_of
from normkit.surgery.traits import original_forward

_PURE = (len, range, enumerate, zip, iter, reversed, tuple, list, dict, bool, int, float, min, max, any, all, sum)
_FALSE_IN_EAGER = (torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling)
_MISSING = object()
_SHARES_STATE = "it reads attributes that one of its calls may set"


class TensorKind(NamedTuple):
    """What a trace may assume of a tensor argument. Its sizes stay unknown."""

    dtype: torch.dtype
    ndim: int
    order: tuple[int, ...] | None  # the dimensions from outermost to innermost, unless it is contiguous


class Signature(NamedTuple):
    """Each argument as a `TensorKind`, as its type, or as itself if it is None, a boolean or a string."""

    kinds: tuple[Any, ...]
    keywords: tuple[str, ...] = ()  # the names of the last ones


def is_literal(kind: Any) -> bool:
    return kind is None or type(kind) in (bool, str)


class StandIn(Symbol):
    """A module, a function, a configuration or any other object that the code reached."""

    __slots__ = ("real_", "tracer_")
    real_: Any
    tracer_: "Tracer"

    def __init__(self, tracer: "Tracer", real: Any, code: str) -> None:
        super().__init__(tracer.graph, code)
        object.__setattr__(self, "tracer_", tracer)
        object.__setattr__(self, "real_", real)

    def __getattribute__(self, name: str) -> Any:
        if name in ("code_", "graph_", "real_", "tracer_", "_refuse"):
            return object.__getattribute__(self, name)
        if name == "__class__":
            return StandIn(self.tracer_, type(self.real_), f"type({self.code_})")
        return self.tracer_.attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer_.call(self, args, kwargs)

    def __iter__(self) -> Any:
        return self.tracer_.attribute(self, "__iter__")() if isinstance(self.real_, nn.Module) else self._refuse()

    def __len__(self) -> int:
        return self.tracer_.attribute(self, "__len__")() if isinstance(self.real_, nn.Module) else self._refuse()

    def __getitem__(self, key: Any) -> Any:
        if type(self.real_).__getitem__ not in (nn.Sequential.__getitem__, nn.ModuleList.__getitem__):
            self._refuse()
        return list(self._modules.values())[int(key)]

    def __bool__(self) -> bool:
        is_plain = not hasattr(type(self.real_), "__bool__")
        return (not hasattr(type(self.real_), "__len__") or len(self) > 0) if is_plain else self._refuse()

    __eq__ = Symbol._refuse


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def _is_traced(frame: FrameType) -> bool:
    return type(frame.f_globals) is _Globals


class Tracer:
    """After construction, either `graph` is complete or `failure` says why not. The guards hold for both."""

    def __init__(self, module: nn.Module, signature: Signature, inlines_activations: bool = True) -> None:
        self.graph, self.signature, self.failure = Graph(), signature, ""
        self.tensors: dict[str, Tensor] = {}  # the module's tensors that the code read, by their expressions
        self.reads_rank = False  # of an argument
        self._guards: dict[str, None] = {}
        self._exposed: tuple[str, ...] = ()  # how the attributes begin that an opaque step may have set
        self.graph.before_step = functools.partial(refuse_untestable_step, _is_traced)
        self._inlines_activations = inlines_activations
        self.graph.inputs = [self._input(kind) for kind in signature.kinds]
        given = [
            kind if is_literal(kind) else value for kind, value in zip(signature.kinds, self.graph.inputs, strict=True)
        ]
        count = len(given) - len(signature.keywords)
        args, kwargs = (
            (StandIn(self, module, "self"), *given[:count]),
            zip(signature.keywords, given[count:], strict=True),
        )
        try:
            self.graph.finish(self._run(original_forward(module), *args, **dict(kwargs)))
        except Untraceable as error:
            self.failure = str(error)
        except Exception as error:  # anything that foreign code can raise on symbolic values
            self.failure = f"tracing it raised {type(error).__name__}"

    def guard(self) -> Callable[[nn.Module], bool]:
        """Whether a module would do now what this one did when it was traced."""
        lines = [f"try: return {' and '.join(self._guards) or True}", "except Exception: return False"]
        return self.graph.function(["self"], lines)

    def require(self, expression: str, value: Any) -> Any:
        relation = "==" if is_constant(value) and value is not None else "is"
        if not any(guard.startswith(f"{expression} {relation} ") for guard in self._guards):
            self._guards[f"{expression} {relation} {self.graph.constant(value)}"] = None
        return value

    def _input(self, kind: Any) -> Value:
        if not isinstance(kind, TensorKind):
            return self.graph.new_value({"class_": lambda: kind})

        def rank() -> int:
            self.reads_rank = True
            return kind.ndim

        return self.graph.new_value({"class_": lambda: Tensor, "dtype": lambda: kind.dtype, "ndim": rank})

    def _wrap(self, real: Any, code: str, is_fixed: bool = False) -> Any:
        """`is_fixed`: a function or class at module level, which is not worth a guard."""
        if code.startswith(self._exposed) and not (callable(real) or isinstance(real, nn.Parameter)):
            raise Untraceable(_SHARES_STATE)
        if is_constant(real):
            return real if is_fixed and isinstance(real, torch.dtype) else self.require(code, real)
        if is_fixed and (inspect.isroutine(real) or isinstance(real, (type, ModuleType))):
            return StandIn(self, real, self.graph.constant(real))
        if _is_free_function(real) or isinstance(real, type):
            self.require(code, real)
        else:
            self.require(f"type({code})", type(real))
        if not isinstance(real, Tensor):
            return StandIn(self, real, code)
        self.tensors[code] = real
        facts = {name: functools.partial(self.require, f"{code}.{name}", getattr(real, name)) for name in _TENSOR_FACTS}
        return Value(self.graph, code, {**facts, "class_": lambda: type(real)})

    def attribute(self, owner: StandIn, name: str) -> Any:
        real, code = owner.real_, owner.code_
        if isinstance(real, nn.Module):
            if name == "_modules":
                self.require(f"tuple({code}._modules)", tuple(real._modules))
                return {key: self._wrap(child, f"{code}._modules[{key!r}]") for key, child in real._modules.items()}
            for table in ("_parameters", "_buffers", "_modules"):
                if name in vars(real)[table]:
                    return self._wrap(vars(real)[table][name], f"{code}.{table}[{name!r}]")
            member = _MISSING if name in vars(real) else inspect.getattr_static(type(real), name, _MISSING)
            if isinstance(member, property):
                return self._run(member.fget, owner)
            if isinstance(member, FunctionType) and name != "forward":  # another forward stays one step
                self.require(f"({name!r} in {code}.__dict__)", False)
                return functools.partial(self._run, member, owner)
        if not hasattr(real, name):
            self.require(f"hasattr({code}, {name!r})", False)
            raise AttributeError(name)
        expression = f"{code}.{name}" if name.isidentifier() else f"getattr({code}, {name!r})"
        return self._wrap(getattr(real, name), expression, is_fixed=isinstance(real, ModuleType))

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real = callee.real_
        if isinstance(real, nn.Module):
            return self._call_child(callee, args, kwargs)
        if any(real is function for function in _FALSE_IN_EAGER):
            return False
        is_pure = real is torch.finfo or any(real is function for function in _PURE)
        if is_pure and not any(type(arg) is Value for arg in args):
            return real(*args, **kwargs)
        if inspect.isfunction(real) and real in TORCH_LAYERS:
            return self._run(real, *args, **kwargs)
        if real is assertion and type(args[0]) is bool:
            return assertion(args[0], "")
        if inspect.isfunction(real) and real.__module__.split(".")[0] not in ("torch", "normkit"):
            inlined = self._attempt(real, args, kwargs, lambda steps: True)
            if inlined is not _MISSING:
                return inlined
        return self._opaque(real if _is_free_function(real) else callee, args, kwargs)

    def _opaque(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """Guards read an attribute before the first step, and a tensor is fetched at its use. A step may set either."""
        for leaf in leaves((target, args, kwargs)):
            if type(leaf) is StandIn:
                owner = leaf.code_.rpartition(".")[0] if inspect.ismethod(leaf.real_) else leaf.code_
                self._exposed += (f"{owner}.",)
        if any(code.startswith(self._exposed) and not isinstance(t, nn.Parameter) for code, t in self.tensors.items()):
            raise Untraceable(_SHARES_STATE)
        return self.graph.record(target, args, kwargs)

    def _call_child(self, child: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real = child.real_
        is_stateless = not (real._parameters or real._buffers or real._modules)
        if self._inlines_activations and is_stateless and type(real).__call__ is nn.Module.__call__:
            check = f"{self.graph.constant(is_unobserved)}({child.code_})"
            guards = dict(self._guards)
            if self.require(check, is_unobserved(real)):
                inlined = self._attempt(original_forward(real), (child, *args), kwargs, _is_activation_or_nothing)
                if inlined is not _MISSING:
                    return inlined
                self._guards = guards
        return self._opaque(child, args, kwargs)

    def _attempt(self, function: Any, args: Any, kwargs: Any, accepts: Callable[[list[Any]], bool]) -> Any:
        """Trace through a function, or leave no step behind."""
        start = len(self.graph.steps)
        try:
            result = self._run(function, *args, **kwargs)
            if accepts(self.graph.steps[start:]):
                return result
        except Exception:  # then it becomes one opaque step
            pass
        del self.graph.steps[start:]
        return _MISSING

    def _run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a copy of the function whose globals and closure are stand-ins."""
        if function in TORCH_LAYERS and len(args) == 2 and not kwargs:
            return self.graph.record(TORCH_LAYERS[function], (args[1], args[0]))
        if function is nn.Dropout.forward and (args[0].p == 0 or not args[0].training):
            return args[1]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure = [
            cell
            if name == "__class__"
            else CellType(self._wrap(cell.cell_contents, f"{self.graph.constant(cell)}.cell_contents"))
            for name, cell in cells.items()
        ]

        def look_up(name: str) -> Any:
            if name in function.__globals__:
                return self._wrap(
                    function.__globals__[name], f"{self.graph.constant(function.__globals__)}[{name!r}]", True
                )
            if name == "super":
                return lambda *given: _Super(self, *(given or (cells["__class__"].cell_contents, args[0])))
            return _INSPECTORS.get(name) or self._wrap(getattr(builtins, name), name, is_fixed=True)

        copy = FunctionType(function.__code__, _Globals(look_up), None, function.__defaults__, tuple(closure))
        copy.__kwdefaults__ = function.__kwdefaults__
        with vetting(_is_traced):
            return copy(*args, **kwargs)


_TENSOR_FACTS = ("dtype", "ndim", "shape")


def _is_free_function(real: Any) -> bool:
    """As against a method, which is a new object at each access."""
    return inspect.isfunction(real) or (inspect.isbuiltin(real) and real.__module__ is not None)


def _is_activation_or_nothing(steps: list[Any]) -> bool:
    return not steps or (len(steps) == 1 and activation_of(steps[0]) is not None)


class _Super:
    def __init__(self, tracer: Tracer, start: Any, owner: StandIn) -> None:
        self.parts_ = tracer, _unwrapped(start), owner

    def __getattr__(self, name: str) -> Any:
        tracer, start, owner = self.parts_
        return functools.partial(tracer._run, getattr(super(start, owner.real_), name).__func__, owner)


def _unwrapped(kind: Any) -> Any:
    return tuple(map(_unwrapped, kind)) if type(kind) is tuple else kind.real_ if type(kind) is StandIn else kind


def _isinstance(subject: Any, kinds: Any) -> bool:
    if type(subject) is not Value:
        return isinstance(_unwrapped(subject) if type(subject) is StandIn else subject, _unwrapped(kinds))
    return issubclass(subject.class_, _unwrapped(kinds))


def _hasattr(subject: Any, name: str) -> bool:
    return hasattr(subject.class_, name) or subject._refuse() if type(subject) is Value else hasattr(subject, name)


_INSPECTORS = {"isinstance": _isinstance, "hasattr": _hasattr, "getattr": getattr}
