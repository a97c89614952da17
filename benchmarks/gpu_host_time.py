"""Host time of the Triton kernels, beside torch's. Run: PYTHONPATH=. python benchmarks/gpu_host_time.py

It needs Triton and a C compiler, and no GPU. The kernels are compiled for an H100 and go through the real launcher,
down to a stub of NVIDIA's library, so that all is counted but the driver. torch runs its CPU operators, on so few
values that their arithmetic is negligible. Both allocate on the CPU. The figures are medians of process time on one
thread, for forward and backward together, with the two in turn.
"""

import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

import normkit
from normkit.table import Table
from tests.kernels import gpu_driver

ROUNDS, CALLS = 101, 50

# The layer's name and arguments, the input's shape, and the activation.
CASES = [
    ("LayerNorm", (16,), (2, 16), None),
    ("LayerNorm", (16,), (2, 16), "silu"),
    ("RMSNorm", (16,), (2, 16), None),
    ("BatchNorm2d", (4,), (2, 4, 2, 2), None),
    ("BatchNorm2d", (4,), (2, 4, 2, 2), "relu"),
    ("GroupNorm", (2, 4), (2, 4, 2, 2), None),
    ("GroupNorm", (2, 4), (2, 4, 2, 2), "silu"),
    ("InstanceNorm2d", (4, 1e-5, 0.1, True, True), (2, 4, 2, 2), "relu"),
]


def step_of(layer, call, shape):
    x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
    leaves = x, *layer.parameters()
    return lambda: torch.autograd.grad(call(x), leaves, dy)


def microseconds(step):
    start = time.process_time()
    for _ in range(CALLS):
        step()
    return (time.process_time() - start) / CALLS * 1e6


def row(name, arguments, shape, act):
    theirs, ours = getattr(nn, name)(*arguments), getattr(normkit, name)(*arguments)
    activation = act and getattr(F, act)
    steps = (
        step_of(theirs, (lambda x: activation(theirs(x))) if act else theirs, shape),
        step_of(ours, (lambda x: ours(x, act=act)) if act else ours, shape),
    )
    rounds = [[microseconds(step) for step in steps] for _ in range(ROUNDS)]
    torch_time, our_time = map(statistics.median, zip(*rounds, strict=True))
    return f"{name} + {act}" if act else name, f"{torch_time:.1f}", f"{our_time:.1f}", f"{our_time / torch_time:.2f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    gpu_driver.stub_the_library()
    with normkit.backend("triton"):
        print(Table(("call", "torch, µs", "normkit, µs", "ratio"), [row(*case) for case in CASES]))
