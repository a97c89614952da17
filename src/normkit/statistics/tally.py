"""The pools of a recalibration: one for each pair of running statistics."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normkit.analysis.watcher import NormCall
from normkit.reference.moments import Moments
from normkit.statistics.observe import Statistics
from normkit.statistics.pooling import Pool, planes_of, pooled


class Key(NamedTuple):
    layer: str
    buffers: tuple[str, str]
    is_within: bool = False  # Instance Norm stores the mean variance inside an instance


class Sweep(NamedTuple):
    """What one pass over the batches has found."""

    moments: dict[Key, Moments]  # each of the size of the buffers
    samples: Counter[str]  # that each layer saw
    nonfinite: Counter[str]  # the batches that each layer left out
    batches: Counter[None]


class Tally:
    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._stored: dict[Key, list[Tensor]] = {}  # the running statistics as they were
        self.restart()

    def restart(self) -> None:
        self._pools: dict[Key, Pool] = defaultdict(Pool)
        self._sweep = Sweep({}, Counter(), Counter(), Counter())
        self._bad_layers: set[str] = set()

    def end_batch(self) -> None:
        self._sweep.batches[None] += 1
        self._sweep.nonfinite.update(self._bad_layers)
        self._bad_layers.clear()

    def choose(self, statistics: Statistics, call: NormCall) -> tuple[Tensor, Tensor] | None:
        """Counts the call's input, and gives the statistics as they now stand."""
        found, buffers, positions = statistics
        x, key = call.arguments["input"], Key(found.name, buffers)
        if key not in self._stored:
            self._stored[key] = [found.module.get_buffer(name).flatten().cpu().double() for name in buffers]
        planes = planes_of(x, call.mask, call.method == "instance")
        pieces = {key: planes}
        if call.method == "instance":
            within = Moments(planes.count, torch.zeros_like(planes.mean), planes.unbiased_variance())
            pieces[key._replace(is_within=True)] = within
        if not (planes.mean + planes.variance).isfinite().all():
            self._bad_layers.add(found.name)
            return None
        self._sweep.samples[found.name] += len(x)
        zeros, estimates = torch.zeros_like(self._stored[key][0]), {}
        for own, piece in pieces.items():
            spread_out = Moments(*[zeros.index_copy(0, positions, moment[0]) for moment in piece.pool(0)])
            estimates[own] = self._pools[own].estimate(spread_out)
        per_sample = self._pools[key].total.count / max(self._sweep.samples[found.name], 1)  # type: ignore[union-attr]
        mean, variance = self._with_prior(key, estimates, per_sample)
        return mean[positions], variance[positions]

    def _with_prior(self, key: Key, moments: dict[Key, Any], per_sample: Tensor) -> tuple[Tensor, Tensor]:
        seen, within = moments[key], moments.get(key._replace(is_within=True))
        if self._prior > 0:
            stored = Moments(self._prior * per_sample, *self._stored[key])
            seen, within = pooled([seen, stored]), within and pooled([within, stored._replace(mean=within.mean)])
        return seen.mean, (within or seen).variance

    def values(self, key: Key, sweep: Sweep) -> tuple[Tensor, Tensor]:
        """The mean and the variance to store."""
        return self._with_prior(key, sweep.moments, sweep.moments[key].count / max(sweep.samples[key.layer], 1))

    def end_sweep(self, group: Any) -> tuple[Sweep, float]:
        """What all ranks have found, and how far from settled that is."""
        totals = {key: pool.total for key, pool in self._pools.items() if pool.total is not None}
        own, self._sweep = self._sweep._replace(moments=totals), Sweep({}, Counter(), Counter(), Counter())
        everyone, rank = gathered((own, self._stored), group), dist.get_rank(group) if _is_distributed() else 0
        whole, distances = Sweep({}, Counter(), Counter(), Counter()), [0.0]
        for sweep, stored in everyone[::-1]:  # the first rank's statistics are the prior of all
            self._stored |= stored
            whole.samples.update(sweep.samples)
            whole.nonfinite.update(sweep.nonfinite)
            whole.batches.update(sweep.batches)
        for key in dict.fromkeys(key for sweep, _ in everyone for key in sweep.moments):
            parts = [sweep.moments.get(key) for sweep, _ in everyone]
            others = [part for at, part in enumerate(parts) if at != rank and part is not None]
            whole.moments[key] = pooled(parts)
            distances.append(self._pools[key].end_sweep(whole.moments[key]))
            self._pools[key].elsewhere = pooled(others) if others else None
        return whole, max(gathered(max(distances), group))


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def gathered(value: Any, group: Any) -> list[Any]:
    """Each rank's."""
    if not _is_distributed():
        return [value]
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, value, group=group)
    return everyone
