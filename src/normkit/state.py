"""Running someone's model without leaving a trace on it."""

import contextlib
import copy
import itertools
import operator
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit.errors import ArgumentError
from normkit.internals import ConvolutionBase, is_dynamo_imported, tree_leaves, tree_map

LINEAR_LAYERS = (nn.Linear, ConvolutionBase)

Result = TypeVar("Result")

_CONTAINERS = (dict, list, set, deque)
_ATOMS = {str, int, float, bool, type(None)}
# A model may refer to its trainer, and that to a data set, so the search for state has to end somewhere.
_DEEPEST_OBJECT, _LONGEST_SEARCHED = 3, 4096
_MOST_BYTES_COPIED = 2**30

_stance_lock = threading.RLock()  # the stance is the process's, so blocks that overlap would leave the wrong one


class Example(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(inputs: Any, kwargs: Mapping[str, Any] | None = None) -> "Example":
        """A tuple or list holds positional arguments and a mapping keyword arguments. Anything else is one argument."""
        if isinstance(inputs, Mapping):
            return Example((), {**inputs, **(kwargs or {})})
        args = () if inputs is None else tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
        return Example(args, dict(kwargs or {}))

    def run(self, model: Callable[..., Any]) -> Any:
        """The model gets copies, since it may work in place or fill a cache."""
        args, kwargs = tree_map(_copied, tuple(self))
        return model(*args, **kwargs)


def _copied(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        leaf = argument.detach().clone()
        return leaf.requires_grad_().clone() if argument.requires_grad else leaf
    return argument if callable(argument) else deep_copy(argument)


def deep_copy(original: Result) -> Result:
    with _CopyingValues():
        return copy.deepcopy(original)


class _CopyingValues(TorchFunctionMode):
    """torch refuses a deep copy of a tensor with a history, such as those in a model's cache of keys and values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return _copied(args[0])
        return function(*args, **kwargs or {})


def with_gradients_if_needed(run: Callable[[], Result]) -> Result:
    """Runs without gradients, or again with them if the forward differentiates, as a force field's does."""
    try:
        with torch.no_grad():
            return run()
    except RuntimeError as error:
        if "grad" not in str(error):  # torch has half a dozen messages for it
            raise
    with torch.enable_grad():
        return run()


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Inside the block, compiled models run their Python. Dynamo, which is slow to import, is not woken for this."""
    with _stance_lock, torch.compiler.set_stance("force_eager") if is_dynamo_imported() else contextlib.nullcontext():
        yield


def offloaded_modules(model: nn.Module) -> set[nn.Module]:
    """Those whose tensors a hook, their own or an ancestor's, fetches from elsewhere for each call."""
    hooked = [module for module in model.modules() if module._forward_pre_hooks or "forward" in vars(module)]
    on_meta = {below for module in hooked for below in module.modules() if has_meta_tensors(below)}
    return on_meta | offloaded_in_groups(model)


def offloaded_in_groups(model: nn.Module) -> set[nn.Module]:
    """diffusers leaves their tensors on a real device, buffers too, but keeps the true values apart."""
    hooks = {module: getattr(vars(module).get("_diffusers_hook"), "hooks", ()) for module in model.modules()}
    return {below for module, names in hooks.items() if "group_offloading" in names for below in module.modules()}


def has_meta_tensors(module: nn.Module) -> bool:
    """Among its own, not its children's."""
    return any(tensor.is_meta for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)))


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for a module."""
    return "_orig_mod" in module._modules


def unwrapped(model: Any) -> nn.Module:
    """Without the wrappers that communicate or compile, and that hide the forward's signature."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrapped(model.module)
    return unwrapped(model._modules["_orig_mod"]) if is_compiled_wrapper(model) else model


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a model's output, which may be nested in containers and dataclasses."""
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dataclass_fields__"):
            found += tensors_in(vars(leaf))
    return found


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ArgumentError(f"{name} is not initialized yet; run the model once first")


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class _Containers:
    """What some dicts, lists, sets and deques hold."""

    def __init__(self, containers: list[Any]) -> None:
        self._held = [(container, _contents(container)) for container in containers if container]
        self._empty = [container for container in containers if not container]  # most are a module's tables of hooks

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, before in self._held:
            now, half = _contents(container), len(before) // 2
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(before[:half], before[half:], strict=True):
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(before)


class Snapshot:
    """The structure of a model: each module's class, attributes, children and hooks, but not its tensors' values."""

    def __init__(self, model: nn.Module) -> None:
        self._classes = [(module, type(module)) for module in model.modules()]
        tables = [vars(module) for module, _ in self._classes]
        attributes = [value for table in tables for value in table.values() if isinstance(value, _CONTAINERS)]
        self._containers = _Containers([*tables, *attributes])
        self._scripted = [  # TorchScript keeps these outside Python
            (module, {"training": module.training, **dict(module.named_buffers(recurse=False))})
            for module, kind in self._classes
            if issubclass(kind, torch.jit.ScriptModule) and hasattr(module, "training")
        ]

    def restore(self) -> None:
        for module, kind in self._classes:
            module.__class__ = kind
        self._containers.restore()
        for module, attributes in self._scripted:
            for name, value in attributes.items():
                setattr(module, name, value)


@contextlib.contextmanager
def same_randomness(model: nn.Module) -> Iterator[None]:
    """Whatever the block draws, the generators of torch, NumPy and Python end where they began."""
    import numpy as np

    devices = {tensor.device for tensor in model.parameters() if tensor.device.type not in ("cpu", "meta")}
    kind = next(iter(devices)).type if devices else "cuda"
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device.index for device in devices], device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Inside the block the model works on copies of its buffers. Afterwards its modes and attributes are as before."""
    snapshot, copies = Snapshot(model), {}
    try:
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    if id(buffer) not in copies:
                        copies[id(buffer)] = buffer.detach().clone()
                    module._buffers[name] = copies[id(buffer)]
            if "skipped_updates" in vars(module):
                vars(module)["skipped_updates"] = vars(module)["skipped_updates"].clone()
        yield
    finally:
        snapshot.restore()


def _is_plain_object(value: Any) -> bool:
    """A cache, a meter or a configuration, say. Code, and the objects of Python's and torch's own, are not."""
    if isinstance(value, (nn.Module, SimpleNamespace)):
        return True
    package = type(value).__module__.partition(".")[0]
    return hasattr(value, "__dict__") and package != "torch" and package not in sys.stdlib_module_names


def _held_by(model: nn.Module) -> Iterator[Any]:
    """Everything that the modules' attributes lead to. The attributes of an object come as their dict."""
    pending: deque[tuple[Any, int]] = deque((module, 0) for module in model.modules())
    seen = set()
    while pending:
        value, depth = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, (*_CONTAINERS, tuple)):
            if 0 < len(value) <= _LONGEST_SEARCHED:
                pending += [(part, depth) for part in _contents(value) if type(part) not in _ATOMS]
        elif depth <= _DEEPEST_OBJECT and not isinstance(value, (Tensor, type)) and _is_plain_object(value):
            pending.append((vars(value), depth + 1))


def _bits(tensor: Tensor) -> Tensor:
    """Unlike floats, they equal themselves, and their sum is exact."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.itemsize, torch.uint8))


def _has_plain_values(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is Tensor and tensor.layout is torch.strided and not is_special


@contextlib.contextmanager
def _same_values(tensors: list[Tensor]) -> Iterator[None]:
    """A forward may change any tensor in place: clip a weight, renormalize an embedding, count its steps."""
    memories = [(tensor, tensor.data) for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    by_size = sorted((memory for _, memory in memories if _has_plain_values(memory)), key=Tensor.numel)
    copied = sum(total <= _MOST_BYTES_COPIED for total in itertools.accumulate(memory.nbytes for memory in by_size))
    copies = [(memory, memory.clone()) for memory in by_size[:copied]]
    sums = [(memory, _bits(memory).sum(dtype=torch.int32)) for memory in by_size[copied:]]
    try:
        yield
    finally:
        for tensor, memory in memories:
            if type(memory) is Tensor and tensor.is_meta == memory.is_meta:
                tensor.data = memory
        for memory, values in copies:
            if not torch.equal(_bits(memory), _bits(values)):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)
    for memory, checksum in sums:
        if _bits(memory).sum(dtype=torch.int32) != checksum:
            raise ArgumentError(
                f"the forward changed a tensor of shape {tuple(memory.shape)} in place, and it stays changed: only "
                f"the smallest {_MOST_BYTES_COPIED >> 30} GiB of a model's tensors are copied for a trial run"
            )


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Forward and backward passes inside the block change no tensor, gradient, attribute, mode or random state."""
    import numpy as np

    held, buffers = list(_held_by(model)), {*map(id, model.buffers())}
    tensors = [value for value in held if isinstance(value, Tensor) and id(value) not in buffers]
    containers = _Containers([value for value in held if isinstance(value, _CONTAINERS)])
    arrays = [value for value in held if type(value) is np.ndarray and value.flags.writeable]
    with contextlib.ExitStack() as stack:
        stack.callback(containers.restore)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)  # or an enclosing autocast would keep the casts of this run
        for array in arrays:
            stack.callback(np.copyto, array, array.copy())
        for generator in (value for value in held if isinstance(value, torch.Generator)):
            stack.callback(generator.set_state, generator.get_state())
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        with _same_values(tensors), same_randomness(model), scratch_buffers(model):
            yield
