"""The words in which a report says what served a norm."""

from typing import NamedTuple

from torch import nn

from normkit.spec.activations import parse


class Outcome(NamedTuple):
    is_on_kernels: bool
    detail: str  # what ran there, or why nothing did


def described(method: str, act: str | nn.Module | None = None, is_gated: bool = False) -> str:
    what = "the statistics of a custom norm" if method == "custom" else f"{method} norm"
    name = "prelu" if type(act) is nn.PReLU else parse(act)[0]
    partners = ["its gate"] * is_gated + [name] * (name != "identity")
    return f"{what}, fused with {' and '.join(partners)}" if partners else what
