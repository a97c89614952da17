"""Any other channelwise method: the moments of each plane, a pooling rule, and one affine map for each plane."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor

from normkit.reference.moments import Moments


class Pooling(NamedTuple):
    """What a rule decides: y = (x − centre)·scale + shift. Each is a number, or broadcasts to (N, C).

    `tracked` holds the (1, C) moments that the running statistics move towards.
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
    """Marks `rule(planes, *tensors, *constants) -> Pooling`, a differentiable function in plain torch.

    `planes` holds the count, mean and variance of each (sample, channel) plane. See `normkit.extend` for an example.
    """
    return rule
