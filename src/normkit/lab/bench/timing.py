"""Timing contestants in turn, so that a noisy machine slows them all alike."""

import ctypes
import functools
import operator
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

_LEAST_ROUNDS = 7
_SHORTEST_SAMPLE = 5e-4  # seconds; shorter calls are repeated within a sample


def pin_allocator() -> None:
    """Keep glibc from returning memory to the system: the page faults that follow swing timings several-fold."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _clock(device: torch.device) -> float:
    """The time once the device has done all that it was given."""
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _by_the_clock(device: torch.device, call: Callable[[], Any], repeats: int) -> float:
    start = _clock(device)
    for _ in range(repeats):
        call()
    return (_clock(device) - start) / repeats


def _on_cuda(flush: torch.Tensor, call: Callable[[], Any], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    flush.zero_()  # evicts the L2 cache
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def median_times(calls: Mapping[str, Callable[[], Any]], device: torch.device, seconds: float) -> dict[str, float]:
    """The seconds for each call, measured over about `seconds` in all.

    The first gets its median. Each other gets that times its median ratio to the first within a round, which cancels
    whatever slows a whole round.
    """
    sample: Callable[[Callable[[], Any], int], float] = functools.partial(_by_the_clock, device)
    if device.type == "cuda":
        sample = functools.partial(_on_cuda, torch.empty(2**28, dtype=torch.uint8, device=device))
    fastest = min(sample(call, 1) for _ in range(3) for call in calls.values())
    repeats = max(1, min(50, round(_SHORTEST_SAMPLE / fastest / 5)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order, deadline, rounds = list(calls), time.perf_counter() + seconds, 0
    shuffler = random.Random(0)
    while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
        shuffler.shuffle(order)  # each contestant finds the cache as its predecessor left it
        for name in order:
            samples[name].append(sample(calls[name], repeats))
        rounds += 1
    first = next(iter(samples.values()))
    ratios = {name: statistics.median(map(operator.truediv, times, first)) for name, times in samples.items()}
    return {name: statistics.median(first) * ratio for name, ratio in ratios.items()}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    if device.type != "cpu":
        return f"{device.type} on {platform.machine()}, torch {torch.__version__}"
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
