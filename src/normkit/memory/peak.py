"""Measuring the most memory that a piece of work holds at once."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile


def peak_bytes(work: Callable[[], Any], device: torch.device) -> int:
    """Of what torch allocates on the device during `work`. What was there before, such as weights, does not count."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes its start and stop to stderr
    with profile(profile_memory=True) as profiler:
        work()
    events = [
        event
        for event in profiler.kineto_results.events()
        if event.name() == "[memory]" and (event.device_type() == DeviceType.CPU) == (device.type == "cpu")
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
