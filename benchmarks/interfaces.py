"""The same norm through each interface, as the speed-up over its library's own. Run: python benchmarks/interfaces.py"""

import copy
from functools import partial

import timm.layers
import torch
import torch_geometric.nn as pyg
from timm.layers.grn import GlobalResponseNorm
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import normkit
from normkit import functional
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.table import Table

CPU = torch.device("cpu")
WIDTH = 96
IMAGES, ROWS, NODES = (
    [(4, WIDTH, 7, 7), (12, WIDTH, 44, 44)],
    [(5, WIDTH), (24000, WIDTH)],
    [(150, WIDTH), (24000, WIDTH)],
)


class GlobalLayerNorm(nn.Module):
    """As speech separation has it."""

    def __init__(self):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(1, WIDTH, 1)), nn.Parameter(torch.zeros(1, WIDTH, 1))

    def forward(self, x):
        mean = x.mean((1, 2), keepdim=True)
        variance = (x - mean).pow(2).mean((1, 2), keepdim=True)
        return self.gamma * (x - mean) / (variance + 1e-8).sqrt() + self.beta


def batch_norm(layer, x):
    return functional.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, True, act="relu")


def group_norm(layer, x, **keywords):
    return functional.group_norm(x, layer.num_groups, layer.weight, layer.bias, **keywords)


def segment_norm(layer, x, index):
    return functional.instance_norm(x, weight=layer.weight, bias=layer.bias, segments=index)


# The library's module, the shapes, normkit's layer, its call, and the same by a function if there is one.
CASES = {
    "BatchNorm + ReLU": (
        nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU(True)), IMAGES,
        normkit.BatchNorm2d(WIDTH), lambda layer, x: layer(x, act="relu"), batch_norm,
    ),
    "GroupNorm + SiLU": (
        nn.Sequential(nn.GroupNorm(8, WIDTH), nn.SiLU()), IMAGES,
        normkit.GroupNorm(8, WIDTH), lambda layer, x: layer(x, act="silu"), partial(group_norm, act="silu"),
    ),
    "LayerNorm": (
        nn.LayerNorm(WIDTH), ROWS,
        normkit.LayerNorm(WIDTH), None, lambda layer, x: functional.layer_norm(x, (WIDTH,), layer.weight, layer.bias),
    ),
    "Llama's RMSNorm": (
        LlamaRMSNorm(WIDTH), ROWS,
        normkit.RMSNorm(WIDTH), None, lambda layer, x: functional.rms_norm(x, (WIDTH,), layer.weight),
    ),
    "global Layer Norm": (
        GlobalLayerNorm(), [(1, WIDTH, 200), (4, WIDTH, 6000)], normkit.GroupNorm(1, WIDTH), None, group_norm,
    ),
    "timm's Filter Response Norm": (
        timm.layers.FilterResponseNormTlu2d(WIDTH), IMAGES, normkit.FilterResponseNorm(WIDTH), None, None,
    ),
    "timm's Global Response Norm": (
        GlobalResponseNorm(WIDTH), [(4, 7, 7, WIDTH), (12, 44, 44, WIDTH)],
        normkit.GlobalResponseNorm(WIDTH, channels_last=True), None, None,
    ),
    "PyG's GraphNorm": (pyg.GraphNorm(WIDTH), NODES, normkit.GraphNorm(WIDTH), None, None),
    "PyG's InstanceNorm": (
        pyg.InstanceNorm(WIDTH, affine=True), NODES,
        normkit.InstanceNorm1d(WIDTH, affine=True), lambda layer, x, index: layer(x, segments=index), segment_norm,
    ),
}  # fmt: skip


def step(module, call, inputs, dy):
    leaves = [inputs[0], *module.parameters()]
    return (lambda: call(*inputs)) if dy is None else lambda: torch.autograd.grad(call(*inputs), leaves, dy)


def speedups(name, shape, is_training):
    theirs, shapes, layer, by_layer, by_function = CASES[name]
    x, accelerated = torch.randn(shape, requires_grad=is_training), copy.deepcopy(theirs)
    inputs = (x, torch.arange(len(x)) // 50) if shapes is NODES else (x,)
    normkit.accelerate(accelerated)
    torch.compiler.reset()
    contestants = {
        "theirs": (theirs, theirs),
        "layer": (layer, partial(by_layer, layer) if by_layer else layer),
        "function": (layer, by_function and partial(by_function, layer)),
        "accelerate": (accelerated, accelerated),
        "backend": (theirs, torch.compile(theirs, backend="normkit")),
    }
    dy = torch.randn(shape) if is_training else None
    steps = {name: step(module, call, inputs, dy) for name, (module, call) in contestants.items() if call is not None}
    with torch.set_grad_enabled(is_training):
        times = median_times(steps, CPU, 0.5)
    return [f"{times['theirs'] / times[name]:.1f}" if name in times else "" for name in [*contestants][1:]]


def row(name, shape):
    cells = zip(*[speedups(name, shape, is_training) for is_training in (False, True)], strict=True)
    return [name, "×".join(map(str, shape)), *[", ".join(filter(None, cell)) for cell in cells]]


if __name__ == "__main__":
    pin_allocator()
    rows = [row(name, shape) for name, (_, shapes, *_) in CASES.items() for shape in shapes]
    footer = f"Forward, then forward and backward, on {hardware(CPU)}"
    print(Table(["norm", "input", "layer", "function", "accelerate", "the backend"], rows, footer))
