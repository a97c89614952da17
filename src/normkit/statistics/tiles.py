"""Giving each tile of an image the Group and Instance Norm statistics of the whole."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from normkit.analysis.blocks import STATISTICS, Block, is_global_layer_norm, label
from normkit.analysis.recognize import Found
from normkit.analysis.report import Only, Report, selected_norms
from normkit.analysis.watcher import NormCall
from normkit.errors import ArgumentError
from normkit.internals import is_any_autocast_enabled
from normkit.ops import autocast
from normkit.ops.pooled import apply_pooling
from normkit.reference.moments import Moments, inverse_root
from normkit.reference.pooled import Pooling
from normkit.spec import checks
from normkit.state import require_module, scratch_buffers, uncompiled
from normkit.statistics.pooling import SETTLED, Pool, planes_of, run_as_needed
from normkit.table import progress

_PINNED = ("group", "instance")
_OTHER_USES_OF_THE_IMAGE = ("switchable", "batch-instance", "filter-response", "global-response", "revin", "adain")


def measure(
    model: nn.Module,
    run: Callable[[], object],
    sweeps: int = 6,
    one_sample: bool = False,
    *,
    only: Only = None,
    show_progress: bool = True,
) -> dict[str, Moments]:
    """The statistics of each Group and Instance Norm, pooled over all its calls while a function runs.

    Args:
        model: It is left as it was.
        run: Runs the model on every tile. It is called again, without gradients, until the statistics settle.
        sweeps: The most times to call it.
        one_sample: Whether all rows of all calls are tiles of one sample. Otherwise row i of each call is sample i.
        only: The layers to measure, by name: a glob, several, or a function. By default, all.
        show_progress: Whether to draw a progress bar.

    Returns:
        For `pinned`: by each norm's name, the count, mean and biased variance of each sample's groups.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.GroupNorm(2, 8))
        >>> tiles = torch.randn(1, 3, 16, 16).chunk(4, dim=3)
        >>> normkit.measure(model, lambda: [model(tile) for tile in tiles])["1"].count
        tensor([[1024., 1024.]], dtype=torch.float64)
    """
    require_module(model)
    if not callable(run) or isinstance(run, nn.Module):
        raise ArgumentError("run must be a function without arguments, such as lambda: model(x)")
    checks.integer("sweeps", sweeps)
    norms = list(selected_norms(model, only, Report("measured")))
    measuring = _Measuring([found for found in norms if _can_be_pinned(found)], one_sample)
    updates = any(module.training and module._buffers.get("running_mean") is not None for module in model.modules())
    protection = scratch_buffers(model) if updates else contextlib.nullcontext()
    needs_grad = None
    with protection, uncompiled(), measuring.opened(), progress("measure", sweeps, show_progress) as begin:
        for _ in range(sweeps):
            begin("")
            needs_grad = run_as_needed(run, needs_grad, measuring.pools.clear)
            statistics = {name: pool.total for name, pool in measuring.pools.items() if pool.total is not None}
            if not statistics:
                raise ArgumentError("run called no Group or Instance Norm of the model, or gave it no finite input")
            if max(measuring.pools[name].end_sweep(total) for name, total in statistics.items()) < SETTLED / 2:
                break
    return statistics


@contextlib.contextmanager
def pinned(model: nn.Module, statistics: Mapping[str, Moments]) -> Iterator[None]:
    """Inside the block, and on this thread, the measured norms use these statistics in place of their input's.

    Args:
        model: The one that was measured, or one with the same names.
        statistics: From `measure`. Those of a single sample serve any number of rows. They get no gradient.

    Example:
        >>> model, image = torch.nn.GroupNorm(2, 8), torch.randn(1, 8, 16, 16)
        >>> tiles = image.chunk(4, dim=3)
        >>> statistics = normkit.measure(model, lambda: [model(tile) for tile in tiles])
        >>> with normkit.pinned(model, statistics):
        ...     stitched = torch.cat([model(tile) for tile in tiles], dim=3)
        >>> torch.allclose(stitched, model(image), atol=1e-5)
        True
    """
    require_module(model)
    if not isinstance(statistics, Mapping) or not statistics:
        raise ArgumentError(f"statistics must be what normkit.measure returned, got {statistics!r:.40}")
    norms = [found for found in selected_norms(model, None, Report("pinned")) if found.name in statistics]
    if missing := statistics.keys() - {found.name for found in norms}:
        raise ArgumentError(f"the statistics are another model's: this one has no norm named {min(missing)!r}")
    with _Pinning([found for found in norms if _can_be_pinned(found)], statistics).opened():
        yield


def _can_be_pinned(found: Found) -> bool:
    """Raises for a norm that would give each tile other statistics all the same."""
    if (norm := found.norm) is None:
        return True  # it may call torch's function
    is_unsupported = norm.method in _PINNED and not norm.calls_torch and not is_global_layer_norm(found)
    if is_unsupported or norm.method in _OTHER_USES_OF_THE_IMAGE:
        _refuse(found)
    return norm.method in (*_PINNED, "custom")


def _refuse(found: Found) -> None:
    raise ArgumentError(f"{label(found)} pools positions in a way that cannot be pinned; leave it out with only=")


class _OnTiles(Block):
    stage = STATISTICS

    def moments_for(self, found: Found, call: NormCall, groups: int) -> Moments | None:
        raise NotImplementedError

    def on_norm(self, found: Found, call: NormCall) -> None:
        if call.method == "custom" and call.uses_input:
            _refuse(found)
        if call.method not in _PINNED or not call.uses_input:
            return
        x = call.arguments["input"]
        groups = call.arguments["num_groups"] if call.method == "group" else x.shape[1]
        if x.shape[1] % groups:
            raise ArgumentError(f"{label(found)} got {x.shape[1]} channels, which its {groups} groups do not divide")
        if (moments := self.moments_for(found, call, groups)) is not None:
            call.run = partial(_standardize, moments)

    def on_reduction(self, found: Found, operand: Tensor, result: Tensor) -> None:
        if operand.dim() > 2 and sum(size > 1 for size in operand.shape) > sum(size > 1 for size in result.shape) + 1:
            _refuse(found)


def _standardize(moments: Moments, call: NormCall) -> Tensor:
    x, weight, bias = (call.arguments[name] for name in ("input", "weight", "bias"))
    if call.method == "group" and is_any_autocast_enabled():
        x, weight, bias = autocast.as_for("group_norm", x, weight, bias)
    dtype = torch.float64 if x.is_cpu or x.dtype is torch.float64 else torch.float32
    tables = moments.mean, inverse_root(moments.variance, call.arguments["eps"])
    mean, scale = (table.repeat_interleave(x.shape[1] // table.shape[1], 1).to(x.device, dtype) for table in tables)
    return apply_pooling(x, Pooling(mean, scale).affine(weight, bias), mask=call.mask, **call.fused)


class _Measuring(_OnTiles):
    def __init__(self, norms: list[Found], one_sample: bool) -> None:
        super().__init__("measure", norms)
        self.one_sample = one_sample
        self.pools: dict[str, Pool] = defaultdict(Pool)
        self._shapes: dict[str, torch.Size] = {}

    def moments_for(self, found: Found, call: NormCall, groups: int) -> Moments | None:
        planes = planes_of(call.arguments["input"], call.mask, per_instance=True)
        grouped = Moments(*[moment.unflatten(1, (groups, -1)) for moment in planes]).pool(2)
        piece = Moments(*[moment[..., 0] for moment in (grouped.pool(0) if self.one_sample else grouped)])
        if (shape := self._shapes.setdefault(found.name, piece.mean.shape)) != piece.mean.shape:
            raise ArgumentError(
                f"{label(found)} got {tuple(shape)} and then {tuple(piece.mean.shape)} samples and groups; if the rows "
                "are tiles of one sample, pass one_sample=True"
            )
        if not (piece.mean + piece.variance).isfinite().all():
            raise ArgumentError(f"{label(found)} got a tile that is not finite, which would spoil all others")
        return self.pools[found.name].estimate(piece)


class _Pinning(_OnTiles):
    def __init__(self, norms: list[Found], statistics: Mapping[str, Moments]) -> None:
        super().__init__("pinned", norms)
        self.statistics = {name: Moments(*moments) for name, moments in statistics.items()}

    def moments_for(self, found: Found, call: NormCall, groups: int) -> Moments | None:
        moments, rows = self.statistics[found.name], call.arguments["input"].shape[0]
        if moments.mean.shape[0] not in (1, rows) or moments.mean.shape[1] != groups:
            raise ArgumentError(
                f"{label(found)} got {rows} samples in {groups} groups, and its statistics are of "
                f"{moments.mean.shape[0]} in {moments.mean.shape[1]}"
            )
        return moments
