"""Each pattern yields proposals, the largest first. The first that is sound is taken."""

from normkit.compile.patterns import (
    activation,
    affine,
    casts,
    frozen_batch_norm,
    gate,
    groups,
    handwritten,
    own_operators,
    residual,
    skip,
    torch_norms,
)

# From a node: the norm that ends there.
NORMS = (torch_norms.match, own_operators.match, handwritten.match, frozen_batch_norm.match)

# From a match: the same with one more step after it, or before it.
AFTER = (groups.match, casts.after, activation.match, gate.after, skip.match, affine.product, affine.addition)
BEFORE = (casts.before, gate.before, residual.match)
