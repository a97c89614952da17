"""Following torch's autocast, which runs some norms in float32 on some devices."""

from typing import Any

import torch
from torch import Tensor

from normkit.internals import has_autocast_rule

# Asked of the dispatcher, because the lists differ between releases.
_IN_FLOAT32 = {
    (operator, device)
    for operator in ("layer_norm", "rms_norm", "group_norm", "batch_norm", "avg_pool3d", "pow.Tensor_Scalar")
    for device in ("cpu", "cuda", "xpu", "mps")
    if has_autocast_rule(operator, device)
}


def _widens(operator: str, x: Any) -> bool:
    """Whether autocast would now run torch's `operator` on `x` in float32."""
    if not isinstance(x, Tensor) or x.dtype == torch.float64:
        return False
    return (operator, x.device.type) in _IN_FLOAT32 and torch.is_autocast_enabled(x.device.type)


def widens_rows(divisor: str, x: Any) -> bool:
    return _widens({"std": "layer_norm", "rms": "rms_norm"}.get(divisor, "pow.Tensor_Scalar"), x)


def as_for(operator: str, x: Any, *parameters: Any) -> list[Any]:
    """`x` and the parameters, cast as they would be for torch's `operator`."""
    if not _widens(operator, x):
        return [x, *parameters]
    return [t.float() if isinstance(t, Tensor) and t.is_floating_point() else t for t in (x, *parameters)]
