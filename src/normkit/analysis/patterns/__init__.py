"""Each pattern yields proposals, the largest first. The first that is sound is taken."""

from typing import Any

from normkit.analysis.patterns import (
    activation,
    affine,
    casts,
    frozen_batch_norm,
    gate,
    groups,
    handwritten,
    own_operators,
    residual,
    response,
    skip,
    torch_norms,
)

# From a node: the norm that ends there.
NORMS = (torch_norms.match, own_operators.match, handwritten.match, frozen_batch_norm.match, response.match)

# From a match: the same with one more step after it, or before it.
AFTER: tuple[Any, ...] = (
    groups.match,
    casts.after,
    activation.match,
    gate.after,
    skip.match,
    affine.product,
    affine.addition,
    affine.between_permutations,
    affine.floor,
)
BEFORE = (casts.before, gate.before, residual.match)
