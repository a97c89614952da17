"""The last step of every backward: adding up the workers' float64 sums of the weight and bias gradients."""

import torch
from torch import Tensor

from normkit.kernels.cpu.launch import Launch, address
from normkit.kernels.cpu.memory import load, store
from normkit.kernels.cpu.record import Arguments, Record, Variant
from normkit.kernels.cpu.vector import LANES, wide

RECORD = Record("totals dweight dbias", sizes="width pitch rows")


def padded(width: int) -> int:
    """The length of a scratch table, which kernels may read and write in whole vectors."""
    return -(-width // LANES) * LANES


def add_up(_first_worker: int, _end_worker: int, args: Arguments) -> None:
    for column in range(0, args.width, LANES):
        dweight = dbias = wide(0.0)
        for row in range(args.rows):
            dweight += load(args.totals, 2 * row * args.pitch + column, LANES)
            dbias += load(args.totals, (2 * row + 1) * args.pitch + column, LANES)
        store(args.dweight, column, args.width - column, dweight)
        store(args.dbias, column, args.width - column, dbias)


class ParameterGradients:
    """Describes a float64 table of shape (workers, 2, padded(width)), and turns it into the two gradients."""

    def __init__(self, width: int, workers: int, variant: Variant, needs_weight: bool, needs_bias: bool) -> None:
        self.needs_weight, self.needs_bias = needs_weight, needs_bias
        self.bytes = workers * 2 * padded(width) * 8
        if needs_weight or needs_bias:
            dtypes = {
                "totals": torch.float64,
                "dweight": variant["weight"] if needs_weight else None,
                "dbias": variant["bias"] if needs_bias else None,
            }
            self._launch = Launch(add_up, RECORD, dtypes, {"width": width, "pitch": padded(width), "rows": workers}, 1)

    def collect(self, totals: int, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """`weight` and `bias` must be contiguous."""
        dweight = torch.empty_like(weight) if weight is not None and self.needs_weight else None
        dbias = torch.empty_like(bias) if bias is not None and self.needs_bias else None
        if dweight is not None or dbias is not None:
            self._launch(RECORD.pack_pointers(totals, address(dweight), address(dbias)))
        return dweight, dbias
