"""torch's error beside normkit's on hard inputs, as a Markdown table. Run: python benchmarks/accuracy.py

The error is the largest absolute difference from the same layer of torch in float64 on contiguous data.
"""

import warnings

import torch
from torch import nn

import normkit


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def output(layer, x, dy):
    return layer(x)


def input_gradient(layer, x, dy):
    return torch.autograd.grad(layer(x.requires_grad_()), x, dy)[0]


def bias_gradient(layer, x, dy):
    return torch.autograd.grad(layer(x), layer.bias, dy)[0]


def cases():
    """A description, the layer's name and arguments, x, dy, and what is measured."""
    yield "N(1000, 1), channels-last", ("GroupNorm", 2, 8), last(torch.randn(2, 8, 64, 64) + 1000), None, output
    yield (
        "U(0, 1), 2 million a group, channels-last",
        ("GroupNorm", 2, 4),
        last(torch.rand(1, 4, 1024, 1024)),
        None,
        output,
    )
    yield "all 1234.567, channels-last", ("BatchNorm2d", 4), last(torch.full((4, 4, 30, 30), 1234.567)), None, output
    yield "N(1000, 1)", ("LayerNorm", 768), torch.randn(64, 768) + 1000, None, output
    yield "100 and 100.5 in bfloat16", ("BatchNorm1d", 1), torch.tensor([[100], [100.5]]).bfloat16(), None, output
    rows = torch.randn(4096, 64).bfloat16()
    yield "`bias.grad` of 4096 bfloat16 rows", ("LayerNorm", 64), rows, torch.ones_like(rows), bias_gradient
    yield (
        "dx for a channels-last dy",
        ("InstanceNorm2d", 4),
        torch.randn(1, 4, 5, 6),
        last(torch.randn(1, 4, 5, 6)),
        input_gradient,
    )
    yield "values near 1e20", ("BatchNorm1d", 4), torch.randn(8, 4, 9) * 1e20, None, output
    yield "values near 1e20", ("RMSNorm", 64), torch.randn(8, 64) * 1e20, None, output
    yield "all 300 in float16", ("LocalResponseNorm", 3), torch.full((1, 5, 4), 300.0).half(), None, output


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"| Layer | Input | torch {torch.__version__.split('+')[0]} | normkit |\n|---|---|---|---|")
    for description, (name, *arguments), x, dy, measure in cases():
        wide = [None if tensor is None else tensor.double().contiguous() for tensor in (x, dy)]
        exact = measure(getattr(nn, name)(*arguments).double(), *wide)
        errors = [
            (measure(getattr(library, name)(*arguments).to(x.dtype), x.clone(), dy) - exact).abs().max()
            for library in (nn, normkit)
        ]
        print(f"| {name} | {description} | " + " | ".join(f"{error.item():.1e}" for error in errors) + " |")


if __name__ == "__main__":
    main()
