"""The one rule: a norm uses the moments of all the pieces of the data, and not those of the piece at hand.

Every value counts once, so the variance includes the spread between the pieces' means. A deep norm's input depends on
the norms before it, so the pieces are swept again, each replacing its earlier share, until the moments settle.
"""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from normkit.ops.pooled import plane_moments
from normkit.reference.moments import Moments
from normkit.state import with_gradients_if_needed

SETTLED = 0.02  # a distance, in standard deviations, below which another sweep changes little
_MOST_SHARES = 64  # that are kept apart. Beyond that, neighbouring pieces share one, so that memory stays bounded


def planes_of(x: Tensor, mask: Tensor | None, per_instance: bool) -> Moments:
    """The (N, C) moments of the planes, or their (1, C) pool, in float64 on the CPU."""
    if x.dim() == 2 and not per_instance:  # one long plane for each channel is cheaper than many of one value
        x, mask = x.t().unsqueeze(0), None if mask is None else mask.unsqueeze(0)
    planes = Moments(*[moment.cpu().double() for moment in plane_moments(x.detach(), mask)])
    return planes if per_instance else planes.pool(0)


def run_as_needed(run: Callable[[], object], needs_grad: bool | None, forget: Callable[[], object]) -> bool:
    """Gives whether the run needs gradients. The first finds that out, and must forget what a failed attempt saw."""

    def attempt() -> bool:
        forget()
        run()
        return torch.is_grad_enabled()

    if needs_grad is None:
        return with_gradients_if_needed(attempt)
    with torch.set_grad_enabled(needs_grad):
        run()
    return needs_grad


def pooled(parts: Iterable[Moments | None]) -> Moments:
    """Of sets whose moments have one shape, at least one of which is there."""
    present = [part for part in parts if part is not None]
    if len(present) == 1:
        return present[0]
    stacked = Moments(*[torch.stack(moments) for moments in zip(*present, strict=True)])
    return Moments(*[moment[0] for moment in stacked.pool(0)])


def _offset(mean: Tensor, spread: Tensor, target: Moments, scatter: Tensor | float = 0.0) -> float:
    """The root mean square over the channels of how far a mean and a spread are off, in the target's spreads."""
    squares = (mean - target.mean).square() + (spread - target.variance.sqrt()).square() + scatter
    is_used = target.count > 0
    typical = target.variance[is_used].mean()  # so that a dead channel does not decide
    return float((squares / (target.variance + 0.01 * typical + 1e-12))[is_used].mean().sqrt().nan_to_num())


class Pool:
    """The pieces that one norm has seen."""

    def __init__(self) -> None:
        self.total: Moments | None = None  # of this sweep so far
        self.elsewhere: Moments | None = None  # what other ranks found in the sweep before
        self._shares: list[Moments] = []
        self._pieces, self._per_share = 0, 1
        # For each share of the sweep before: the share, and the pool of those after it.
        self._earlier: list[tuple[Moments, Moments | None]] = []
        self._earlier_pieces, self._earlier_per_share = 0, 1
        self._earlier_total: Moments | None = None
        self._given: Moments | None = None  # the moments of the means and the spreads that `estimate` has given

    def add(self, piece: Moments) -> None:
        self.total = pooled([self.total, piece])
        if self._pieces == _MOST_SHARES * self._per_share:
            self._shares = [pooled(self._shares[at : at + 2]) for at in range(0, _MOST_SHARES, 2)]
            self._per_share *= 2
        is_begun = self._pieces % self._per_share > 0
        self._shares.append(pooled([self._shares.pop() if is_begun else None, piece]))
        self._pieces += 1

    def estimate(self, piece: Moments | None) -> Moments | None:
        """Adds the piece. Gives the pool of this sweep's pieces, and of the last sweep's that are still to come."""
        if piece is not None:
            self.add(piece)
        parts = [self.total, self.elsewhere]
        if self._pieces < self._earlier_pieces:
            at, replaced = divmod(self._pieces, self._earlier_per_share)
            share, later = self._earlier[at]
            size = min(self._earlier_per_share, self._earlier_pieces - at * self._earlier_per_share)
            parts += [share._replace(count=share.count * (1 - replaced / size)), later]
        if all(part is None for part in parts):
            return None
        estimate = pooled(parts)
        if piece is not None:
            given = torch.stack([estimate.mean, estimate.variance.sqrt()])
            self._given = pooled([self._given, Moments(piece.count.expand_as(given), given, torch.zeros_like(given))])
        return estimate

    def end_sweep(self, total: Moments) -> float:
        """Given the total over all ranks, says how far from settled it is, and makes ready for another sweep."""
        distances = []
        if self._given is not None:  # what the later norms saw, against what they would have seen
            distances.append(_offset(self._given.mean[0], self._given.mean[1], total, self._given.variance.sum(0)))
        if self._earlier_total is not None:
            distances.append(_offset(self._earlier_total.mean, self._earlier_total.variance.sqrt(), total))
        from_the_end = itertools.accumulate(self._shares[:0:-1], lambda later, share: pooled([later, share]))
        self._earlier = list(zip(self._shares, [None, *from_the_end][::-1], strict=False))
        self._earlier_pieces, self._earlier_per_share, self._earlier_total = self._pieces, self._per_share, total
        self.total, self._given, self._shares, self._pieces, self._per_share = None, None, [], 0, 1
        return min(distances, default=0.0)
