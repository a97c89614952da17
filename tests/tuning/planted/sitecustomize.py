"""Python runs this in each child of `tune` that has this folder on its path. It plants faults, and a clock.

Each fault hits the kind with one activation. On the clock, torch's operators take 2 units, and Triton takes 1 from
1024 values on, and otherwise 3.
"""

import os
import signal
import time

from triton.compiler.errors import CompilationError

from normkit.backends.triton import TRITON
from normkit.spec.families import ROWWISE
from normkit.tuning import samples, timing

now = 0.0
timing.perf_counter = lambda: now
samples.widths_of = lambda kind: (128,)


def step(sample, mode, name):
    def tick():
        global now
        now += 2 if name == "native" else 1 if sample.operands["x"].numel() >= 1024 else 3

    real_step(sample, mode, name)()
    return tick


real_step, timing._step = timing._step, step
forward, backward = TRITON.forward[ROWWISE], TRITON.backward[ROWWISE]


def faulty_forward(options, operands, wanted):
    print("a kernel may print")
    if options.act == "relu":
        os.kill(os.getpid(), signal.SIGKILL)
    if options.act == "relu6":
        raise CompilationError(None, None, "no such instruction")
    if options.act == "leaky_relu":
        time.sleep(3600)
    results = forward(options, operands, wanted)
    if options.act == "gelu" and operands["x"].shape[-1] % 16:
        results["y"].data[..., -1] = 0  # a tail
    return results


def faulty_backward(options, operands, wanted):
    results = backward(options, operands, wanted)
    if options.act == "silu":
        results["dweight"] *= 1.001
    return results


TRITON.forward[ROWWISE], TRITON.backward[ROWWISE] = faulty_forward, faulty_backward
