"""Naming one compiled form of a kernel, without importing it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch


class Alias(NamedTuple):
    """A second name for an operand's memory."""

    operand: str
    dtype: torch.dtype


# For a tensor its dtype, or None if it is absent. For any other name, a constant.
Variant = Mapping[str, torch.dtype | Alias | bool | int | None]


class Kernel(NamedTuple):
    name: str  # its module within `backends.cpu`, a dot, and the function
    variant: Variant
