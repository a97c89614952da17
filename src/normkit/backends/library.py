"""normkit's namespace in `torch.library`."""

from collections.abc import Callable
from typing import Any

import torch

from normkit import release

# torch.compile's disk cache knows an operator by its name and arguments alone, and would serve the derivative and the
# output shapes of another release. So this is an argument of each.
RELEASE = release.digest("spec", "reference", "ops", "weights")

library = torch.library.Library("normkit", "DEF")


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, fake, "Meta")
