"""Judging each kind of call in turn, and storing each verdict as it is reached."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock
import torch

from normkit.errors import ArgumentError
from normkit.lab import limits
from normkit.lab.files import write_json
from normkit.ops import verdicts
from normkit.ops.backend import forget_choices
from normkit.ops.kinds import Kind
from normkit.spec import checks
from normkit.table import progress
from normkit.tuning.catalog import kinds_to_judge
from normkit.tuning.children import Children
from normkit.tuning.report import Tuning

_SIZES = tuple(4**power for power in range(5, 14))  # from 1,024 values to 67 million
_MOST_SIZES, _LARGEST_SIZE = 32, 2**30


def tune(
    kinds: Sequence[str] | None = None,
    dtypes: Sequence[str | torch.dtype] | None = None,
    *,
    device: str | torch.device = "cuda",
    sizes: Sequence[int] = _SIZES,
    seconds: float = 270.0,
    again: bool = False,
    show_progress: bool = True,
) -> Tuning:
    """Check and time the Triton kernels on this GPU, and turn on those that are right and faster than torch.

    The verdicts go to the user's cache, where this process and later ones find them. A call resumes where the last one
    stopped. Several ranks may call it at once: one measures, and the others wait for its verdicts.

    Args:
        kinds: Names such as "layer+residual" or "batch+skip+relu". By default the usual ones.
        dtypes: Of the input. By default bfloat16, float16 and float32.
        device: The GPU.
        sizes: The numbers of input values to time.
        seconds: It stops before this much time has passed, and leaves the rest to the next call.
        again: Also judge the kinds that have a verdict.
        show_progress: Whether to write progress to stderr.

    Example:
        >>> if torch.cuda.is_available():
        ...     print(normkit.tune(["rms+residual"], [torch.bfloat16]))
    """
    start, where = time.monotonic(), _device_for_triton(device)
    checks.number("seconds", seconds, 0, limits.SECONDS)
    limits.check_count("sizes", len(sizes), _MOST_SIZES)
    for size in sizes:
        limits.check_count("values in a size", size, _LARGEST_SIZE)
    wanted, setup = kinds_to_judge(_names(kinds), _names(dtypes)), verdicts.setup_of(where)
    path = verdicts.path_for(setup)
    path.parent.mkdir(parents=True, exist_ok=True)

    earlier = verdicts.read(setup)
    # One process measures at a time, or each would spoil the others' times. Readers need no lock.
    with filelock.FileLock(path.with_suffix(".lock")), contextlib.ExitStack() as stack:
        stack.callback(forget_choices)
        stored = verdicts.read(setup)
        if again:  # and written at once, so that a call without `again` resumes this one
            keys = {kind.key() for kind in wanted}
            stored = {key: verdict for key, verdict in stored.items() if key not in keys or verdict != earlier.get(key)}
            write_json(path, verdicts.contents(setup, stored))
        pending = [kind for kind in wanted if kind.key() not in stored]
        begin = stack.enter_context(progress("tune", len(pending), show_progress))
        children = stack.enter_context(contextlib.closing(Children(where)))
        for kind, verdict in _judge(pending, sorted(set(sizes)), children, start + seconds, begin):
            stored[kind.key()] = {"faster": {mode: [] for mode in verdicts.MODES}} | verdict
            write_json(path, verdicts.contents(setup, stored))
    judged = {kind: stored[kind.key()] for kind in wanted if kind.key() in stored}
    return Tuning(setup, judged, [kind for kind in wanted if kind not in judged], path)


def _names(given: Any) -> list[str] | None:
    listed = given if isinstance(given, (list, tuple)) else [given]
    return None if given is None else [str(each).removeprefix("torch.") for each in listed]


def _device_for_triton(name: str | torch.device) -> torch.device:
    device = torch.device(name)
    if not verdicts.is_interpreted(device):
        if device.type != "cuda" or not (device.index or 0) < torch.cuda.device_count():
            raise ArgumentError(f"tune needs a GPU, and torch sees none as {str(name)!r}")
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if importlib.util.find_spec("triton") is None:
        raise ImportError("tune needs the package triton, which is not installed")
    return device


def _judge(
    kinds: list[Kind], sizes: list[int], children: Children, deadline: float, begin: Callable[[str], None]
) -> Iterator[tuple[Kind, dict[str, Any]]]:
    """In rounds: each child checks one kind, all at once, and then each times its kind while the others rest."""
    longest_round = 0.0
    while kinds and time.monotonic() + longest_round < deadline:
        start = time.monotonic()
        pairs = list(zip(children.ready(len(kinds)), kinds, strict=False))
        kinds = kinds[len(pairs) :]
        begin(pairs[0][1].key())
        for child, kind in pairs:
            child.send("check", kind, sizes)
        replies = [child.reply() for child, _ in pairs]
        for index, ((child, kind), reply) in enumerate(zip(pairs, replies, strict=True)):
            if index > 0:
                begin(kind.key())
            if reply["outcome"] == "right":
                child.send("time", kind, sizes)
                reply = child.reply()
            yield kind, reply
        longest_round = max(longest_round, time.monotonic() - start)
