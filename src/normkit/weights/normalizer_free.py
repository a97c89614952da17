"""The residual block and the gradient clipping of normalizer-free networks. Brock et al., 2021."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.reference.activation import activate
from normkit.spec import checks
from normkit.spec.activations import parse


class NFBlock(nn.Module):
    """The residual block of normalizer-free networks. Brock et al., 2021.

    y = shortcut + alpha·skip_gain·branch(h), with h = act(x)/√input_variance. The shortcut is x, or `projection(h)`.

    Args:
        branch: It should preserve variance, as layers with scaled `weight_standardization` do. It gets any further
            arguments of the call.
        input_variance: The expected variance of x: the `output_variance` of the block before.
        alpha: The factor on the branch.
        act: The activation, as a name or a module.
        projection: The shortcut's layer, for a block that changes the shape.
        skip_init: Whether to learn `skip_gain`, which starts at 0. Otherwise it is 1.

    Example:
        >>> branch = normkit.weight_standardization(torch.nn.Conv2d(16, 16, 1), scaled=True, gamma="relu")
        >>> block = normkit.NFBlock(branch)
        >>> y = block(torch.randn(8, 16, 12, 12))
        >>> block.output_variance
        1.04
    """

    def __init__(
        self,
        branch: nn.Module,
        input_variance: float = 1.0,
        *,
        alpha: float = 0.2,
        act: str | nn.Module = "relu",
        projection: nn.Module | None = None,
        skip_init: bool = True,
    ) -> None:
        super().__init__()
        checks.number("input_variance", input_variance, lowest=1e-30)
        checks.number("alpha", alpha)
        if not isinstance(act, nn.Module):
            parse(act)
        self.branch, self.projection, self.act = branch, projection, act
        self.input_variance, self.alpha = input_variance, alpha
        self.skip_gain = nn.Parameter(torch.zeros(())) if skip_init else None

    @property
    def output_variance(self) -> float:
        """What the variance is expected to be once the branch contributes in full. A projection resets it."""
        return (self.input_variance if self.projection is None else 1.0) + self.alpha**2

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(self.act, nn.Module):  # an in-place one must not change the shortcut
            activated = self.act(input.clone() if getattr(self.act, "inplace", False) else input)
        else:
            activated = activate(input, *parse(self.act))
        hidden = activated * self.input_variance**-0.5
        shortcut = input if self.projection is None else self.projection(hidden)
        gain = self.alpha if self.skip_gain is None else self.alpha * self.skip_gain
        return shortcut + gain * self.branch(hidden, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"input_variance={self.input_variance:.4g}, alpha={self.alpha}"


def _unit_norms(tensor: Tensor) -> Tensor:
    """In float64 where the device has it: the gradients most in need of clipping overflow when squared."""
    dtype = torch.float32 if tensor.device.type == "mps" else torch.float64
    dims = list(range(1, tensor.dim())) or None
    return torch.linalg.vector_norm(tensor, dim=dims, keepdim=dims is not None, dtype=dtype)


@torch.no_grad()
def clip_grad_adaptive_(parameters: Tensor | Iterable[Tensor], clipping: float = 0.01, eps: float = 1e-3) -> None:
    """Limit each unit's gradient, in place, to a fraction of the norm of that unit's weights. Brock et al., 2021.

    A unit is a slice along the first dimension; a vector is one unit.

    Args:
        parameters: One tensor or several. Leave the final classifier out, as the paper does.
        clipping: The fraction.
        eps: The least that a unit's norm counts as, so that weights at zero can still move.

    Example:
        >>> layer = torch.nn.Linear(8, 4)
        >>> layer(torch.randn(2, 8)).sum().backward()
        >>> normkit.clip_grad_adaptive_(layer.parameters(), clipping=0.01)
    """
    checks.number("clipping", clipping)
    checks.number("eps", eps)
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for parameter in given:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"each parameter must be a tensor, got {type(parameter).__name__}")
    pairs = [(parameter, parameter.grad) for parameter in given if parameter.grad is not None]
    if any(gradient.layout != torch.strided for _, gradient in pairs):
        raise ArgumentError("adaptive clipping needs dense gradients; leave sparse embeddings out")
    for parameter, gradient in pairs:
        bound, norm = clipping * _unit_norms(parameter).clamp_min(eps), _unit_norms(gradient)
        gradient.mul_(torch.where(norm > bound, bound / norm.clamp_min(1e-6), 1.0))
