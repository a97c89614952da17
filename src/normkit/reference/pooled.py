"""Any other channelwise method: the moments of each plane, a pooling rule, and one affine map for each plane."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor

from normkit.reference.moments import Moments


class Pooling(NamedTuple):
    """What a rule decides: y = (x − centre)·scale + shift. Each of the three is a number, or broadcasts to (N, C).

    Args:
        centre: Subtracted from each plane.
        scale: Multiplies the difference.
        shift: Added last.
        tracked: The (1, C) moments that the running statistics move towards, if the layer has any.

    Example:
        >>> def instance_norm(planes, weight, bias):
        ...     return extend.Pooling(planes.mean, planes.inverse_spread(1e-5)).affine(weight, bias)
        >>> y = extend.run_rule(instance_norm, torch.randn(2, 3, 8, 8), (torch.ones(3), torch.zeros(3)))
    """

    centre: Tensor | float
    scale: Tensor | float
    shift: Tensor | float = 0.0
    tracked: Moments | None = None

    def affine(self, weight: Tensor | None, bias: Tensor | None) -> "Pooling":
        """This map, followed by a weight and a bias."""
        scale, shift = self.scale, self.shift
        has_shift = isinstance(shift, Tensor) or shift != 0
        if weight is not None:
            scale, shift = scale * weight, shift * weight if has_shift else shift
        if bias is not None:
            shift = shift + bias if has_shift else bias
        return Pooling(self.centre, scale, shift, self.tracked)


Rule = TypeVar("Rule", bound=Callable[..., Pooling])


def pooling_rule(rule: Rule) -> Rule:
    """A decorator that marks a pooling rule for readers and type checkers. It returns the function unchanged.

    Args:
        rule: `rule(planes, *tensors, *constants) -> Pooling`, a differentiable function in plain torch. `planes` holds
            the `Moments` of each (sample, channel) plane.

    Example:
        >>> @extend.pooling_rule
        ... def centre_only(planes):
        ...     return extend.Pooling(centre=planes.mean, scale=1.0)
    """
    return rule
