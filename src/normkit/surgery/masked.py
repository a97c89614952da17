"""Giving the norms of an existing model a padding mask, for the length of a block."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit import functional, internals
from normkit.errors import ArgumentError
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.recomputation import is_recomputing
from normkit.registry import method_of
from normkit.state import require_module
from normkit.surgery.recognize import Found
from normkit.surgery.rewrite import Only, Report, selected_norms

_METHODS = ("batch", "instance", "group")
_WITH_MASK: dict[object, Callable[..., Tensor]] = {
    F.batch_norm: functional.batch_norm,
    F.instance_norm: functional.instance_norm,
    F.group_norm: functional.group_norm,
}


@contextlib.contextmanager
def masked(model: nn.Module, mask: Tensor | Sequence[Tensor], only: Only = None) -> Iterator[None]:
    """Inside the block, padding stays out of the statistics of the model's Batch, Instance and Group Norms.

    Their output and their gradient are 0 at padded positions. A chosen norm that no mask fits raises `ArgumentError`.

    Args:
        model: Its norms may be torch's, subclasses of them, or normkit's.
        mask: True, or 1, where valid, and shaped like a norm's input without its channel axis. Give several for
            several resolutions: each norm takes the one that fits.
        only: The layers to mask, by name: a glob, several, or a function. By default, all.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(4, 8, 1), torch.nn.BatchNorm1d(8))
        >>> valid = torch.arange(20) < torch.tensor([[20], [12]])
        >>> with normkit.masked(model, valid):
        ...     y = model(torch.randn(2, 4, 20))
    """
    require_module(model)
    masks = _by_shape(mask)
    norms = [found for found in selected_norms(model, only, Report("masked")) if _pools_positions(found)]
    if not norms:
        raise ArgumentError(f"found no Batch, Instance or Group Norm in the {'model' if only is None else 'selection'}")
    masking = _Masking(norms, masks)
    with masking.applied():
        yield
    if masking.to_be_repeated:
        raise ArgumentError(
            f"{min(masking.to_be_repeated)} ran in a reentrant checkpoint, which backward would repeat without the "
            "mask; call backward inside the block, or checkpoint with use_reentrant=False"
        )


def _by_shape(given: Tensor | Sequence[Tensor]) -> dict[tuple[int, ...], Tensor]:
    masks: dict[tuple[int, ...], Tensor] = {}
    for mask in given if isinstance(given, Sequence) else [given]:
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor or a sequence of tensors, got {type(mask).__name__}")
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise ArgumentError("a mask must be boolean, or hold only 0 for padding and 1 for valid positions")
        valid = mask.to(torch.bool, copy=True)  # a checkpoint may need it after the caller has refilled it
        if not torch.equal(masks.setdefault(tuple(mask.shape), valid), valid):
            raise ArgumentError(f"two masks have shape {tuple(mask.shape)}; give each a block of its own, with only=")
    return masks


def _pools_positions(found: Found) -> bool:
    if isinstance(found.module, ChannelwiseLayer):
        return True
    if found.norm is not None:
        return found.norm.method in _METHODS and not found.norm.is_fixed
    return getattr(method_of(found.module), "name", None) in _METHODS


class CallWatcher(TorchFunctionMode):
    """A mode that must see a norm's call of torch's function, also where a block replaces that with a masked one."""

    def before_norm(self, function: Any, args: Any, kwargs: Any, mask: Tensor | None) -> tuple[Any, Any]:
        """Gives the arguments to go on with."""
        raise NotImplementedError


class _MaskedFunctions(TorchFunctionMode):
    """A subclass may transpose or cast its input first, so the mask goes in where it calls torch's function."""

    def __init__(self, mask_for: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.mask_for, self.was_used = mask_for, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _WITH_MASK:
            return function(*args, **(kwargs or {}))
        self.was_used, mask, kwargs = True, self.mask_for(args[0]), kwargs or {}
        for mode in () if torch.compiler.is_compiling() else internals.function_modes():
            if isinstance(mode, CallWatcher):
                args, kwargs = mode.before_norm(function, args, kwargs, mask)
        return _WITH_MASK[function](*args, **kwargs, mask=mask)


class _StandIn:
    """Takes the place of a method on one module. Of several blocks around one norm, the innermost counts."""

    def __init__(self, call: Callable[..., Any], method: Any, masks: dict[tuple[int, ...], Tensor]) -> None:
        self.call, self.masks = call, masks
        self.method: Any = method.method if isinstance(method, _StandIn) else method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.method, *args, **kwargs)

    def __reduce__(self) -> Any:
        raise ArgumentError("a model cannot be copied or pickled inside a block of normkit.masked; its state dict can")


def mask_in_force(norm: nn.Module, x: Tensor) -> Tensor | None:
    """The one that an open block gives this norm for this input."""
    stand_in = vars(norm).get("run", vars(norm).get("forward"))
    mask = stand_in.masks.get((*x.shape[:1], *x.shape[2:])) if isinstance(stand_in, _StandIn) else None
    return None if mask is None else mask.to(x.device)


class _Masking:
    def __init__(self, norms: list[Found], masks: dict[tuple[int, ...], Tensor]) -> None:
        self.norms, self.masks, self.has_gradients = norms, masks, torch.is_grad_enabled()
        self.to_be_repeated: set[str] = set()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for found in self.norms:
                is_ours, attributes = isinstance(found.module, ChannelwiseLayer), vars(found.module)
                name, call = ("run", self._run_ours) if is_ours else ("forward", self._run_foreign)
                if name in attributes:
                    undo.callback(attributes.__setitem__, name, attributes[name])
                else:
                    undo.callback(attributes.pop, name, None)
                attributes[name] = _StandIn(functools.partial(call, found), getattr(found.module, name), self.masks)
            yield

    def _mask_for(self, found: Found, x: Tensor) -> Tensor:
        name, shape = found.name or "the model", (*x.shape[:1], *x.shape[2:])
        fitting = [mask for own, mask in self.masks.items() if own == shape]
        if not fitting:
            raise ArgumentError(
                f"{name} got input of shape {tuple(x.shape)}, so it needs a mask of shape {shape}, and those given "
                f"have {', '.join(map(str, self.masks)) or 'none'}; add one, or leave the layer out with only="
            )
        if not torch.compiler.is_compiling():
            self._prepare_for_repeats(name)
        return fitting[0].to(x.device)

    def _prepare_for_repeats(self, name: str) -> None:
        """Activation checkpointing runs the norm again in backward, which may come after the block."""
        if is_recomputing():
            self.to_be_repeated.discard(name)
        elif self.has_gradients and internals.is_inside_autograd_function() and not torch.is_inference_mode_enabled():
            self.to_be_repeated.add(name)
        internals.repeat_checkpoints_within(self.applied)

    def _run_ours(self, found: Found, run: Callable[..., Tensor], x: Tensor, keywords: Any) -> Tensor:
        mask, own = self._mask_for(found, x), keywords.get("mask")
        return run(x, {**keywords, "mask": mask if own is None else mask & own})

    def _run_foreign(self, found: Found, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module: Any = found.module
        if getattr(forward, "__func__", None) is nn.SyncBatchNorm.forward and module.training:
            (x,) = *args, *kwargs.values()
            return SyncBatchNorm.normalize(module, x, None, None, self._mask_for(found, x))
        count = getattr(module, "num_batches_tracked", None) if module.training else None
        before = None if count is None else count.clone()
        functions = _MaskedFunctions(functools.partial(self._mask_for, found))  # under Dynamo, `as` would give None
        try:
            with functions:
                y = forward(*args, **kwargs)
        except ArgumentError:
            if count is not None:  # torch's layer counts a batch before it has seen whether that is refused
                count.copy_(before)
            raise
        if not functions.was_used:
            raise ArgumentError(
                f"{found.name or 'the model'} does not call torch's batch_norm, instance_norm or group_norm, so it "
                "cannot be given a mask; leave it out with only="
            )
        return y
