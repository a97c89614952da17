"""Judging each kind of call in turn, and storing each verdict as it is reached."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock
import torch

from normkit.backends.triton import tuned
from normkit.backends.triton.kinds import Kind
from normkit.errors import ArgumentError
from normkit.lab import limits
from normkit.lab.files import write_json
from normkit.spec import checks
from normkit.table import progress
from normkit.tuning.catalog import kinds_to_judge
from normkit.tuning.children import Children, Reply, TimeIsUp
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
        seconds: It stops when this much time has passed, and leaves the rest to the next call.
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
    wanted, setup = kinds_to_judge(_names(kinds), _names(dtypes)), tuned.setup_of(where)
    path, stored = tuned.path_for(setup), tuned.read(setup)
    try:
        if again or any(kind.key() not in stored for kind in wanted):  # otherwise the cache may be read-only
            outdated = {kind.key(): stored.get(kind.key()) for kind in wanted if again}
            children = Children(where, sorted(set(sizes)), start + seconds)
            stored = _complete(setup, wanted, outdated, children, show_progress)
    finally:
        tuned.read_again()
    judged = {kind: stored[kind.key()] for kind in wanted if kind.key() in stored}
    return Tuning(setup, judged, [kind for kind in wanted if kind not in judged], path)


def _complete(
    setup: tuned.Setup, wanted: list[Kind], outdated: dict[str, Any], children: Children, show_progress: bool
) -> tuned.Verdicts:
    """One process does so at a time, or each would spoil the others' times. Readers need no lock."""
    path = tuned.path_for(setup)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        stored = {key: verdict for key, verdict in tuned.read(setup).items() if verdict != outdated.get(key)}
        if outdated:  # written at once, so that a call without `again` resumes this one
            write_json(path, tuned.contents(setup, stored))
        pending = [kind for kind in wanted if kind.key() not in stored]
        with (
            contextlib.closing(children),
            progress("tune", len(pending), show_progress) as begin,
            contextlib.suppress(TimeIsUp),
        ):
            for kind, verdict in _judge(pending, children, begin):
                stored[kind.key()] = {"faster": {mode: [] for mode in tuned.MODES}} | verdict
                write_json(path, tuned.contents(setup, stored))
    return stored


def _names(given: Any) -> list[str] | None:
    listed = given if isinstance(given, (list, tuple)) else [given]
    return None if given is None else [str(each).removeprefix("torch.") for each in listed]


def _device_for_triton(name: str | torch.device) -> torch.device:
    device = torch.device(name)
    if not tuned.is_interpreted(device):
        if device.type != "cuda" or not (device.index or 0) < torch.cuda.device_count():
            raise ArgumentError(f"tune needs a GPU, and torch sees none as {str(name)!r}")
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if importlib.util.find_spec("triton") is None:
        raise ImportError("tune needs the package triton, which is not installed")
    return device


def _judge(kinds: list[Kind], children: Children, begin: Callable[[str], None]) -> Iterator[tuple[Kind, Reply]]:
    """In rounds. The children check together, since compiling takes most of the time. Then one times what was right."""
    while kinds:
        begin(kinds[0].key())
        count = 3 * children.most() - 2  # several for each, so that few wait for the slowest
        together, kinds = kinds[:count], kinds[count:]
        checked = children.ask("check", together)
        for index, kind in enumerate(together):
            if index > 0:
                begin(kind.key())
            reply = checked[kind]
            if len(together) > 1 and _may_come_from_crowding(reply):
                reply = children.ask("check", [kind])[kind]
            if reply["outcome"] == "right":
                reply = children.ask("time", [kind])[kind]
            if reply["outcome"] == "no room":
                raise OSError(f"no room to judge {kind.key()}; free some, or give smaller sizes. {reply['detail']}")
            yield kind, reply


def _may_come_from_crowding(reply: Reply) -> bool:
    """Other faults get no second chance, since a kernel with a race might pass it. Linux kills for want of memory."""
    return reply["outcome"] in ("hung", "no room") or reply.get("detail") == "Killed"
