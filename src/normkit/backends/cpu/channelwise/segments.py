"""Finding the rows of each segment. `args.order` lists them segment by segment, from `args.starts[segment]` on."""

from normkit.backends.cpu.call.arguments import Arguments, words_at
from normkit.backends.cpu.simd.functions import helper


@helper
def words_to_sort(args: Arguments) -> int:
    return args.rows + args.sets + 2 if args.num_segments else 0


@helper
def sort_rows(args: Arguments, zeros: int) -> bool:
    """A stable counting sort, in the memory at that address. False if an index is out of range."""
    index, order, starts = words_at(args.segments_data), words_at(zeros), words_at(zeros + 8 * args.rows)
    args.order, args.starts = order, starts
    for row in range(args.rows):
        if not 0 <= index[row] < args.sets:
            return False
        starts[index[row] + 2] += 1
    for segment in range(args.sets):
        starts[segment + 2] += starts[segment + 1]
    for row in range(args.rows):  # which moves each start from one place further on into its own
        order[starts[index[row] + 1]] = row
        starts[index[row] + 1] += 1
    return True


@helper
def first_segment_of(worker: int, args: Arguments) -> int:
    """The workers get equal shares of the rows. Each segment counts as one more, for its tables."""
    share, low, high = (args.rows + args.sets) * worker // args.launched, 0, args.sets
    while low < high:
        middle = (low + high) // 2
        if args.starts[middle] + middle < share:
            low = middle + 1
        else:
            high = middle
    return low
