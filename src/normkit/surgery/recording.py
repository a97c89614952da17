"""One call of one norm module, on random tensors, as a torch.fx graph of the torch functions that it called.

The code really runs, on a twin of the module, and torch reports each function to a `TorchFunctionMode`. Unlike
`torch.fx.symbolic_trace` this patches nothing, and lets the code ask for dtypes and ranks.
"""

import contextlib
import functools
import numbers
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property

from normkit.internals import COMPILED_CALL, assertion, is_any_autocast_enabled, unprofiled, unwatched
from normkit.state import Snapshot, same_randomness
from normkit.surgery.dependencies import Dependencies
from normkit.surgery.interception import uninstall
from normkit.surgery.redirect import arguments_of
from normkit.surgery.sites import Order, site_of

_FIXED_FACTS = {"dtype", "device", "layout", "ndim", "dim", "ndimension", "is_floating_point", "is_complex"}
_FIXED_FACTS |= {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "element_size"}
_SIZES = {"shape", "size", "numel", "nelement", "__len__", "is_contiguous"}
_CONSTANTS = (type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format)
_LARGEST_TENSOR = 2**24
PROBE_BATCHES = 6  # a twin's count of batches


class Unrecordable(Exception):
    """The forward does something that a graph cannot repeat."""


class Rejected(Unrecordable):
    """The forward raised an error on these inputs."""


class Probe(NamedTuple):
    """A tensor argument to be filled with random values."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    order: Order | None = None
    device: torch.device = torch.device("cpu")
    has_gaps: bool = False  # as a slice has

    def filled(self, generator: torch.Generator, scale: float = 1.0) -> Tensor:
        order = self.order or tuple(range(len(self.shape)))
        step = 1 + self.has_gaps
        tensor = torch.empty_permuted((*self.shape, step), (*order, len(order)), dtype=self.dtype, device=self.device)
        tensor = tensor[..., 0]
        return tensor.copy_((torch.randn(self.shape, generator=generator, dtype=torch.float32) + 0.5) * scale)


def random_like(tensor: Tensor, generator: torch.Generator, device: torch.device, dtype: Any = None) -> Tensor:
    """Positive values, which suit a variance as well as a weight."""
    if not tensor.is_floating_point():
        return torch.full(tensor.shape, PROBE_BATCHES, dtype=tensor.dtype, device=device)
    return (torch.rand(tensor.shape, generator=generator) + 0.5).to(device, dtype or tensor.dtype)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """A trial can be due in the middle of the user's forward pass, under whatever modes that has set."""
    has_gradients = torch.is_grad_enabled()
    with (
        unwatched(),
        unprofiled(),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradients),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def name_of(node: fx.Node) -> str:
    """That of the operation, alike for a function, a method and an operator. One in place ends in an underscore."""
    return node.meta.get("name", "")


def function_name(function: Any) -> str:
    """Of what torch reports to a mode. A tensor's attribute comes as the `__get__` of its descriptor."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def tensor_names(module: nn.Module, dependencies: Dependencies) -> tuple[str, ...]:
    """The attributes that hold a tensor and are neither parameter nor buffer, as a pruned weight is."""
    return tuple(
        name for name, value in vars(module).items() if isinstance(value, Tensor) and name in dependencies.names
    )


def _twin(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
    twin._modules = {name: None if child is None else _twin(child) for name, child in module._modules.items()}
    uninstall(twin)
    return twin


def _contents(module: nn.Module) -> list[Any]:
    tables = [table for each in module.modules() for table in (vars(each), each._parameters, each._buffers)]
    return [part for table in tables for item in table.items() for part in item]


class Trace(TorchFunctionMode):
    """The graph's placeholders are three that a plan uses, then the tensor arguments, then the module's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.formula, self.norm, self.act = map(self.graph.placeholder, ("formula", "norm", "act"))
        self.inputs: dict[fx.Node, Probe] = {}
        self.tensors: dict[fx.Node, str] = {}  # with their names in the module
        self.values: dict[fx.Node, Any] = {}
        self.reads_sizes = self.reads_rank = False  # of anything but the module's own tensors
        self.reads_own_sizes = False  # or dtypes
        self.averages = False  # whether it read its count of batches, as momentum=None does
        self.saved: set[int] = set()  # the addresses of the memory that it saved for backward
        self.failure: Unrecordable | None = None
        self._nodes: dict[int, fx.Node] = {}
        self._modes = torch.is_grad_enabled(), is_any_autocast_enabled()

    @property
    def result(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes))).args[0]

    def saves(self, node: fx.Node) -> bool:
        return self.values[node].untyped_storage().data_ptr() in self.saved

    def add(self, node: fx.Node, value: Any, name: str = "") -> fx.Node:
        self.values[node], self._nodes[id(value)], node.meta["name"] = value, node, name
        return node

    def refuse(self, reason: str) -> Any:
        self.failure = Unrecordable(reason)  # in case the forward catches it
        raise self.failure

    def symbolic(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._nodes.get(id(value)) or self.refuse("its forward uses a tensor that is not its own")
        if isinstance(value, _CONSTANTS):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, slice):
            return slice(*map(self.symbolic, (value.start, value.stop, value.step)))
        if isinstance(value, (tuple, list)):
            return tuple(map(self.symbolic, value))
        return self.refuse(f"its forward passes a {type(value).__name__} to torch")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_attribute = kwargs or {}, function.__name__ == "__get__"
        name = function_name(function)
        operands = self.symbolic(args)
        keywords = {key: self.symbolic(value) for key, value in kwargs.items()}
        result = function(*args, **kwargs)
        if name in _FIXED_FACTS or name in _SIZES:
            is_of_data = operands[0] not in self.tensors
            self.reads_own_sizes |= not is_of_data
            self.reads_sizes |= is_of_data and name in _SIZES
            self.reads_rank |= is_of_data and name in ("ndim", "dim", "ndimension")
            return result
        if function is assertion and args[0] is True:
            return result
        if name == "__float__" and not args[0].is_floating_point() and result == PROBE_BATCHES + 1:
            self.averages = True
            return result
        if (torch.is_grad_enabled(), is_any_autocast_enabled()) != self._modes:
            self.refuse("its forward switches gradients or autocast, or has a derivative of its own")
        if not all(isinstance(part, Tensor) for part in (result if isinstance(result, tuple) else (result,))):
            self.refuse(f"its forward uses {name.strip('_')} of a tensor, which a graph cannot repeat")

        if "input" in keywords and not operands:  # so that a step's data is always its first argument
            operands = (keywords.pop("input"),)
        if is_attribute:
            node = self.graph.call_function(getattr, (operands[0], name))
        elif site_of(function) is not None:
            node = self.graph.call_function(function, tuple(arguments_of(function, operands, keywords).values()))
        elif is_tensor_method_or_property(function):
            node = self.graph.call_method(name, operands, keywords)
        else:
            node = self.graph.call_function(function, operands, keywords)
        is_in_place = keywords.get("inplace") or keywords.get("out") is not None or name.startswith("__i")
        name = name.removeprefix("__i" if is_in_place else "__").removesuffix("__")
        self.add(node, result, f"{name}_" if is_in_place else name)
        for index, part in enumerate(result if isinstance(result, tuple) else ()):
            self.add(self.graph.call_function(operator.getitem, (node, index)), part, "part")
        return result

    def call_child(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a child, as a step that may do anything to its first argument."""
        if kwargs or not args or not isinstance(args[0], Tensor):
            self.refuse("its forward gives a child more than tensors")
        with unwatched():
            result = args[0].clone()
        self.add(self.graph.create_node("call_module", name, self.symbolic(args)), result, "child")
        return result

    def pack(self, tensor: Tensor) -> int:
        """Nothing is kept, since no backward follows."""
        with unwatched():
            self.saved.add(tensor.untyped_storage().data_ptr())
        return 0


def _make_children_opaque(trace: Trace, twin: nn.Module) -> None:
    for name, child in twin.named_modules():
        if name:
            vars(child).update(dict.fromkeys(("forward", COMPILED_CALL), functools.partial(trace.call_child, name)))


def _fill(trace: Trace, twin: nn.Module, loose: tuple[str, ...], device: torch.device, dtype: Any) -> None:
    """Give the twin random tensors, each with its placeholder."""
    generator = torch.Generator().manual_seed(1)
    tables: Any = (twin._parameters, twin._parameters), (twin._buffers, twin._buffers), (vars(twin), loose)
    for table, names in tables:
        for name in names:
            node, tensor = trace.graph.placeholder(f"tensor{len(trace.tensors)}"), table[name]
            trace.tensors[node] = name
            if tensor is not None:
                if tensor.numel() > _LARGEST_TENSOR:
                    trace.refuse("it has a tensor too large for a norm")
                values = random_like(tensor, generator, device, dtype)
                table[name] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
                trace.add(node, table[name])


def record(
    module: nn.Module,
    dependencies: Dependencies,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    outline_in_training: bool | None = None,
    outline_dtype: torch.dtype = torch.float32,
) -> Trace:
    """Each tensor argument is a `Probe`. Raises `Unrecordable`.

    An outline is recorded in the given mode and with tensors of the given dtype, with each child as one step.
    """
    if dependencies.obstacle is not None:
        raise Unrecordable(dependencies.obstacle)
    with undisturbed():
        trace, twin, generator = Trace(), _twin(module), torch.Generator().manual_seed(0)

        def real(argument: Any) -> Any:
            if type(argument) is not Probe:
                return argument
            # Like an activation it needs a gradient, and yet may be changed in place.
            tensor = argument.filled(generator).add_(torch.zeros((), requires_grad=True))
            trace.inputs[trace.add(trace.graph.placeholder(f"input{len(trace.inputs)}"), tensor)] = argument
            return tensor

        args, kwargs = tuple(map(real, args)), {name: real(value) for name, value in kwargs.items()}
        device, dtype = next(iter(trace.inputs.values())).device, None
        if outline_in_training is not None:
            twin.training, dtype = outline_in_training, outline_dtype
            _make_children_opaque(trace, twin)
        _fill(trace, twin, tensor_names(module, dependencies), device, dtype)
        _run(trace, twin, dependencies, args, kwargs)
    return trace


def _run(trace: Trace, twin: nn.Module, dependencies: Dependencies, args: Any, kwargs: Any) -> None:
    before, snapshot = _contents(twin), Snapshot(twin)
    try:
        with same_randomness(twin), torch.autograd.graph.saved_tensors_hooks(trace.pack, torch.empty), trace:
            result = type(twin).forward(twin, *args, **kwargs)
    except Exception as error:  # anything that foreign code can raise on input that it is not meant for
        raise trace.failure or Rejected("it rejects the inputs that were tried") from error
    finally:
        after = _contents(twin)
        has_effects = dependencies.undo_changes()
        snapshot.restore()  # the twin shares the module's lists and dicts
    if trace.failure is not None:
        raise trace.failure
    if has_effects or len(before) != len(after) or any(map(operator.is_not, before, after)):
        raise Unrecordable("its forward sets attributes or other state")
    if not isinstance(result, Tensor):
        raise Unrecordable("its forward does not return one tensor")
    trace.graph.output(trace.symbolic(result))
