"""PyG's norms and a GIN's training step, after `accelerate`. Run: python benchmarks/graphs.py [--page-faults]

A batch holds 30,000 nodes of 128 features, in 256 graphs.
"""

import copy
import sys
from functools import partial

import torch
import torch_geometric.nn as pyg

import normkit
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.table import Table

CPU, NODES, WIDTH, GRAPHS = torch.device("cpu"), 30_000, 128, 256


def step(model, dy, x, *args, **kwargs):
    torch.autograd.grad(model(x, *args, **kwargs), [x, *model.parameters()], dy)


def main():
    if "--page-faults" not in sys.argv:
        pin_allocator()
    x, batch = torch.randn(NODES, WIDTH, requires_grad=True), torch.randint(GRAPHS, (NODES,)).sort().values
    edges = (torch.arange(NODES).repeat(2) + torch.randint(-9, 10, (2, 2 * NODES))).clamp(0, NODES - 1)
    cases = {kind.__name__: (kind(WIDTH), (batch,), {}) for kind in (pyg.GraphNorm, pyg.InstanceNorm, pyg.LayerNorm)}
    cases["a GIN of 3 layers"] = pyg.GIN(WIDTH, WIDTH, 3, norm="graph_norm"), (edges,), {"batch": batch}
    rows = []
    for name, (model, args, kwargs) in cases.items():
        if isinstance(model, pyg.GIN):  # PyG gives the norms inside its perceptrons no graphs
            for layer in model.convs:
                layer.nn = pyg.MLP([WIDTH] * 3, norm=None)
        models = {"accelerate": copy.deepcopy(model), "eager": model, "compile": torch.compile(copy.deepcopy(model))}
        normkit.accelerate(models["accelerate"])
        steps = {key: partial(step, each, torch.randn_like(x), x, *args, **kwargs) for key, each in models.items()}
        ours, eager, compiled = median_times(steps, CPU, 3).values()
        rows.append([name, f"{ours * 1e3:.1f} ms", f"{eager / ours:.2f}×", f"{compiled / ours:.2f}×"])
    print(Table(["forward and backward", "accelerated", "over PyG", "over torch.compile"], rows, hardware(CPU)))


if __name__ == "__main__":
    main()
