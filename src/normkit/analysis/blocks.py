"""`with` blocks that change what some of a model's modules do, for the thread that entered them.

While any thread has a block open, a stand-in takes the place of the module's method. It is no hook, because Dynamo
does not notice hooks that come and go. Whoever wrote a norm, the block gets its call as a `NormCall`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit import internals
from normkit.analysis.functions import function_name
from normkit.analysis.recognize import Found
from normkit.analysis.recording import REDUCTIONS
from normkit.analysis.watcher import NormCall, Watcher
from normkit.errors import ArgumentError
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.methods.revin import RevIN
from normkit.ops.calls import normalize_groups, normalize_planes
from normkit.recomputation import is_recomputing

# The order in which blocks get a call. Of several blocks of one stage, the innermost counts.
AROUND, MASKS, STATISTICS = range(3)

_lock = threading.Lock()  # held while stand-ins are put in place or taken away


class Block:
    stage: int

    def __init__(self, name: str, modules: list[Found]) -> None:
        self.name, self.modules = name, modules
        self._has_gradients = torch.is_grad_enabled()
        self._to_be_repeated: set[str] = set()

    def around(self, found: Found, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """At the stage `AROUND`, this runs in place of the module's forward."""
        raise NotImplementedError

    def on_norm(self, found: Found, call: NormCall) -> None:
        """At the later stages, this may set the call's `mask`, or `run`."""
        raise NotImplementedError

    def on_reduction(self, found: Found, operand: Tensor, result: Tensor) -> None:
        """A norm takes a statistic with its own arithmetic, which no `NormCall` can change."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        # A device's own thread would repeat checkpoints outside this thread's block.
        with torch.autograd.set_multithreading_enabled(False), self.applied():
            yield
        if self._to_be_repeated:
            raise ArgumentError(
                f"{min(self._to_be_repeated)} ran in a reentrant checkpoint, which backward would repeat without "
                f"normkit.{self.name}; call backward inside the block, or checkpoint with use_reentrant=False"
            )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for found in self.modules:
                stack.enter_context(_standing_in(_Entry(self, found)))
            yield

    def prepare_for_repeats(self, found: Found) -> None:
        """Activation checkpointing runs the module again in backward, which may come after the block."""
        if torch.compiler.is_compiling():
            return
        if is_recomputing():
            self._to_be_repeated.discard(label(found))
        elif self.is_in_reentrant_checkpoint():
            self._to_be_repeated.add(label(found))
        internals.repeat_checkpoints_within(self.applied)

    def is_in_reentrant_checkpoint(self) -> bool:
        return self._has_gradients and internals.is_inside_autograd_function() and not torch.is_inference_mode_enabled()


def label(found: Found) -> str:
    return found.name or "the model"


class _Entry(NamedTuple):
    block: Block
    found: Found


class _Entered(threading.local):
    def __init__(self) -> None:
        self.entries: tuple[_Entry, ...] = ()


class _StandIn:
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.method = module, name, getattr(module, name)
        self.entered: Any = _Entered()
        self.users, self.replaced = 0, {key: vars(module).get(key) for key in (name, internals.REPLICATE)}
        self._replicate = getattr(module, internals.REPLICATE, None)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """The module holds this method, and not the object, which Dynamo would guard by its identity."""
        innermost = {entry.block.stage: entry for entry in self.entered.entries}
        handlers = [innermost[stage] for stage in (MASKS, STATISTICS) if stage in innermost]
        call = partial(_run_norm, handlers, self.module, self.method) if handlers else self.method
        if AROUND not in innermost:
            return call(*args, **kwargs)
        block, found = innermost[AROUND]
        return block.around(found, call, *args, **kwargs)

    def replicate(self) -> nn.Module:
        """DataParallel's replica lives for one call, on a thread of its own, and takes this thread's blocks along."""
        replica = self._replicate()  # type: ignore[misc]
        vars(replica).pop(internals.REPLICATE, None)
        stand_in = _StandIn(replica, self.name)
        vars(replica)[self.name] = stand_in.call
        is_bound = getattr(self.method, "__self__", None) is self.module
        stand_in.method = MethodType(self.method.__func__, replica) if is_bound else self.method
        stand_in.entered = SimpleNamespace(entries=self.entered.entries)
        return replica

    def __reduce__(self) -> Any:
        raise ArgumentError("a model cannot be copied or pickled inside one of normkit's blocks; its state dict can")


def _method_name(module: nn.Module, stage: int) -> str:
    """Containers fuse only with layers whose `forward` is their own."""
    return "run" if isinstance(module, ChannelwiseLayer) and stage != AROUND else "forward"


def _stand_in_of(module: nn.Module, name: str) -> _StandIn | None:
    owner = getattr(vars(module).get(name), "__self__", None)
    return owner if isinstance(owner, _StandIn) else None


@contextlib.contextmanager
def _standing_in(entry: _Entry) -> Iterator[None]:
    module, attributes = entry.found.module, vars(entry.found.module)
    name = _method_name(module, entry.block.stage)
    with _lock:
        if (stand_in := _stand_in_of(module, name)) is None:
            stand_in = _StandIn(module, name)
            attributes |= {name: stand_in.call, internals.REPLICATE: stand_in.replicate}
        stand_in.users += 1
    stand_in.entered.entries += (entry,)
    try:
        yield
    finally:
        stand_in.entered.entries = tuple(other for other in stand_in.entered.entries if other is not entry)
        with _lock:
            stand_in.users -= 1
            for key, original in stand_in.replaced.items() if stand_in.users == 0 else ():
                attributes.pop(key, None)
                attributes |= {} if original is None else {key: original}


def mask_in_force(norm: nn.Module, x: Tensor) -> Tensor | None:
    """The one that an open block would give this norm for this input."""
    stand_in, call = _stand_in_of(norm, _method_name(norm, MASKS)), NormCall("batch", {"input": x})
    entries = () if stand_in is None else stand_in.entered.entries
    for block, found in [entry for entry in entries if entry.block.stage == MASKS][-1:]:
        with contextlib.suppress(ArgumentError):  # the call itself will raise it
            block.on_norm(found, call)
    return call.mask


def _offer(handlers: list[_Entry], call: NormCall) -> None:
    for block, found in handlers:
        block.on_norm(found, call)
        block.prepare_for_repeats(found)


def _run_norm(handlers: list[_Entry], module: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = handlers[0].found
    if isinstance(module, ChannelwiseLayer):
        return _run_ours(handlers, module, method, *args)
    if isinstance(module, RevIN):
        return _run_reversible(handlers, method, *args, **kwargs)
    if type(module).forward is nn.SyncBatchNorm.forward and module.training:  # which may not call torch's function
        (x,) = *args, *kwargs.values()
        return _run_ours(handlers, module, partial(_synchronized, module), x, {})
    if is_global_layer_norm(found) and len(args) == 1 and not kwargs:
        return _run_global_layer_norm(handlers, module, method, args[0])
    if has_own_running_formula(found) and not module.training and args and isinstance(args[0], Tensor):
        _offer(handlers, NormCall("custom", {"input": args[0], "training": False}))
    inside = _InsideNorm(handlers, module._buffers.get("num_batches_tracked"))  # under Dynamo, `as` would give None
    with inside:
        result = method(*args, **kwargs)
    if isinstance(module, nn.SyncBatchNorm) and not inside.has_seen_norm:
        raise ArgumentError(
            f"{label(found)} synchronizes in a way that no block can reach; convert it with normkit.sync"
        )
    return result


def _synchronized(module: Any, x: Tensor, keywords: Any) -> Tensor:
    return SyncBatchNorm.normalize(module, x, None, None, keywords.get("mask"))


def _run_ours(handlers: list[_Entry], layer: Any, run: Any, x: Tensor, keywords: Any) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() < 2:
        return run(x, keywords)  # which names the mistake
    if keywords.get("segments") is not None:
        block, found = handlers[0]
        raise ArgumentError(f"normkit.{block.name} cannot serve {label(found)}, which is called with segments")
    if isinstance(layer, internals.InstanceNormBase) and x.dim() == internals.unbatched_rank(layer):
        added = {name: keywords[name][None] for name in ("skip", "mask") if keywords.get(name) is not None}
        return _run_ours(handlers, layer, run, x[None], {**keywords, **added})[0]
    norm, is_last = handlers[0].found.norm, getattr(layer, "channels_last", False)
    names = "weight", "bias", "eps", "num_groups", "running_mean", "running_var"
    arguments: dict[str, Any] = {name: getattr(layer, name, None) for name in names}
    arguments["training"] = layer.training or arguments["running_mean"] is None
    arguments["input"] = x.movedim(-1, 1) if is_last else x
    fused = {name: value for name, value in keywords.items() if name != "mask" and value is not None}
    call = NormCall("custom" if norm is None else norm.method, arguments, mask=keywords.get("mask"), fused=fused)
    _offer(handlers, call)
    if call.run is not None:
        return call.finished(call.run(call))
    x = arguments["input"].movedim(1, -1) if is_last else arguments["input"]
    y = run(x, {**fused, "mask": call.mask})
    return call.finished(y.movedim(-1, 1)).movedim(1, -1) if is_last else call.finished(y)


def _run_reversible(handlers: list[_Entry], forward: Any, input: Tensor, mask: Tensor | None = None) -> Any:
    call = NormCall("revin", {"input": input.movedim(-1, 1)})
    _offer(handlers, call)
    if mask is not None and call.mask is not None and mask.dim() > call.mask.dim():  # one for each value
        call.mask = call.mask[..., None]
    both = call.mask if mask is None else mask if call.mask is None else mask & call.mask
    z, statistics = forward(call.arguments["input"].movedim(1, -1), both)
    return call.finished(z.movedim(-1, 1)).movedim(1, -1), statistics


def is_global_layer_norm(found: Found) -> bool:
    """Whether it is written by hand, and its description says all that it does."""
    norm = found.norm
    is_plain = norm is not None and norm.tail == () and not norm.unit_offset and norm.factor == 1
    return is_plain and norm.method == "group" and not norm.calls_torch and norm.axis is not None  # type: ignore[union-attr]


def has_own_running_formula(found: Found) -> bool:
    """Whether it is written by hand, and applies running statistics along axis 1 in eval."""
    return found.norm is not None and not found.norm.calls_torch and found.norm.running_mean is not None


def _run_global_layer_norm(handlers: list[_Entry], module: nn.Module, forward: Any, x: Tensor) -> Tensor:
    original, norm = handlers[0].found.module, handlers[0].found.norm
    assert norm is not None and norm.axis is not None
    arguments: dict[str, Any] = {"input": x.movedim(norm.axis, 1), "num_groups": 1, "eps": norm.eps}
    for role, tensor in (("weight", norm.weight), ("bias", norm.bias)):  # by name, since a replica has others
        names = [name for name, own in (original._parameters | original._buffers).items() if own is tensor]
        arguments[role] = None if tensor is None else (getattr(module, names[0]) if names else tensor).flatten()
    call = NormCall("group", arguments)
    _offer(handlers, call)
    if call.run is None and call.mask is None:
        return forward(x)
    return call.finished((call.run or _with_mask)(call)).movedim(1, norm.axis)


class _InsideNorm(Watcher):
    """A subclass may transpose or cast its input first, so the block comes in where it calls torch's function."""

    def __init__(self, handlers: list[_Entry], counter: Tensor | None) -> None:
        super().__init__(counter)
        self.handlers, self.has_seen_norm = handlers, False

    def on_norm(self, call: NormCall) -> None:
        self.has_seen_norm = True
        if call.run is None:  # otherwise it belongs to a norm inside this one
            _offer(self.handlers, call)
            call.run = call.run or (None if call.mask is None else _with_mask)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if function_name(function) in REDUCTIONS and args and isinstance(args[0], Tensor):
            for block, found in self.handlers:
                block.on_reduction(found, args[0], result[0] if isinstance(result, tuple) else result)
        return result


def _with_mask(call: NormCall) -> Tensor:
    given, keywords = call.arguments, {"mask": call.mask}
    x, affine = given["input"], (given["weight"], given["bias"], given["eps"])
    if call.method == "group":
        return normalize_groups(x, given["num_groups"], *affine, keywords)
    running = given["running_mean"], given["running_var"], given["momentum"], call.counter
    return normalize_planes(call.method == "instance", x, *affine, keywords, call.uses_input, *running)
