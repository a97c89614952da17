"""Refusing to train, under Opacus, a layer through which one sample changes another's result.

Opacus knows torch's Batch Norm by its exact class. Any other layer that mixes samples would train without the
guarantee, and without a word.
"""

import sys
from collections.abc import Iterable

import torch

from normkit.errors import ArgumentError

MIXES_SAMPLES = (
    "this layer takes statistics across the batch, so it has no per-sample gradients and would void Opacus's guarantee;"
    ' use normkit.swap(model, "batch", "group")'
)


def collects_per_sample_gradients(parameters: Iterable[object]) -> bool:
    if torch.compiler.is_compiling() or "opacus" not in sys.modules:
        return False
    return torch.is_grad_enabled() and any(hasattr(parameter, "grad_sample") for parameter in parameters)


def refuse_mixing(*parameters: object) -> None:
    if collects_per_sample_gradients(parameters):
        raise ArgumentError(MIXES_SAMPLES)
