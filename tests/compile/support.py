"""Compiling with the backend while looking at what it did."""

import torch

from normkit.compile import backend as entry


def compiled(function, monkeypatch, **settings):
    """The compiled function, and a list that will hold the neighbours of each replaced norm, joined with "+"."""
    fused, fuse_norms = [], getattr(entry.fuse_norms, "original", entry.fuse_norms)

    def noting(module):
        fused.extend("+".join(match.fused) for match in fuse_norms(module))

    noting.original = fuse_norms
    monkeypatch.setattr(entry, "fuse_norms", noting)
    torch.compiler.reset()
    return torch.compile(function, backend=entry.backend, **settings), fused


def assert_close(actual, expected, what, tolerance=2e-5):
    """Relative to the size of the whole, or to 1 if that is smaller."""
    assert actual.shape == expected.shape, what
    size = max(1.0, float(expected.detach().abs().max()))
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=tolerance * size, msg=lambda text: f"{what}: {text}"
    )


def backward_from(outputs):
    generator = torch.Generator().manual_seed(1)
    losses = [(y * torch.randn(y.shape, generator=generator)).sum() for y in outputs if y.requires_grad]
    if losses:
        sum(losses).backward()
