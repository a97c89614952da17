"""Host time of the two GPU backends, beside torch's. Run: PYTHONPATH=. python benchmarks/gpu_host_time.py

It needs Triton and a C compiler, and no GPU. The kernels are compiled for an H100 and go through the real launcher,
down to a stub of NVIDIA's library, so that all is counted but the driver. torch and the `native` backend run CPU
operators, on so few values that their arithmetic is negligible. All allocate on the CPU. The figures are medians of
process time on one thread, with the contestants in turn.
"""

import statistics
import time
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import normkit
from normkit.table import Table
from tests.kernels import gpu_driver

ROUNDS, CALLS = 101, 50
BACKENDS = "native", "triton"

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


def microseconds(layer, call, backend, shape):
    x, dy = torch.randn(shape, requires_grad=layer.training), torch.randn(shape)
    leaves = x, *layer.parameters()
    with normkit.backend(backend), torch.set_grad_enabled(layer.training):
        start = time.process_time()
        for _ in range(CALLS):
            torch.autograd.grad(call(x), leaves, dy) if layer.training else call(x)
        return (time.process_time() - start) / CALLS * 1e6


def medians(name, arguments, shape, act, training):
    theirs, activation = getattr(nn, name)(*arguments).train(training), act and getattr(F, act)
    contestants = [(theirs, (lambda x: activation(theirs(x))) if act else theirs, "auto")]
    for backend in BACKENDS:
        ours = getattr(normkit, name)(*arguments).train(training)
        contestants.append((ours, partial(ours, act=act) if act else ours, backend))
    rounds = [[microseconds(*contestant, shape) for contestant in contestants] for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def row(name, arguments, shape, act):
    inference, training = (medians(name, arguments, shape, act, mode) for mode in (False, True))
    cells = [f"{alone:.0f}, {both:.0f}" for alone, both in zip(inference, training, strict=True)]
    return f"{name} + {act}" if act else name, *cells


if __name__ == "__main__":
    torch.set_num_threads(1)
    gpu_driver.stub_the_library()
    footer = "Each cell is µs for inference, then for forward and backward together."
    print(Table(("call", "torch", *BACKENDS), [row(*case) for case in CASES], footer))
