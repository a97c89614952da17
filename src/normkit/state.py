"""Running someone's model without leaving a trace on it."""

import contextlib
import copy
import itertools
import random
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.internals import ConvolutionBase, tree_leaves, tree_map

LINEAR_LAYERS = (nn.Linear, ConvolutionBase)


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

    def run(self, model: nn.Module) -> Any:
        """The model gets copies, since it may work in place or fill a cache."""
        args, kwargs = tree_map(_copied, tuple(self))
        return model(*args, **kwargs)


def _copied(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        leaf = argument.detach().clone()
        return leaf.requires_grad_().clone() if argument.requires_grad else leaf
    return argument if callable(argument) else copy.deepcopy(argument)


def unwrapped(model: Any) -> nn.Module:
    """Without the wrappers that communicate or compile, and that hide the forward's signature."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrapped(model.module)
    return unwrapped(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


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


class Snapshot:
    """The structure of a model: each module's class, attributes, children and hooks, but not its tensors' values."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
        self._containers = [
            (value, value.copy())
            for _, _, attributes in self._modules
            for value in attributes.values()
            if type(value) in (dict, list, set, OrderedDict)
        ]

    def restore(self) -> None:
        for module, kind, attributes in self._modules:
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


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


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Forward passes inside the block change no statistics, modes or random state."""
    # Some layers change a parameter as they run: a projected gate, a codebook, a renormalized embedding. Linear and
    # convolution weights, which are most of a model's memory, are not copied.
    bulk = {id(module._parameters.get("weight")) for module in model.modules() if isinstance(module, LINEAR_LAYERS)}
    kept = [(p, p.data, p.detach().clone()) for p in model.parameters() if id(p) not in bulk]
    try:
        with same_randomness(model), scratch_buffers(model):
            yield
    finally:
        torch.clear_autocast_cache()  # or an enclosing autocast would go on using its casts of weights that then change
        for parameter, memory, values in kept:
            parameter.data = memory
            if not memory.is_meta and not torch.equal(memory, values):
                memory.copy_(values)
