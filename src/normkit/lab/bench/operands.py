"""The tensors that a case is timed on."""

import itertools
import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from normkit.lab.bench.cases import Case
from normkit.spec.layout import dense_strides

_MOST_SHAPES = 2000
ROWS_PER_SEGMENT = 120  # on average


class Operands(NamedTuple):
    x: Tensor
    others: dict[str, Tensor]  # by their keywords
    gradients: list[Tensor]  # of the results

    def in_float64(self, device: torch.device) -> "Operands":
        def wide(tensor: Tensor) -> Tensor:
            moved = tensor.detach().to(device)
            return moved.double().contiguous().requires_grad_() if tensor.requires_grad else moved

        gradients = [gradient.to(device).double().contiguous() for gradient in self.gradients]
        return Operands(wide(self.x), {name: wide(tensor) for name, tensor in self.others.items()}, gradients)


def _shapes(case: Case) -> list[tuple[int, ...]]:
    if not case.varies:
        return [case.shape]
    fixed = len(case.shape) - 1 if case.is_rowwise else 1
    sizes = [[size] if axis == fixed else range(min(2, size), size + 1) for axis, size in enumerate(case.shape)]
    shapes = list(itertools.product(*sizes))
    return random.Random(0).sample(shapes, min(len(shapes), _MOST_SHAPES))


def draw_all(case: Case, dtype: torch.dtype, channels_last: bool, device: torch.device) -> list[Operands]:
    """One set for each shape of the case. They share their memory."""
    generator, memory = torch.Generator(device).manual_seed(0), dict[str, Tensor]()

    def draw(name: str, shape: tuple[int, ...], times: int = 1) -> Tensor:
        if name not in memory:
            memory[name] = torch.randn(times * math.prod(case.shape), generator=generator, device=device).to(dtype)
        strides = dense_strides(torch.empty(shape, device="meta"), channels_last)
        return memory[name].as_strided(shape, strides).detach()

    def operands(shape: tuple[int, ...]) -> Operands:
        x = draw("x", (*shape[:-2], 3, *shape[-2:]), 3).select(-3, 0) if "split" in case.parts else draw("x", shape)
        for_each_sample = [1] * len(shape)
        for axis in (0, -1 if case.is_rowwise else 1):
            for_each_sample[axis] = shape[axis]
        shapes = dict.fromkeys({"residual", "skip", "gate"} & case.parts, shape)
        shapes |= {"style": shape} if case.method == "adain" else {}
        shapes |= dict.fromkeys({"branch_scale"} & case.parts, tuple(for_each_sample))
        shapes |= dict.fromkeys(("scale", "shift") if "modulation" in case.parts else (), tuple(for_each_sample))
        others = {name: draw(name, shapes[name]).requires_grad_() for name in sorted(shapes)}
        if "mask" in case.parts:  # each sample is padded from a length of its own
            lengths = torch.linspace(0.5, 1, shape[0], device=device) * shape[-1]
            valid = torch.arange(shape[-1], device=device) < lengths.view(-1, *[1] * (len(shape) - 2))
            others["mask"] = valid.expand(shape[0], *shape[2:]).contiguous()
        if "segments" in case.parts:
            index = torch.randint(shape[0] // ROWS_PER_SEGMENT + 1, shape[:1], generator=generator, device=device)
            others["segments"] = index.sort().values
        gradients = [draw(name, shape) for name in (("dy", "dh") if "residual" in case.parts else ("dy",))]
        return Operands(x.detach().requires_grad_(), others, gradients)

    return [operands(shape) for shape in _shapes(case)]
