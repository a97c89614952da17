"""What the kernels need to know of the machine's caches."""

import functools
import os
import sys
from pathlib import Path

UNKNOWN = 2**62  # larger than any call


@functools.cache
def last_cache_bytes() -> int:
    """The size of all the third-level caches that this process can run on. Only Linux tells."""
    if sys.platform != "linux":
        return UNKNOWN
    folders = [Path(f"/sys/devices/system/cpu/cpu{number}/cache/index3") for number in os.sched_getaffinity(0)]
    try:
        distinct = {(folder / "shared_cpu_list").read_text(): folder for folder in folders}.values()
        return sum(1024 * int((folder / "size").read_text().rstrip("K\n")) for folder in distinct)
    except (OSError, ValueError):
        return UNKNOWN
