"""What the commands refuse at once, since it would only exhaust memory or patience. docs/diagnosing.md lists it."""

import math
from collections.abc import Sequence

import torch

from normkit.errors import ArgumentError
from normkit.spec import checks

AXES = 8
INPUT_VALUES = 150_000_000  # 0.6 GB in float32; bench holds many such tensors, some of them in float64
GPU_INPUT_VALUES = 5_000_000_000  # a GPU that runs out of memory raises an error, where the CPU's process is killed
EXPLAINED_VALUES = 50_000_000  # each step keeps them in float64
TOKENS = 2**31
THREADS = 1024
SECONDS = 3600

SEEDS = 1000
EPOCHS = 10_000
RUNS = 100_000
DATA_VALUES = 4_000_000_000
PHOTO_PIXELS = 150_000_000  # of an image file, before it is resized
IMAGE_PIXELS = 1024 * 1024  # of an image as the network sees it
IMAGE_VALUES = 8 * IMAGE_PIXELS
CPU_BATCH_PIXELS = 20_000_000


def at_most(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        shown = f"{amount:,}" if amount < 10**15 else f"about 1e{math.log10(amount):.0f}"
        raise ArgumentError(f"too many {what}: {shown}, and the limit is {limit:,}")


def check_shape(name: str, shape: Sequence[int], values: int) -> None:
    at_most(f"axes in {name}", len(shape), AXES)
    if min(shape, default=1) < 1:
        raise ArgumentError(f"{name} has no values: its shape is {tuple(shape)}")
    at_most(f"values in {name}", math.prod(shape), values)


def check_count(what: str, count: int, limit: int) -> None:
    checks.integer(what, count)
    at_most(what, count, limit)


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # by the kind of device, and how torch was built
        cause = "torch sees no such GPU" if str(name).startswith("cuda") else str(error).split(". ")[0]
        raise ArgumentError(f"cannot use the device {name!r}: {cause}") from error
