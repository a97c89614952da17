"""What layers share."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules import module as every_module

from normkit.reference.activation import Act


class Layer(nn.Module):
    """A layer computes in `normalize`. Its `forward` only adds `record`, for a symbolic input."""

    def record(self, input: Proxy, *args: Any, **kwargs: Any) -> Any:
        """Record a call of the layer itself, so that the traced model follows `train()` and `eval()`."""
        tracer: Any = input.tracer
        if tracer.root is self:  # a graph cannot call its own root, so the layer becomes the child of a new one
            tracer.root, tracer.submodule_paths = nn.ModuleDict({"layer": self}), None
        path = tracer.path_of_module(self)
        if is_unobserved(self) and type(self).forward.__module__.startswith("normkit."):
            given = {name: value for name, value in kwargs.items() if value is not None}
            return tracer.create_proxy("call_module", path, (input, *args), given)
        # Hooks, or a subclass's own forward, are being traced through and must not run a second time.
        layer = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", "normalize", (layer, input, *args), kwargs)


class ChannelwiseLayer(Layer):
    def forward(
        self, input: Tensor, *, act: Act = None, skip: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """`act(norm(input) + skip)`, with the positions where `mask` is False left out and set to zero."""
        if isinstance(input, Proxy):
            return self.record(input, act=act, skip=skip, mask=mask)  # type: ignore[no-any-return]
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


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)`, which takes a tenth of a small call's time when it goes through `nn.Module`."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)
