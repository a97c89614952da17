"""How the large set scales with threads and with size, and the scratch it needs. Run: python benchmarks/scaling.py"""

import dataclasses
import itertools
import statistics
import tracemalloc

import torch

from normkit.lab.bench.cases import SETS
from normkit.lab.bench.layers import contestants
from normkit.lab.bench.timing import median_times, pin_allocator

CPU = torch.device("cpu")


def runs():
    for case, dtype in itertools.product(SETS["large"], (torch.float32, torch.bfloat16)):
        for channels_last in (False, True)[: 1 + (len(case.shape) > 3)]:
            yield case, dtype, channels_last


def on_threads(count, call):
    def run():
        torch.set_num_threads(count)
        call()

    return run


def thread_gain(calls):
    """normkit's gain from a second thread, as a share of the floor's."""
    times = median_times(
        {(name, count): on_threads(count, calls[name]) for name in ("normkit", "floor") for count in (1, 2)}, CPU, 0.6
    )
    torch.set_num_threads(2)
    return (times["normkit", 1] / times["normkit", 2]) / (times["floor", 1] / times["floor", 2])


def scratch_share(case, dtype, call):
    """Scratch is allocated by Python, and tensors are not."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (torch.Size(case.shape).numel() * dtype.itemsize)


def growth(case, dtype, channels_last):
    """normkit's and the floor's, from 4 to 40 times the case's samples, both beyond the cache."""
    names, calls = ("normkit", "floor"), {}
    for factor in (4, 40):
        bigger = dataclasses.replace(case, shape=(case.shape[0] * factor, *case.shape[1:]))
        entrants = contestants(bigger, dtype, channels_last, True, CPU)[0]
        calls |= {(name, factor): entrants[name] for name in names}
    times = median_times(calls, CPU, 10)
    return [times[name, 40] / times[name, 4] for name in names]


def main():
    pin_allocator()
    gains, shares, growths = [], [], []
    for case, dtype, channels_last in runs():
        calls = contestants(case, dtype, channels_last, True, CPU)[0]
        gains.append(thread_gain(calls))
        shares.append(scratch_share(case, dtype, calls["normkit"]))
        if dtype == torch.float32:
            ours, floor = growth(case, dtype, channels_last)
            growths.append(ours)
            print(
                f"{case.name}{', channels-last' * channels_last}: {ours:.1f} times the time, and the floor {floor:.1f}"
            )
    mean = statistics.geometric_mean
    print(f"Two threads against one: {mean(gains):.0%} of the floor's gain (worst {min(gains):.0%})")
    print(f"Ten times the input: {mean(growths):.1f} times the time (worst {max(growths):.1f})")
    print(f"Scratch: at most {max(shares):.1%} of the input")


if __name__ == "__main__":
    main()
