"""Small models, and the check that every finding gets: it is raised, and its fix clears it."""

import pytest
import torch
from torch import nn

import normkit
from tests.models import TEXT


def batch(samples=16):
    return torch.randn(samples, 3, 6, 6)


def settled(model, make=batch, steps=40):
    """With running statistics that fit such batches."""
    with torch.no_grad():
        for _ in range(steps):
            model(make())
    return model


def healthy():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1))
    model.extend([nn.Conv2d(8, 8, 3, bias=False), normkit.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 4)])
    return settled(model)


def llama(**config):
    library = pytest.importorskip("transformers")
    return library.LlamaModel(library.LlamaConfig(**TEXT | {"num_hidden_layers": 3} | config))


def tokens():
    return torch.randint(99, (2, 24))


class Lambda(nn.Module):
    """`function(self, *arguments)`, with these layers as children."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def codes(model, inputs, **options):
    return [finding.code for finding in normkit.doctor(model, inputs, **options).findings]


def found(code, model, inputs, **options):
    return [finding for finding in normkit.doctor(model, inputs, **options).findings if finding.code == code]


def run_fix(finding, model, batches=(), **names):
    exec(finding.fix, {"model": model, "normkit": normkit, "batches": batches, **names})


def found_and_fixed(code, model, x, batches=None, **options):
    """Runs the fix of each such finding, and gives the first."""
    findings = found(code, model, x, **options)
    assert findings, codes(model, x, **options)
    for finding in {finding.fix: finding for finding in findings}.values():
        run_fix(finding, model, batches or [x], optimizer=options.get("optimizer"))
    assert code not in codes(model, x, **options)
    return findings[0]
