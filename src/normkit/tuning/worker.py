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
import sys
from collections.abc import Sequence
from typing import Any

import torch

from normkit.ops.kinds import Kind
from normkit.ops.verdicts import MODES
from normkit.tuning.checking import WrongResult, check
from normkit.tuning.samples import VARIANTS, Sample, odd_shape_for, shape_for, widths_of
from normkit.tuning.timing import faster_boxes, speedup

# The formula keeps some twenty copies of the input in float64. Larger sizes are checked while the other children rest.
_LARGEST_IN_COMPANY = 2**24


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

    def check(self) -> dict[str, Any]:
        """Each variant and each width with tails, and then the shapes that will be timed."""
        for index in range(max(len(VARIANTS), len(self.widths))):
            shape = odd_shape_for(self.kind, self.widths[index % len(self.widths)])
            check(self._sample(shape, VARIANTS[index % len(VARIANTS)]))
        for shape in dict.fromkeys(itertools.chain(*self.shapes)):
            if math.prod(shape) <= _LARGEST_IN_COMPANY:
                self._check_if_it_fits(shape)
        return {}

    def _check_if_it_fits(self, shape: tuple[int, ...]) -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            check(self._sample(shape))

    def time(self) -> dict[str, Any]:
        @functools.cache
        def measure(shape: tuple[int, ...]) -> dict[str, float]:
            if math.prod(shape) > _LARGEST_IN_COMPANY:
                self._check_if_it_fits(shape)
            try:
                sample = self._sample(shape)
                return {mode: round(speedup(sample, mode), 3) for mode in MODES}
            except torch.OutOfMemoryError:
                return dict.fromkeys(MODES, 0.0)

        speedups = {mode: [[measure(shape)[mode] for shape in row] for row in self.shapes] for mode in MODES}
        faster = {mode: faster_boxes(self.widths, self.sizes, speedups[mode]) for mode in MODES}
        return {"widths": self.widths, "sizes": self.sizes, "speedups": speedups, "faster": faster}


def _answer(task: str, trial: Trial) -> dict[str, Any]:
    try:
        return {"outcome": "right", **(trial.check() if task == "check" else trial.time())}
    except WrongResult as error:
        return {"outcome": "wrong", "detail": str(error)}
    except Exception as error:  # Triton's compiler may raise anything
        cause = error.__cause__ or error
        lines = str(cause).strip().splitlines() or [""]
        # A compiler's message ends with its cause, and CUDA's begins with it.
        line = lines[-1] if type(cause).__module__.startswith("triton") else lines[0]
        return {"outcome": "failed", "detail": f"{type(cause).__name__}: {line}"[:300]}


def main() -> None:
    device, patience = torch.device(sys.argv[1]), float(sys.argv[2])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a compiler or a kernel prints must not pass for a reply
    faulthandler.dump_traceback_later(patience, exit=True)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    faulthandler.cancel_dump_traceback_later()
    print("\n{}", file=replies, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        reply = _answer(request["task"], Trial(Kind(*request["kind"]), request["sizes"], device, patience))
        try:
            torch.get_device_module(device).synchronize(device)
            torch.cuda.empty_cache()
        except RuntimeError as error:  # after a bad access, CUDA refuses this process everything
            reply = {"outcome": "crashed", "detail": str(error).partition("\n")[0]}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
