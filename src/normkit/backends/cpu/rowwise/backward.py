"""The backward pass. A first loop over a block of rows takes their sums, and a second writes the input's gradient."""

from normkit.backends.cpu.activation import activate
from normkit.backends.cpu.call.arguments import SLACK, Arguments, aligned, allocate, floats_at, free, share_of
from normkit.backends.cpu.call.records import DONE, OUT_OF_MEMORY
from normkit.backends.cpu.divisors import mean_terms
from normkit.backends.cpu.epilogue import Affine, applied, differentiated, weight_at
from normkit.backends.cpu.rowwise import cursor
from normkit.backends.cpu.rowwise.cursor import Row, arrange_blocks, on_line, row_at, rows_in_block
from normkit.backends.cpu.rowwise.forward import (
    affine_at,
    block_table,
    negative_slope_at,
    with_modulation,
    with_parameters,
)
from normkit.backends.cpu.rowwise.reduction import begin_sums, merge_head, move_sums
from normkit.backends.cpu.simd.functions import each_vector, helper, parallel
from normkit.backends.cpu.simd.memory import (
    advance,
    first_present,
    load,
    load_factor,
    prefetch,
    prefetch_result,
    rounded_for,
    store,
    store_result,
    valid_lanes,
)
from normkit.backends.cpu.simd.vector import LANES, Vector, narrow, where, wide
from normkit.backends.cpu.sums import SHORT_RUN, Sums, add_to, flushed
from normkit.backends.cpu.tuning import MOST_BLOCK_ROWS, PREFETCH_AHEAD, SHORT_SUM

SIGNATURE = cursor.SIGNATURE


@helper
def sum_at(row: Row, column: int, lanes: int) -> Vector:
    """h, whether or not forward returned it."""
    if row.has_h:
        return load(row.h, column, lanes)
    return load(row.x, column, lanes) * load_factor(row.branch_scale, column, lanes)


@each_vector
def add_gradients(column: int, lanes: int, sums: Sums, row: Row, later: Row, affine: Affine) -> Sums:
    """Adds to the row's Σ g and Σ g·normalized, where g is the gradient of the normalized values."""
    prefetch(first_present(later.h, later.x), column)  # dy is left to the second loop, so that memory works in both
    prefetch(later.gate, column)
    prefetch(later.skip, column)
    source = sum_at(row, column, lanes)
    if row.gates_input:
        gate, gate_slope = activate(row.gate_act, load(row.gate, column, lanes), source, source)
        store(row.kept_gate, column, LANES, gate)
        store(row.kept_gate_slope, column, LANES, gate_slope)
        source *= gate
    elif row.gates_output:
        prefetch_result(row.dgate, column + PREFETCH_AHEAD, row.streams)
    normalized = where(valid_lanes(None, 0, lanes), applied(source, affine), 0.0)
    weighted = with_parameters(row, column, lanes, normalized)
    z = with_modulation(row, column, lanes, weighted)
    dz, dprelu = differentiated(row, column, lanes, z, negative_slope_at(row, column, lanes))
    dweighted = dz * load_factor(row.scale, column, lanes)
    gradient = dweighted * weight_at(row.weight, row.unit_offset, column, lanes)
    store_result(row.dskip, column, lanes, dz, row.streams)
    add_to(row.dprelu_sums, column, dprelu)
    add_to(row.dshift_sums, column, dz)
    add_to(row.dscale_sums, column, dz * weighted)
    add_to(row.dbias_sums, column, dweighted)
    add_to(row.dweight_sums, column, dweighted * rounded_for(row.rounded, normalized))
    store(row.staged, column, LANES, gradient)
    gradients, products = sums
    return gradients + gradient, products + gradient * normalized


@each_vector
def write_input_gradients(
    column: int, lanes: int, row: Row, later: Row, affine: Affine, mean_gradient: float, mean_product: float
) -> None:
    prefetch(later.dy, column)
    prefetch(row.dh, column + PREFETCH_AHEAD)
    prefetch_result(row.dx, column + PREFETCH_AHEAD, row.streams)
    prefetch_result(row.dresidual, column + PREFETCH_AHEAD, row.streams)
    if row.has_dbranch_scale:
        prefetch(row.x, column + PREFETCH_AHEAD)
    if row.has_staged:
        gradient = load(row.staged, column, LANES)
    else:
        dweighted = load(row.dy, column, lanes) * load_factor(row.scale, column, lanes)
        gradient = dweighted * weight_at(row.weight, row.unit_offset, column, lanes)
    gate, (_, inverse_spread, _) = load_factor(row.kept_gate, column, LANES), affine
    normalized = applied(sum_at(row, column, lanes) * gate, affine)
    dsource = (gradient - mean_gradient - normalized * mean_product) * inverse_spread
    if row.gates_input:
        prefetch_result(row.dgate, column + PREFETCH_AHEAD, row.streams)
        store_result(row.dgate, column, lanes, dsource * load(row.kept_gate_slope, column, LANES), row.streams)
    dh = dsource * gate + load(row.dh, column, lanes)
    store_result(row.dresidual, column, lanes, dh, row.streams)
    store_result(row.dx, column, lanes, dh * load_factor(row.branch_scale, column, lanes), row.streams)
    add_to(row.dbranch_scale_sums, column, where(valid_lanes(None, 0, lanes), dh * load(row.x, column, lanes), 0.0))


@helper
def differentiate_block(args: Arguments, first: Row, following: Row, number: int, count: int, group: int) -> None:
    begin, end, means = group * args.width, (group + 1) * args.width, block_table()
    statistics, stride = advance(args.statistics, group * args.rows + number), args.groups * args.rows
    for line in range(count):
        row, later = on_line(first, line), on_line(following, line)
        affine, gradients, products = affine_at(args, statistics, stride, line), 0.0, 0.0
        for start in range(begin, end, SHORT_RUN):
            sums = add_gradients(start, min(end, start + SHORT_RUN), (narrow(0.0), narrow(0.0)), row, later, affine)
            gradients, products = flushed((gradients, products), sums)
        means[line], means[MOST_BLOCK_ROWS + line] = mean_terms(args, statistics[line], gradients, products, args.width)
    if args.has_dx or args.has_dresidual or args.has_dbranch_scale or args.has_kept_gate_slope:
        for line in range(count):
            row, later = on_line(first, line), on_line(following, line)
            affine = affine_at(args, statistics, stride, line)
            write_input_gradients(begin, end, row, later, affine, means[line], means[MOST_BLOCK_ROWS + line])


@parallel
def differentiate_rows(worker: int, args: Arguments) -> None:
    number, end = share_of(worker, args.workers, args.rows)
    first_row, pending, following = number, 0, row_at(args, worker, number)
    begin_sums(following, first_row, end)
    while number < end:
        first, count = following, rows_in_block(args, following, number, end)
        following = row_at(args, worker, number + count)
        for group in range(args.groups):
            differentiate_block(args, first, following, number, count, group)
        number, pending = number + count, pending + count
        is_due = pending + args.block > SHORT_SUM
        move_sums(first, first_row, number, is_due, end)
        pending *= not is_due


@parallel
def merge_workers(_: int, args: Arguments) -> None:
    for worker in range(1, args.workers):
        merge_head(row_at(args, worker, args.rows * worker // args.workers), worker)


@each_vector
def write_parameter_gradients(column: int, lanes: int, args: Arguments) -> None:
    dweight = dbias = wide(0.0)
    for first_row in range(0, args.rows, SHORT_SUM):
        products = gradients = narrow(0.0)
        for number in range(first_row, min(args.rows, first_row + SHORT_SUM)):
            row = row_at(args, 0, number)
            prefetch(first_present(row.h, row.x), column + 2 * LANES)
            prefetch(row.dy, column + 2 * LANES)
            normalized = applied(sum_at(row, column, lanes), affine_at(args, args.statistics, args.rows, number))
            dy = load(row.dy, column, lanes)
            products += dy * rounded_for(args.rounded, normalized)
            gradients += dy
        dweight, dbias = dweight + products, dbias + gradients
    store(args.dweight, column, lanes, dweight)
    store(args.dbias, column, lanes, dbias)


@parallel
def sum_columns(worker: int, args: Arguments) -> None:
    """The parameters' gradients of a few long rows. Each worker takes some columns, and needs no table."""
    first, end = share_of(worker, args.workers, (args.width + LANES - 1) // LANES)
    write_parameter_gradients(min(args.width, first * LANES), min(args.width, end * LANES), args)


def run(args: Arguments) -> int:
    workers = args.workers
    if args.by_columns:
        args.sums_size = 0
    memory = allocate(arrange_blocks(args, 3 if args.has_kept_gate else int(args.has_staged)) + SLACK)
    if memory == 0:
        return OUT_OF_MEMORY
    args.scratch = floats_at(aligned(memory))
    differentiate_rows(args.workers, args)
    if args.by_columns:
        args.workers = workers
        sum_columns(workers, args)
    elif args.workers > 1:
        merge_workers(1, args)
    free(memory)
    return DONE
