"""Containers that fuse a norm with its neighbours. They decide at each call, so children and hooks may change."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from normkit.internals import is_compiled_in_place
from normkit.layers.across import ChannelNorm
from normkit.layers.base import ChannelwiseLayer, is_unobserved, runs_only
from normkit.layers.rowwise import RowwiseLayer
from normkit.spec.activations import identify


def _add_then_normalize(norm: nn.Module, branch: Any, stream: Any) -> tuple[Any, Any]:
    """`norm(stream + branch)`, and the sum."""
    are_real = isinstance(branch, Tensor) and isinstance(stream, Tensor) and not torch.jit.is_tracing()
    are_dense = are_real and not branch.is_nested and not stream.is_nested
    if are_dense and branch.shape == stream.shape and runs_only(norm, RowwiseLayer.forward):
        return norm(branch, residual=stream)
    total = stream + branch
    return norm(total), total


def _unpacked(output: Any) -> Any:
    """torch.fx stands one proxy for the pair that torch's attention and recurrent layers return."""
    if isinstance(output, Proxy) and output.node.op == "call_module":
        tracer: Any = output.tracer
        if isinstance(tracer.root.get_submodule(output.node.target), (nn.MultiheadAttention, nn.RNNBase)):
            return output[0], output[1]  # type: ignore[index]
    return output


class _Placement(nn.Module):
    """A sublayer may return a tuple, as attention does: its first element is the branch, and the rest is passed on."""

    def __init__(self, norm: nn.Module, sublayer: nn.Module) -> None:
        super().__init__()
        self.norm, self.sublayer = norm, sublayer


class PreNorm(_Placement):
    """x + sublayer(norm(x), ...). A stack of these needs one more norm after the last.

    Args:
        norm: Any module. In a `normkit.Sequential`, `LayerNorm` and `RMSNorm` fuse the previous block's addition.
        sublayer: Gets any further arguments of the call. If it returns a tuple, as attention does, the first element
            is added, and the others are returned after the result.

    Example:
        >>> block = normkit.PreNorm(normkit.RMSNorm(64), torch.nn.Linear(64, 64))
        >>> y = block(torch.randn(2, 16, 64))
    """

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _join(input, self.sublayer(self.norm(input), *args, **kwargs))


def _join(stream: Any, output: Any) -> Any:
    output = _unpacked(output)
    return (stream + output[0], *output[1:]) if isinstance(output, tuple) else stream + output


def _can_open(module: Any) -> bool:
    """Whether this is a `PreNorm` whose parts may be called in its place."""
    return runs_only(module, PreNorm.forward) and not is_compiled_in_place(module)


def _takes_activation(module: Any) -> bool:
    return any(runs_only(module, kind.forward) for kind in (ChannelwiseLayer, RowwiseLayer, ChannelNorm))


class PostNorm(_Placement):
    """norm(x + sublayer(x, ...)), as in the original transformer.

    Args:
        norm: Any module. `LayerNorm` and `RMSNorm` fuse the addition.
        sublayer: Gets any further arguments of the call. If it returns a tuple, as attention does, the first element
            is added, and the others are returned after the result.

    Example:
        >>> block = normkit.PostNorm(normkit.RMSNorm(64), torch.nn.Linear(64, 64))
        >>> y = block(torch.randn(2, 16, 64))
    """

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = _unpacked(self.sublayer(input, *args, **kwargs))
        if isinstance(output, tuple):
            return _add_then_normalize(self.norm, output[0], input)[0], *output[1:]
        return _add_then_normalize(self.norm, output, input)[0]


class Sequential(nn.Sequential):
    """`torch.nn.Sequential` that fuses a norm with the activation after it, and a `PreNorm`'s sum with the next norm.

    Modules that carry hooks run on their own.

    Args:
        *args: The modules in order, or one `OrderedDict` of them. Only normkit's norms are fused.

    Example:
        >>> block = normkit.Sequential(torch.nn.Conv2d(3, 16, 3), normkit.GroupNorm(4, 16), torch.nn.SiLU())
        >>> y = block(torch.randn(8, 3, 12, 12))
    """

    def forward(self, input: Any) -> Any:
        modules: list[Any] = [*self, None]
        index, normalized = 0, None
        while index < len(modules) - 1:
            module, following = modules[index], modules[index + 1]
            index += 1
            if identify(following) is not None and is_unobserved(following) and _takes_activation(module):
                input = module(input, act=following)
                index += 1
            elif _can_open(module):
                output = module.sublayer(module.norm(input) if normalized is None else normalized)
                if _can_open(following) and not isinstance(output, tuple):
                    normalized, input = _add_then_normalize(following.norm, output, input)
                else:
                    normalized, input = None, _join(input, output)
            else:
                input = module(input)
        return input
