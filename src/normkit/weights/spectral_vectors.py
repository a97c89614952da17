"""Whether the stored vectors of a spectral norm fit its weight, and making them fit.

In eval mode a spectral norm trusts its vectors. They go stale if the weight changes without them, as in an average of
parameters.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm as HookedSpectralNorm

from normkit.weights.power_iteration import as_matrix, iterate

# On random matrices, the slowest case, torch's first 15 steps leave the singular value under 1.1.
LARGEST_SINGULAR_VALUE = 1.2
_STEPS = 40


class SpectralVectors(NamedTuple):
    layer: str
    weight: Tensor  # before it is normalized
    u: Tensor
    v: Tensor
    dim: int
    is_training: bool = False

    def fitted(self) -> tuple[Tensor, Tensor]:
        start = torch.randn(self.v.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return iterate(self.weight, self.u.float(), start.to(self.v.device), self.dim, _STEPS)

    def singular_value(self) -> float:
        """The largest of the normalized weight. It is negative if the vectors turn the weight's sign."""
        matrix = as_matrix(self.weight.detach(), self.dim)
        true, used = (((matrix * v).sum(1) * u).sum() for u, v in (self.fitted(), (self.u, self.v)))
        return float(true / used)

    def are_stale(self) -> bool:
        value = self.singular_value()
        return value > LARGEST_SINGULAR_VALUE or value < 0


def spectral_vectors(model: nn.Module) -> Iterator[SpectralVectors]:
    """Those of normkit's spectral norm and of both of torch's, where they can be read without running anything."""
    for layer, module in model.named_modules():
        found: list[Any] = [
            (*(getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v")), hook.dim, module.training)
            for hook in module._forward_pre_hooks.values()
            if isinstance(hook, HookedSpectralNorm)
        ]
        chains: Any = module.parametrizations if parametrize.is_parametrized(module) else {}
        for chain in chains.values():
            if chain.is_tensor and {"_u", "_v"} <= (first := chain[0])._buffers.keys():
                found.append((chain.original, first._u, first._v, first.dim, first.training))
        yield from (SpectralVectors(layer, *parts) for parts in found if not (parts[0].is_meta or parts[1].is_meta))


@contextlib.contextmanager
def refitting_stale_vectors(model: nn.Module) -> Iterator[list[str]]:
    """Gives the layers whose vectors it has refitted, in place. If the block fails, they are put back."""
    stale = [vectors for vectors in spectral_vectors(model) if vectors.are_stale()]
    with contextlib.ExitStack() as undo:
        for vectors in stale:
            for buffer, values in zip((vectors.u, vectors.v), vectors.fitted(), strict=True):
                undo.callback(buffer.copy_, buffer.clone())
                buffer.copy_(values)
        yield [vectors.layer for vectors in stale]
        undo.pop_all()
