"""The time of each method with a pooling rule, over that of normkit's Batch Norm. Run: python benchmarks/methods.py"""

import itertools
import statistics
from functools import partial

import torch

import normkit
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.table import Table

CPU = torch.device("cpu")
METHODS = {
    "Batch": normkit.BatchNorm2d,
    "Switchable": normkit.SwitchableNorm2d,
    "Batch-Instance": normkit.BatchInstanceNorm2d,
    "Batch Renorm": normkit.BatchRenorm,
    "Ghost": partial(normkit.GhostBatchNorm, ghost_size=4),
    "Filter Response": normkit.FilterResponseNorm,
    "Global Response": normkit.GlobalResponseNorm,
}
SHAPES = (24, 96, 48, 48), (12, 200, 30, 30), (8, 48, 7, 7)


def step(layer, x, dy):
    torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)


def row(shape):
    ratios = []
    for dtype, layout in itertools.product(
        (torch.float32, torch.bfloat16), (torch.contiguous_format, torch.channels_last)
    ):
        x = torch.randn(shape).to(dtype, memory_format=layout).requires_grad_()
        steps = {name: partial(step, build(shape[1]), x, torch.randn_like(x)) for name, build in METHODS.items()}
        batch_norm, *others = median_times(steps, CPU, 1.5).values()
        ratios.append([seconds / batch_norm for seconds in others])
    return [
        "×".join(map(str, shape)),
        *(f"{statistics.geometric_mean(each):.2f}" for each in zip(*ratios, strict=True)),
    ]


if __name__ == "__main__":
    pin_allocator()
    print(Table(["input", *[*METHODS][1:]], [*map(row, SHAPES)], f"Forward and backward, on {hardware(CPU)}"))
