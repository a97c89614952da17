"""The update of running statistics, by the rules of `normkit.reference.running`.

It is all or nothing, so it takes two launches. In the first, many programs find the new values, and leave them in
`proposed`, which is (2, channels). In the second, one program checks that all are finite, and copies them.
"""

import torch
import triton
import triton.language as tl

from normkit.backends.triton.memory import Block, Size, is_finite, load, load_wide, rounded_for, store
from normkit.backends.triton.moments import table_cells
from normkit.backends.triton.plan import Plan, TableTile, divided
from normkit.backends.triton.sizes import Divisor, divide
from normkit.spec.families import Family
from normkit.spec.operands import RUNNING
from normkit.spec.options import Channelwise

BUFFERS = *[row.name for row in RUNNING], "proposed"

_COPIED_AT_ONCE = tl.constexpr(512)


@triton.jit
def usable(count: Block, mean: Block, variance: Block) -> tuple[Block, Block, Block]:
    """What a set adds to the average: 1, its mean and its unbiased variance. Nothing, with fewer than two values."""
    has_spread = count > 1
    unbiased = variance * count / (count - 1)
    return has_spread.to(tl.float64), tl.where(has_spread, mean, 0.0), tl.where(has_spread, unbiased, 0.0)


@triton.jit
def propose(at: tl.tuple, channel: Block, exists: Block, channels: Size, sums: tl.tuple, momentum: Block) -> None:
    sets, means, variances = sums
    if momentum is None:
        weight = 1 / (tl.load(at.num_batches_tracked).to(tl.float64) + 1)
    else:
        weight = tl.cast(momentum, tl.float64)
    mean = (1 - weight) * load_wide(at.running_mean, channel, exists) + weight / sets * means
    variance = (1 - weight) * load_wide(at.running_var, channel, exists) + weight / sets * variances
    tl.store(at.proposed + channel, rounded_for(at.running_mean, mean), exists)
    tl.store(at.proposed + channels + channel, rounded_for(at.running_var, variance), exists)


@triton.jit
def average_sets(
    at: tl.tuple, INDEX: tl.constexpr, sets: Size, channels: Size, span: Size, tiles: tl.tuple, parts: Size,
    momentum: Block, TABLE: tl.tuple,
) -> None:  # fmt: skip
    """Adds up `span` sets of the moments, or else rows of `set_sums`. It proposes, or else writes such a row."""
    part, tile = divide(tl.program_id(0).to(INDEX), tiles)
    channel, exists = table_cells(tile, channels, TABLE)
    source = at.x if at.x is not None else at.statistics if at.statistics is not None else at.set_sums
    table = sets * channels
    counts = tl.zeros((TABLE.cells, TABLE.entries), tl.float64)
    means, variances = counts, counts
    for start in range(0, span, TABLE.entries):
        row = part * span + start + tl.arange(0, TABLE.entries)[None, :]
        offsets, inside = row * channels + channel, exists & (row < sets)
        count = load_wide(source, offsets, inside)
        mean, variance = load_wide(source + table, offsets, inside), load_wide(source + 2 * table, offsets, inside)
        if at.x is not None or at.statistics is not None:
            count, mean, variance = usable(count, mean, variance)
        counts, means, variances = counts + count, means + mean, variances + variance
    sums = tl.sum(counts, 1, keep_dims=True), tl.sum(means, 1, keep_dims=True), tl.sum(variances, 1, keep_dims=True)
    if at.proposed is None:
        for which in tl.static_range(3):
            tl.store(at.set_sums + (which * parts + part) * channels + channel, sums[which], exists)
    else:
        propose(at, channel, exists, channels, sums, momentum)


@triton.jit
def commit(at: tl.tuple, INDEX: tl.constexpr, channels: Size) -> None:
    lanes = tl.arange(0, _COPIED_AT_ONCE)
    broken = tl.zeros((_COPIED_AT_ONCE,), tl.int32)
    for start in range(0, 2 * channels, _COPIED_AT_ONCE):
        broken |= tl.where(is_finite(load(at.proposed, start + lanes, start + lanes < 2 * channels)), 0, 1)
    accepted = tl.max(broken) == 0
    for start in range(0, channels, _COPIED_AT_ONCE):
        channel, inside = start + lanes, accepted & (start + lanes < channels)
        mean, variance = load(at.proposed, channel, inside), load(at.proposed + channels, channel, inside)
        store(at.running_mean, channel, inside, mean)
        store(at.running_var, channel, inside, variance)
    # One thread stores a scalar, and it does so after its own load.
    if at.num_batches_tracked is not None:
        tl.store(at.num_batches_tracked, tl.load(at.num_batches_tracked) + 1, accepted)
    if at.skipped_updates is not None:
        tl.store(at.skipped_updates, tl.load(at.skipped_updates) + tl.where(accepted, 0, 1))
        tl.store(at.skipped_updates + 1, tl.where(accepted, 0, tl.load(at.skipped_updates + 1) + 1))


def plan_average(plan: Plan, source: str, sets: int, channels: int, momentum: float | None) -> None:
    """Proposes from the moments in `source`. Few channels of many sets are summed in parts first."""
    table = TableTile.for_entries(sets)
    tiles = table.programs(channels)
    parts, span = divided(sets, table.entries.value, plan.processors // tiles)
    if parts > 1:
        plan.add_table("set_sums", 3 * parts * channels, torch.float64)
        arguments = sets, channels, span, Divisor(tiles), parts
        plan.launch(average_sets, tiles * parts, *arguments, None, table, only=(source, "set_sums"))
        source, sets = "set_sums", parts
    plan.add_table("proposed", 2 * channels)
    arguments = sets, channels, sets, Divisor(tiles), 1
    plan.launch(average_sets, tiles, *arguments, momentum, table, only=(source, *BUFFERS))


def plan_update(plan: Plan, family: Family, options: Channelwise) -> None:
    """The update alone, with the moments as x."""
    rows, channels = plan.tensors["x"].shape
    plan_average(plan, "x", rows // 3, channels, options.momentum)
    plan.launch(commit, 1, channels, only=BUFFERS)
