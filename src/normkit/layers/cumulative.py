"""Cumulative Layer Norm."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit.backends.formula import REFERENCE
from normkit.errors import ArgumentError
from normkit.internals import parameter
from normkit.ops.engine import run, run_on
from normkit.ops.keywords import EPILOGUE, Epilogue, fuse
from normkit.spec import checks
from normkit.spec.families import CUMULATIVE
from normkit.spec.options import Rowwise


def _step(layer: Any, x: Tensor, state: Tensor | None, keywords: Any, keeps_state: bool) -> tuple[Tensor, Tensor]:
    if not isinstance(x, Tensor) or x.dim() != 3:
        checks.tensor("input", x)
        raise ArgumentError(f"the input must have shape (N, C, T), got {tuple(x.shape)}")
    if state is None:
        state = x.new_zeros((3, x.shape[0]), dtype=torch.float32 if x.is_mps else torch.float64)
    operands = {"x": x, "weight": parameter(layer, "gamma"), "bias": parameter(layer, "beta"), "state": state}
    options = Rowwise((layer.num_features,), layer.eps, "std", **fuse(keywords, EPILOGUE, operands))
    is_empty = not torch.jit.is_tracing() and x.shape[2] == 0
    # The kernels give the state no gradient.
    if is_empty or (keeps_state and torch.is_grad_enabled() and (x.requires_grad or _requires_grad(state))):
        checks.call(CUMULATIVE, options, operands)
        if is_empty:
            return x.clone(), state
        results = run_on(REFERENCE, CUMULATIVE, options, operands)
    else:
        results = run(CUMULATIVE, options, operands)
    return results["y"], results["next_state"]


def _requires_grad(state: object) -> bool:
    return isinstance(state, Tensor) and state.requires_grad


torch.fx.wrap("_step")  # it reads shapes


class CumulativeLayerNorm(nn.Module):
    """Normalizes each frame by the statistics of all channels and all frames so far. Luo and Mesgarani, 2019.

    It is the causal norm of Conv-TasNet, and has the state dict of asteroid's `CumLN`: `gamma` and `beta`.

    A call can fuse `scale`, `shift`, `skip` and `act`, which `normkit.functional` explains.

    Args:
        num_features: C, for input of shape (N, C, T).
        eps: Added to the variance.
        device: Where to create the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> norm, state = normkit.CumulativeLayerNorm(16), None
        >>> for chunk in torch.randn(2, 16, 100).split(30, dim=2):
        ...     y, state = norm.step(chunk, state)
    """

    def __init__(
        self, num_features: int, eps: float = 1e-8, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        checks.integer("num_features", num_features)
        self.num_features, self.eps = num_features, eps
        self.gamma = nn.Parameter(torch.ones(num_features, device=device, dtype=dtype))
        self.beta = nn.Parameter(torch.zeros_like(self.gamma))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.gamma)
        nn.init.zeros_(self.beta)

    def forward(self, input: Tensor, **keywords: Unpack[Epilogue]) -> Tensor:
        """Whole streams, from their first frame."""
        return _step(self, input, None, keywords, False)[0]

    def step(self, chunk: Tensor, state: Tensor | None = None, **keywords: Unpack[Epilogue]) -> tuple[Tensor, Tensor]:
        """The next frames, and the state for those after them: each stream's count, mean and variance, as (3, N).

        Gradients flow through the state. A chunk that needs one therefore runs on torch's operators.
        """
        results = _step(self, chunk, state, keywords, True)
        return results[0], results[1]

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
