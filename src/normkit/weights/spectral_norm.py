"""Spectral Norm. Miyato et al., 2018."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit.backends.library import RELEASE
from normkit.backends.tensors import has_own_dispatch
from normkit.errors import ArgumentError
from normkit.internals import is_exported, is_transformed, is_watched
from normkit.reference.moments import widened
from normkit.spec import checks
from normkit.weights.parametrization import Units, attach, rename, weight_of
from normkit.weights.power_iteration import as_matrix, iterate, iterate_once, without_autocast

Module = TypeVar("Module", bound=nn.Module)

_FIRST_STEPS = 15  # as in torch


class SpectralNorm(nn.Module):
    """W/σ, with σ = uᵀWv the power iteration's estimate of the largest singular value."""

    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float, is_derived: bool) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        self.marker = torch.zeros(1, device="cpu") if is_derived else None  # for `iterate_once`
        if weight.dim() > 1:
            for name, size in zip(("_u", "_v"), as_matrix(weight, dim).shape, strict=True):
                self.register_buffer(name, F.normalize(weight.new_empty(size).normal_(), dim=0))
            self._u, self._v = iterate(weight, self._u, self._v, dim, _FIRST_STEPS)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.dim() == 1:
            return F.normalize(widened(weight), dim=0, eps=self.eps).to(weight.dtype)
        u, v = self._advance(weight.detach()) if self.training else (self._u.clone(), self._v.clone())
        wide = widened(weight)
        with without_autocast(weight):
            sigma = torch.dot(widened(u), torch.mv(as_matrix(wide, self.dim), widened(v)))
        return (wide / (sigma + (sigma == 0))).to(weight.dtype)

    def _advance(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        arguments = weight, self._u, self._v, self.dim, self.n_power_iterations
        if is_exported() or is_transformed() or has_own_dispatch(weight):
            u, v = iterate(*arguments)
            return self._u.copy_(u).clone(), self._v.copy_(v).clone()
        advance = torch.ops.normkit.power_iteration if is_watched() else iterate_once
        u, v, stored_u, stored_v = advance(*arguments, self.marker, RELEASE)
        # Through `data`, since a compiled graph may have saved the buffers for a repeat, which will ignore them.
        self._u.data.copy_(stored_u)
        self._v.data.copy_(stored_v)
        return u, v

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight


def _convert(norm: SpectralNorm, state: dict[str, Any], old: str, new: str) -> None:
    rename(state, {old + "_orig": new + "original", old + "_u": new + "0._u", old + "_v": new + "0._v"})


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """Divide a weight, flattened to (outputs, rest), by its largest singular value. Miyato et al., 2018.

    It replaces `torch.nn.utils.parametrizations.spectral_norm`.

    Args:
        module: The layer. It is changed in place, and returned.
        name: The name of the weight.
        n_power_iterations: The steps by which each training call refines the estimate of that value.
        eps: The least norm that a 1-D weight is divided by. Other weights need none.
        dim: The axis of the outputs. By default 0, or 1 in a transposed convolution.

    Example:
        >>> critic = normkit.spectral_norm(torch.nn.Linear(64, 1))
        >>> score = critic(torch.randn(8, 64))
    """
    weight = weight_of(module, name)
    checks.integer("n_power_iterations", n_power_iterations)
    checks.number("eps", eps)
    if dim is None:
        dim = 1 if Units.of(module, name).transposed_groups else 0
    if not (isinstance(dim, int) and -weight.dim() <= dim < weight.dim()):
        raise ArgumentError(f"dim={dim!r} is no dimension of {name}, which has shape {tuple(weight.shape)}")
    is_derived = parametrize.is_parametrized(module, name)
    attach(
        module, name, SpectralNorm(weight.detach(), n_power_iterations, dim % weight.dim(), eps, is_derived), _convert
    )
    return module
