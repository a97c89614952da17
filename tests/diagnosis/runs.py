"""Small training runs, for the tests of `monitor`."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        return x + F.dropout(self.out(F.scaled_dot_product_attention(query, key, value)), 0.1, self.training)


class Transformer(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.blocks, self.norm = nn.ModuleList(Block(16) for _ in range(2)), nn.LayerNorm(16)
        self.reentrant = reentrant

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.norm(x)


def convolutions(norm=nn.BatchNorm1d, sequence=nn.Sequential):
    return sequence(nn.Conv1d(8, 8, 1), norm(8), nn.SiLU(), nn.Dropout(0.1), nn.Conv1d(8, 8, 1), norm(8))


def train(model, steps=5, through=None, batches=1, around=contextlib.nullcontext, before=lambda step, x: None):
    """Gives the losses, and then all that the model holds."""
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(batches):
            before(step, x := torch.randn(8, 8, 16))
            with around():
                losses.append(
                    (model if through is None else through)(x.requires_grad_())
                    .float()
                    .sub(x.detach().cos())
                    .square()
                    .mean()
                )
            losses[-1].backward()
        optimizer.step()
    return [*losses, *model.state_dict().values()]


def steps_of(watch, name):
    return [step for step, _ in watch.history[name]]
