"""What layers share."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules import module as every_module

from normkit.reference.activation import Act


def record(layer: nn.Module, forward: Any, input: Proxy, **kwargs: Any) -> Any:
    """For torch.fx, from `forward`: record a call of the layer itself, so that the graph follows its mode."""
    tracer: Any = input.tracer
    if tracer.root is layer:  # a graph cannot call its own root, so the layer becomes the child of a new one
        tracer.root, tracer.submodule_paths = nn.ModuleDict({"layer": layer}), None
    path = tracer.path_of_module(layer)
    if runs_only(layer, forward):
        given = {name: value for name, value in kwargs.items() if value is not None}
        return tracer.create_proxy("call_module", path, (input,), given)
    # Hooks, or a subclass's own forward, are being traced through and must not run a second time.
    return tracer.create_proxy(
        "call_method", "normalize", (tracer.create_proxy("get_attr", path, (), {}), input), kwargs
    )


class ChannelwiseLayer(nn.Module):
    def forward(
        self, input: Tensor, *, act: Act = None, skip: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """`act(norm(input) + skip)`, with the positions where `mask` is False left out and set to zero."""
        if isinstance(input, Proxy):
            return record(self, ChannelwiseLayer.forward, input, act=act, skip=skip, mask=mask)
        return self.normalize(input, act, skip, mask)

    def normalize(self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None) -> Tensor:
        raise NotImplementedError


def reset_affine(layer: Any) -> None:
    if layer.weight is not None:
        nn.init.ones_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def is_unobserved(module: nn.Module) -> bool:
    """Whether no hook or wrapper sees the calls of this module. Fusing would change what they see."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def runs_only(module: Any, forward: Any) -> bool:
    """Whether calling the module runs this `forward` and nothing else."""
    return getattr(type(module), "forward", None) is forward and is_unobserved(module)


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)`, which takes a tenth of a small call's time when it goes through `nn.Module`."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def affine_of(module: nn.Module) -> tuple[Any, Any]:
    """Likewise for the weight and the bias."""
    try:
        return module._parameters["weight"], module._parameters["bias"]
    except KeyError:  # a parametrization or a wrapper has moved one
        return module.weight, module.bias


def buffer(module: nn.Module, name: str) -> Any:
    """Likewise for a buffer."""
    buffers = module._buffers
    return buffers[name] if name in buffers else getattr(module, name)
