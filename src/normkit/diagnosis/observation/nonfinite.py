"""Finding where a forward pass first stops being finite."""

import math
from typing import Literal

from torch import Tensor

from normkit.diagnosis.observation.records import Origin


def extremes(x: Tensor) -> tuple[float, float]:
    low, high = x.detach().aminmax()
    return float(low), float(high)


class NonFiniteWatch:
    """A mask may rightly hold −∞, and an input NaN for missing values. So what is not finite is only a suspect, until
    such values come out of a layer with weights, or out of the model."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self._suspect: Origin | None = None
        self._may_be_meant = False

    def see(self, layer: str, place: Literal["input", "inside", "output"], x: Tensor) -> None:
        if self.origin is None and self._suspect is None:
            low, high = extremes(x)
            if not (math.isfinite(low) and math.isfinite(high)):
                self._suspect = Origin(layer, x.dtype, place, bool(x.isinf().any()))
                self._may_be_meant = high < math.inf or place == "input"

    def settle(self, is_finite: bool) -> None:
        """With the output of a layer with weights, or of the model."""
        if not is_finite:
            self.origin = self.origin or self._suspect
        elif self._may_be_meant:
            self._suspect = None
