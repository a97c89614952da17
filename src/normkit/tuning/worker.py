"""The child process that runs the kernels, so that a crash or a hang costs only one verdict.

It reads a request from each line of its input, and writes a reply on one line. It ends when its input does.
"""

import contextlib
import faulthandler
import functools
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
import triton

from normkit.backends.triton.kinds import Kind
from normkit.backends.triton.tuned import MODES
from normkit.errors import BackendError
from normkit.tuning.checking import WrongResult, check
from normkit.tuning.children import REPLY_MARK, Reply
from normkit.tuning.samples import VARIANTS, Sample, odd_shape_for, ragged_shape_for, shape_for, widths_of
from normkit.tuning.timing import faster_boxes, speedup

# The formula keeps some twenty copies of the input in float64. Larger sizes are checked while the other children rest.
_LARGEST_IN_COMPANY = 2**24

_SHORTAGE = re.compile("out of memory|ALLOC(ATION)?_FAILED|No space left")  # in the words of CUDA, cuDNN and ptxas


class Trial:
    def __init__(self, kind: Kind, sizes: Sequence[int], device: torch.device, patience: float) -> None:
        self.kind, self.sizes, self.device, self.patience = kind, sizes, device, patience
        widths = widths_of(kind)
        self.widths = [width for width in widths if math.prod(shape_for(kind, width, 1)) <= sizes[-1]] or widths[:1]
        self.shapes = [[shape_for(kind, width, size) for size in sizes] for width in self.widths]

    def _sample(self, shape: tuple[int, ...], *variant: Any) -> Sample:
        """It begins a step. A watchdog thread, which needs no GIL, ends the process if the step takes too long."""
        faulthandler.dump_traceback_later(self.patience, exit=True)
        return Sample(self.kind, shape, self.device, *variant)

    def check(self) -> Reply:
        """Each variant and each width with tails, and then the shapes that will be timed."""
        for index in range(max(len(VARIANTS), len(self.widths))):
            shape = odd_shape_for(self.kind, self.widths[index % len(self.widths)])
            check(self._sample(shape, VARIANTS[index % len(VARIANTS)]))
        ragged = [ragged_shape_for(self.kind, width) for width in self.widths]
        for shape in dict.fromkeys(itertools.chain(ragged, *self.shapes)):
            if math.prod(shape) <= _LARGEST_IN_COMPANY:
                check(self._sample(shape))
        return {}

    def time(self) -> Reply:
        """A small GPU may have no room for the largest sizes."""
        too_large = []

        @functools.cache
        def measure(shape: tuple[int, ...]) -> dict[str, float]:
            is_large = math.prod(shape) > _LARGEST_IN_COMPANY
            if is_large:
                with contextlib.suppress(torch.OutOfMemoryError):
                    check(self._sample(shape))
            with contextlib.suppress(*[torch.OutOfMemoryError] * is_large):
                sample = self._sample(shape)
                return {mode: round(speedup(sample, mode), 3) for mode in MODES}
            too_large.append(math.prod(shape))
            return dict.fromkeys(MODES, 0.0)

        speedups = {mode: [[measure(shape)[mode] for shape in row] for row in self.shapes] for mode in MODES}
        faster = {mode: faster_boxes(self.widths, self.sizes, speedups[mode]) for mode in MODES}
        note = {"detail": f"no memory to time {min(too_large):,} values"} if too_large else {}
        return {"widths": self.widths, "sizes": self.sizes, "speedups": speedups, "faster": faster, **note}


def _answer(task: str, trial: Trial) -> Reply:
    try:
        return {"outcome": "right", **(trial.check() if task == "check" else trial.time())}
    except WrongResult as error:
        return {"outcome": "wrong", "detail": str(error)}
    except Exception as error:  # Triton's compiler may raise anything
        cause = error.__cause__ if isinstance(error, BackendError) and error.__cause__ else error
        cause = cause.__cause__ or cause
        lines = str(cause).strip().splitlines() or [""]
        # A compiler's message ends with its cause, and CUDA's begins with it.
        line = lines[-1] if type(cause).__module__.startswith("triton") else lines[0]
        is_shortage = isinstance(cause, (torch.OutOfMemoryError, MemoryError, OSError)) or _SHORTAGE.search(str(cause))
        return {"outcome": "no room" if is_shortage else "failed", "detail": f"{type(cause).__name__}: {line}"[:300]}


def _open(device: torch.device) -> int:
    """Gives the free bytes. What fails here, such as Triton without a C compiler, is no kernel's fault."""
    if device.type != "cuda":
        return 0
    torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    triton.runtime.driver.active.get_current_target()
    return torch.cuda.mem_get_info(device)[0]


def main() -> None:
    device, patience = torch.device(sys.argv[1]), float(sys.argv[2])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a compiler or a kernel prints must not break into a reply

    def send(reply: Reply) -> None:
        faulthandler.cancel_dump_traceback_later()
        print(REPLY_MARK + json.dumps(reply), file=replies, flush=True)

    faulthandler.dump_traceback_later(patience, exit=True)
    send({"outcome": "ready", "free": _open(device)})
    for line in sys.stdin:
        request = json.loads(line)
        reply = _answer(request["task"], Trial(Kind(*request["kind"]), request["sizes"], device, patience))
        try:
            torch.get_device_module(device).synchronize(device)
            torch.cuda.empty_cache()
        except RuntimeError as error:  # after a bad access, CUDA refuses this process everything
            reply = {"outcome": "crashed", "detail": str(error).partition("\n")[0]}
        send(reply)


if __name__ == "__main__":
    main()
