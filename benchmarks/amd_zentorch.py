"""RMSNorm in inference beside AMD's zentorch. Run: python benchmarks/amd_zentorch.py

zentorch is optional, and needs an AMD processor: pip install --no-deps zentorch deprecated wrapt
"""

import itertools

import torch
import zentorch

import normkit
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.table import Table

CPU, EPS = torch.device("cpu"), 1e-5
SHAPES = (1024, 4096), (4096, 768), (64, 2048), (1, 4096)


def compare(shape, dtype):
    x, layer = torch.randn(shape, dtype=dtype), normkit.RMSNorm(shape[-1], EPS, dtype=dtype)
    weight, operator = layer.weight.detach(), torch.ops.zentorch.zentorch_rms_norm.default
    calls = {"normkit": lambda: layer(x), "zentorch": lambda: operator(x, weight, EPS)}
    torch.testing.assert_close(*(call() for call in calls.values()))
    ours, theirs = (seconds * 1e6 for seconds in median_times(calls, CPU, 0.5).values())
    return f"{ours:.1f} µs", f"{theirs:.1f} µs", f"{theirs / ours:.2f}×"


@torch.no_grad()
def main():
    pin_allocator()
    rows = [
        ["×".join(map(str, shape)), str(dtype).removeprefix("torch."), *compare(shape, dtype)]
        for shape, dtype in itertools.product(SHAPES, (torch.bfloat16, torch.float32))
    ]
    footer = f"{hardware(CPU)}, zentorch {zentorch.__version__}"
    print(Table(["shape", "dtype", "normkit", "zentorch", "speed-up"], rows, footer))


if __name__ == "__main__":
    main()
