"""What layers share."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn, Unpack

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from normkit.errors import ArgumentError
from normkit.internals import CALL, count_function_modes, has_hooks, hides_keywords_from_a_hook, only_runs_forward
from normkit.ops.keywords import ChannelwiseKeywords, Modulation
from normkit.ops.shortcuts import Guards, Shortcut
from normkit.spec.activations import Act

_BUILT_IN = "normkit.layers", "normkit.methods"


@dataclasses.dataclass(frozen=True)
class Keywords:
    """The keywords of a fused call, as one positional argument.

    An ordinary forward hook is given only the positional arguments. With this among them, a tool that calls the layer
    again on what its hook saw computes the same.
    """

    given: Mapping[str, Any]

    def detach(self) -> NoReturn:
        """Opacus asks this of each argument, and would then call the layer on the first alone."""
        raise ArgumentError(
            f"per-sample gradients by hooks cannot follow a call fused with {', '.join(self.given)}; apply them outside"
        )


class FusingLayer(nn.Module):
    """A layer whose `forward(input, seen, **keywords)` takes the keywords of `normkit.functional`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shortcut = None if is_dynamo_compiling() else self.__dict__.get("_shortcut")
        if shortcut and (take := shortcut.take) and (y := take(self, args, kwargs)) is not None:
            return y
        call = super().__call__
        if only_runs_forward(self, call):  # which saves a call on one token a seventh of its time
            if shortcut is None and _may_have_shortcut(self):
                shortcut = self.__dict__["_shortcut"] = Shortcut()
            if shortcut and shortcut.is_due() and len(args) == 1:
                run = partial(self.forward, *args, **kwargs)
                return shortcut.learn(self, args[0], kwargs, run, partial(_explain, self))
            return self.forward(*args, **kwargs)
        if kwargs and hides_keywords_from_a_hook(self) and len(args) == 1 and not isinstance(args[0], Proxy):
            given = {name: value for name, value in kwargs.items() if value is not None}
            if given and type(self).forward.__module__.startswith("normkit.layers"):  # a user's may not take it
                args = args[0], Keywords(given)
        return call(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_shortcut"}

    def __prepare_scriptable__(self) -> NoReturn:
        raise ArgumentError(f"normkit's {type(self).__name__} cannot be scripted; script normkit.to_torch(model)")

    def _add_guards(self, guards: Guards) -> bool:
        """Whatever else decides its launch. False if no shortcut may repeat it."""
        return True


def _may_have_shortcut(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith(_BUILT_IN) and not count_function_modes()


def _explain(layer: FusingLayer, guards: Guards) -> bool:
    """A built-in layer reads nothing but its attributes, unless someone has patched it."""
    methods = {name: getattr(type(layer), name, None) for name in ("forward", "run", "normalize")}
    guards.keep_attributes(nn.Module, "__call__")
    guards.keep_attributes(type(layer), CALL, *[name for name in ("run", "normalize") if methods[name]])
    homes = [getattr(method, "__globals__", {}).get("__name__", "") for method in methods.values() if method]
    is_as_built = all(home.startswith(_BUILT_IN) for home in homes) and vars(layer).keys().isdisjoint(methods)
    if type(layer).__module__.startswith("normkit.methods"):  # they decide by the shape what to launch
        guards.keep_shape()
    return is_as_built and _may_have_shortcut(layer) and layer._add_guards(guards)


def merged(seen: object, keywords: Any) -> Any:
    """Explicit keywords win, since a hook may have changed them."""
    if not isinstance(seen, Keywords):
        raise TypeError(f"a norm takes one positional argument; pass the {type(seen).__name__} by keyword")
    return {**seen.given, **keywords}


def _call(layer: nn.Module, input: Tensor, seen: Keywords | None, keywords: Any) -> Any:
    return layer(input, **(keywords if seen is None else merged(seen, keywords)))


def _run_without_hooks(layer: Any, input: Tensor, keywords: Any) -> Any:
    return layer.run(input, keywords)


def record(layer: nn.Module, forward: Any, input: Proxy, seen: Any, keywords: Any) -> Any:
    """For torch.fx, from `forward`: record a call of the layer itself, so that the graph follows its mode."""
    tracer: Any = input.tracer
    is_root = tracer.root is layer
    if is_root:  # a graph cannot call its own root, so the layer becomes the child of a new one
        tracer.root, tracer.submodule_paths = nn.ModuleDict({"layer": layer}), None
    path = tracer.path_of_module(layer)
    if runs_only(layer, forward) and not is_root:
        given = {name: value for name, value in keywords.items() if value is not None}
        return tracer.create_proxy("call_module", path, (input,), given)
    itself = tracer.create_proxy("get_attr", path, (), {})
    if runs_only(layer, forward):  # the keywords are the graph's own, and not known yet
        return tracer.create_proxy("call_function", _call, (itself, input, seen, keywords), {})
    # Hooks, or a subclass's own forward, are being traced through and must not run a second time.
    return tracer.create_proxy("call_function", _run_without_hooks, (itself, input, keywords), {})


class ChannelwiseLayer(FusingLayer):
    """The base of a method for (N, C, ...) input. A subclass defines `normalize`, and inherits `forward`.

    Args:
        *args: Passed on to `torch.nn.Module`, which takes none.
        **kwargs: Passed on in the same way.

    Example:
        >>> class Centred(extend.ChannelwiseLayer):
        ...     def normalize(self, input, act, skip, mask, **modulation):
        ...         pooling = extend.Pooling(extend.plane_moments(input, mask).mean, 1.0)
        ...         return extend.apply_pooling(input, pooling, act=act, skip=skip, mask=mask, **modulation)
        >>> y = Centred()(torch.randn(8, 16, 12, 12), act="relu")
    """

    def forward(self, input: Tensor, seen: Keywords | None = None, **keywords: Unpack[ChannelwiseKeywords]) -> Tensor:
        """`act(norm(input)·scale + shift + skip)`, with positions where `mask` is False left out and set to zero."""
        if isinstance(input, Proxy):
            return record(self, ChannelwiseLayer.forward, input, seen, keywords)
        return self.run(input, keywords if seen is None else merged(seen, keywords))

    def run(self, input: Tensor, keywords: Any) -> Tensor:
        rest = {name: value for name, value in keywords.items() if value is not None}
        return self.normalize(input, rest.pop("act", None), rest.pop("skip", None), rest.pop("mask", None), **rest)

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        """`modulation` holds `scale`, `shift`, `segments` and `num_segments`, if the caller gave them."""
        raise NotImplementedError


def reset_affine(layer: Any) -> None:
    if layer.weight is not None:
        nn.init.ones_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def is_unobserved(module: nn.Module) -> bool:
    """Whether no hook or wrapper sees the calls of this module. Fusing would change what they see."""
    return not has_hooks(module) and "forward" not in module.__dict__


def runs_only(module: Any, forward: Any) -> bool:
    """Whether calling the module runs this `forward` and nothing else."""
    return getattr(type(module), "forward", None) is forward and is_unobserved(module)
