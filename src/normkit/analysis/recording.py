"""One call of one norm module, as a torch.fx graph of the torch functions that it called.

The code really runs, on a copy of the module and on sample inputs, and torch reports each function to a watcher. Unlike
`torch.fx.symbolic_trace` this patches nothing, and lets the code ask for dtypes and ranks. The graph is judged by its
structure alone, so the values are all ones. A recording may be due inside the user's forward pass, on any thread, and
leaves no trace: only the functions listed here may run, and `Dependencies` refuses code that could have an effect.
"""

import contextlib
import functools
import numbers
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.overrides import is_tensor_method_or_property

from normkit.analysis.dependencies import Dependencies
from normkit.analysis.functions import NORM_NAMES, TORCH_NORMS, function_name
from normkit.analysis.graph.nodes import CASTS, PERMUTATIONS, RESHAPES, example, is_in_place
from normkit.analysis.watcher import Watcher
from normkit.internals import CALL, COMPILED_CALL, assertion, is_any_autocast_enabled, unprofiled, unwatched

Order = tuple[int, ...]  # a tensor's dimensions in memory, from the outermost to the innermost

REDUCTIONS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "linalg_norm", "linalg_vector_norm"}
_ELEMENTWISE = """
    add sub subtract mul multiply div divide true_divide floor_divide addcmul neg abs pow square sqrt rsqrt
    reciprocal exp clamp clamp_min clamp_max clip max maximum min minimum gt ge lt le eq ne copy
    relu relu6 hardtanh leaky_relu silu gelu hardswish hardsigmoid mish elu sigmoid tanh softplus
"""
_REPEATABLE = {*_ELEMENTWISE.split(), *REDUCTIONS, *NORM_NAMES, *CASTS, *RESHAPES, *PERMUTATIONS, "normalize", "double"}
_REPEATABLE |= {"contiguous", "clone", "detach", "expand", "expand_as", "getitem", "narrow", "chunk", "split", "cat"}
_REPEATABLE |= {"select", "index_select", "unbind", "mT", "T"}
_OPERATORS = {"__rsub__": operator.sub, "__rdiv__": operator.truediv, "__rtruediv__": operator.truediv}
_OPERATORS |= {"__rpow__": operator.pow}
_FIXED_FACTS = {"dtype", "device", "layout", "ndim", "dim", "ndimension", "is_floating_point", "is_complex"}
_FIXED_FACTS |= {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "element_size"}
_SIZES = {"shape", "size", "numel", "nelement", "__len__", "is_contiguous"}
_CONSTANTS = (type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format)
_LARGEST_TENSOR = 2**24


class Unrecordable(Exception):
    """The forward does something that a graph cannot repeat."""


class Rejected(Unrecordable):
    """The forward raised an error on these inputs."""


class OtherBranch(Exception):
    """A graph was run, and one of the module's counters now leads its forward another way. Nothing has changed."""


def expect(condition: Tensor, outcome: bool) -> None:
    if bool(condition) is not outcome:
        raise OtherBranch


class SampleInput(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    order: Order | None = None
    device: torch.device = torch.device("cpu")
    has_gaps: bool = False  # as a slice has
    requires_grad: bool = False

    def tensor(self) -> Tensor:
        order, step = self.order or tuple(range(len(self.shape))), 1 + self.has_gaps
        tensor = torch.empty_permuted((*self.shape, step), (*order, len(order)), dtype=self.dtype, device=self.device)
        # Like an activation it may need a gradient, and yet be changed in place.
        return tensor[..., 0].copy_(torch.ones((), requires_grad=self.requires_grad))


class _OnlyRank:
    """Stands for the shape of a sample input. Code that wants more than its length fails, and is recorded by size."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def __len__(self) -> int:
        return self._rank

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the sizes are not known")

    __getitem__ = __eq__ = __ne__ = __repr__ = _refuse
    __hash__ = None  # type: ignore[assignment]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Outside the modes that this thread has set."""
    has_gradients = torch.is_grad_enabled()
    with unwatched(), unprofiled(), torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield


def loose_tensors(module: nn.Module, dependencies: Dependencies) -> tuple[str, ...]:
    """The attributes that hold a tensor and are neither parameter nor buffer, as a pruned weight is."""
    names = dependencies.names
    return tuple(name for name, value in vars(module).items() if isinstance(value, Tensor) and name in names)


def _shallow_copy(module: nn.Module) -> nn.Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
    for name in (CALL, "named_modules"):  # which would lead back to the original
        vars(copy).pop(name, None)
    copy._modules = {name: None if child is None else _shallow_copy(child) for name, child in module._modules.items()}
    return copy


def _contents(module: nn.Module) -> list[Any]:
    tables = [table for each in module.modules() for table in (vars(each), each._parameters, each._buffers)]
    return [part for table in tables for item in table.items() for part in item]


class Recording(Watcher):
    """The graph's placeholders are the tensor arguments, and then all of the module's own tensors."""

    def __init__(self, hides_sizes: bool) -> None:
        super().__init__()
        self.graph, self.hides_sizes = fx.Graph(), hides_sizes
        self.inputs: list[fx.Node] = []
        self.tensors: dict[fx.Node, str] = {}  # with their names in the module
        self.reads_sizes = self.reads_rank = False  # of anything but the module's own tensors
        self.count: float | None = None  # of batches, if the forward has read it, as it does for momentum=None
        self.failure: Unrecordable | None = None
        self._nodes: dict[int, fx.Node] = {}
        self._all_nodes: list[fx.Node] = []  # also those that a rewrite takes out of the graph
        self._range: Any = None
        self._modes = torch.is_grad_enabled(), is_any_autocast_enabled()

    @property
    def result(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes))).args[0]

    @property
    def steps(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op.startswith("call")]

    def add(self, node: fx.Node, value: Any) -> fx.Node:
        node.meta["example_value"], self._nodes[id(value)] = value, node
        self._all_nodes.append(node)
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

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function_name(function)
        if function is torch.arange or (name == "tolist" and args[0] is self._range):
            self._range = function(*args, **kwargs)  # a list of axes, as code for TorchScript makes it
            return self._range
        operands, keywords = self.symbolic(args), {key: self.symbolic(value) for key, value in kwargs.items()}
        if name in _FIXED_FACTS or name in _SIZES:
            return self._answer(name, operands[0], function(*args, **kwargs))
        if function is assertion and type(args[0]) is bool:
            return function(*args, **kwargs)
        if name in ("__float__", "__bool__") and self._only_counts(operands[0]):
            return self._read_counter(operands[0], function(*args))
        if (torch.is_grad_enabled(), is_any_autocast_enabled()) != self._modes:
            self.refuse("its forward switches gradients or autocast, or has a derivative of its own")
        if name.startswith("dropout") and not (kwargs.get("training", True) and kwargs.get("p", 1)):
            return args[0]
        if name == "__bool__":
            self.refuse("its forward branches on the values of a tensor")
        is_known = name in _OPERATORS or name.removeprefix("__i").strip("_").replace("floordiv", "div") in _REPEATABLE
        if not is_known or getattr(function, "__module__", None) == "torch._ops":
            self.refuse(f"its forward uses {name.strip('_')}, which is part of none of the kernels' norms")
        return self._step(function, name, operands, keywords, function(*args, **kwargs))

    def _answer(self, name: str, node: fx.Node, answer: Any) -> Any:
        if node in self.tensors:
            return answer
        self.reads_rank |= name in ("ndim", "dim", "ndimension", "shape")
        if self.hides_sizes and isinstance(answer, torch.Size):
            return _OnlyRank(len(answer))
        self.reads_sizes |= name in _SIZES
        return answer

    def _only_counts(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            return node in self.tensors and not example(node).is_floating_point()
        return all(map(self._only_counts, node.all_input_nodes))

    def _read_counter(self, node: fx.Node, value: float | bool) -> float | bool:
        if type(value) is float:
            self.count = value
        elif any(map(is_in_place, self.steps)):  # a wrong branch could not be taken back
            self.refuse("its forward branches on a counter after it has changed a tensor")
        else:
            self.graph.call_function(expect, (node, value))
        return value

    def _step(self, function: Any, name: str, operands: Any, keywords: Any, result: Any) -> Any:
        if not all(isinstance(part, Tensor) for part in (result if isinstance(result, tuple) else (result,))):
            self.refuse(f"its forward uses {name.strip('_')} of a tensor, which a graph cannot repeat")
        if "input" in keywords and not operands:  # so that a step's data is always its first argument
            operands = (keywords.pop("input"),)
        if function.__name__ == "__get__":
            node = self.graph.call_function(getattr, (operands[0], name))
        elif name in _OPERATORS:
            node = self.graph.call_function(_OPERATORS[name], operands[::-1])
        elif is_tensor_method_or_property(function):
            node = self.graph.call_method(name, operands, keywords)
        else:
            node = self.graph.call_function(function, operands, keywords)
        self.add(node, result)
        for index, part in enumerate(result if isinstance(result, tuple) else ()):
            self.add(self.graph.call_function(operator.getitem, (node, index)), part)
        return result

    def call_child(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a child, as a step that may do anything to its first argument."""
        if kwargs or not args or not isinstance(args[0], Tensor):
            self.refuse("its forward gives a child more than tensors")
        with unwatched():
            result = args[0].clone()
        self.add(self.graph.create_node("call_module", name, self.symbolic(args)), result)
        return result

    def norm_calls(self) -> list[fx.Node]:
        """The steps that call one of torch's norm functions."""
        return [node for node in self.steps if node.op == "call_function" and node.target in TORCH_NORMS]

    def release(self) -> None:
        """Frees the examples at once. A graph is full of cycles, and would hold them until the collector comes."""
        for node in (*self._all_nodes, *self.graph.nodes):
            node.meta.clear()


class Outline(NamedTuple):
    """A recording for describing a norm: in this mode, with tensors of this dtype, and each child as one step."""

    training: bool
    dtype: torch.dtype = torch.float32


def _stand_in_for(tensor: Tensor, outline: Outline | None) -> Tensor:
    if not tensor.is_floating_point():
        values = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") if outline else tensor.clone()
    else:
        dtype, device = (outline.dtype, torch.device("cpu")) if outline else (tensor.dtype, tensor.device)
        values = torch.ones(tensor.shape, dtype=dtype, device=device)
    is_trained = tensor.requires_grad and outline is None
    return nn.Parameter(values, is_trained) if isinstance(tensor, nn.Parameter) else values.requires_grad_(is_trained)


def _fill(recording: Recording, copy: nn.Module, loose: tuple[str, ...], outline: Outline | None) -> None:
    """Gives the copy tensors of its own. Their placeholders are named as Dynamo would name them."""
    tables: Any = {"parameters": copy._parameters, "buffers": copy._buffers, "attributes": vars(copy)}
    for kind, table in tables.items():
        for name in loose if kind == "attributes" else list(table):
            node = recording.graph.placeholder(f"self_{kind}_{name if name.isidentifier() else len(recording.tensors)}")
            recording.tensors[node] = name
            if table[name] is not None:
                if table[name].numel() > _LARGEST_TENSOR:
                    recording.refuse("it has a tensor too large for a norm")
                table[name] = _stand_in_for(table[name], outline)
                recording.add(node, table[name])


def record(
    module: nn.Module,
    dependencies: Dependencies,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    outline: Outline | None = None,
    hides_sizes: bool = False,
    then: nn.Module | None = None,
) -> Recording:
    """Each tensor argument is a `SampleInput`. `then` is an activation for the result. Raises `Unrecordable`."""
    if dependencies.skip_reason is not None:
        raise Unrecordable(dependencies.skip_reason)
    with undisturbed():
        recording, copy = Recording(hides_sizes), _shallow_copy(module)

        def real(argument: Any) -> Any:
            if type(argument) is not SampleInput:
                return argument
            placeholder = recording.graph.placeholder(f"input{len(recording.inputs)}")
            recording.inputs.append(recording.add(placeholder, argument.tensor()))
            return example(placeholder)

        args, kwargs = tuple(map(real, args)), {name: real(value) for name, value in kwargs.items()}
        if outline is not None:
            copy.training = outline.training
            for name, child in [*copy.named_modules()][1:]:
                stand_in = functools.partial(recording.call_child, name)
                vars(child).update(dict.fromkeys(("forward", COMPILED_CALL), stand_in))
        _fill(recording, copy, loose_tensors(module, dependencies), outline)
        before = _contents(copy)
        result = _run(recording, functools.partial(type(copy).forward, copy, *args, **kwargs), then)
    after = _contents(copy)
    if len(before) != len(after) or any(map(operator.is_not, before, after)) or not dependencies.are_unchanged():
        raise Unrecordable("its forward sets attributes or other state")
    if not isinstance(result, Tensor):
        raise Unrecordable("its forward does not return one tensor")
    recording.graph.output(recording.symbolic(result))
    return recording


def _run(recording: Recording, forward: Any, then: nn.Module | None) -> Any:
    try:
        # No backward follows, and the hooks of a checkpoint around it must see none of this.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: 0, torch.empty), recording:
            result = forward() if then is None else then.forward(forward())
    except Exception as error:  # anything that foreign code can raise on input that it is not meant for
        recording.release()
        raise recording.failure or Rejected("it rejects the inputs that were tried") from error
    if recording.failure is not None:
        raise recording.failure
    return result
