"""The names by which pickles of format 1 mark an accelerated module. Such a module opens accelerated in today's way."""

from torch import nn

from normkit.surgery.accelerate import accelerate_unpickled
from normkit.surgery.traits import Retired


class Accelerated(Retired):
    @staticmethod
    def migrate(module: nn.Module) -> None:
        accelerate_unpickled(module)


class FusesOnlyResiduals(Retired):
    """It marked a block written by hand, which now runs its own forward."""
