"""The last step of every backward: adding up the workers' float64 sums of the weight and bias gradients."""

from typing import Any

import torch
from torch import Tensor

from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.launch import Launch, address
from normkit.kernels.cpu.memory import Pointer, load, store
from normkit.kernels.cpu.record import Arguments, Record, Variant
from normkit.kernels.cpu.vector import LANES, wide

RECORD = Record("totals dweight dbias", sizes="width pitch rows")


def padded(width: int) -> int:
    """The length of a scratch table, which kernels may read and write in whole vectors."""
    return -(-width // LANES) * LANES


def table_bytes(width: int, workers: int) -> int:
    """Of the workers' sums: float64, with shape (workers, 2, padded(width))."""
    return workers * 2 * padded(width) * 8


@helper
def add_rows(totals: Pointer, rows: int, pitch: int, width: int, dweight: Pointer, dbias: Pointer) -> None:
    for column in range(0, width, LANES):
        weights = biases = wide(0.0)
        for row in range(rows):
            weights += load(totals, 2 * row * pitch + column, LANES)
            biases += load(totals, (2 * row + 1) * pitch + column, LANES)
        store(dweight, column, width - column, weights)
        store(dbias, column, width - column, biases)


def add_up(_first_worker: int, _end_worker: int, args: Arguments) -> None:
    add_rows(args.totals, args.rows, args.pitch, args.width, args.dweight, args.dbias)


class ParameterGradients:
    """Turns the table of the workers' sums into the two gradients."""

    def __init__(self, width: int, workers: int, variant: Variant, needs_weight: bool, needs_bias: bool) -> None:
        self.needs_weight, self.needs_bias = needs_weight, needs_bias
        self.bytes = table_bytes(width, workers)
        if needs_weight or needs_bias:
            dtypes = {
                "totals": torch.float64,
                "dweight": variant["weight"] if needs_weight else None,
                "dbias": variant["bias"] if needs_bias else None,
            }
            self._launch = Launch(add_up, RECORD, dtypes, {"width": width, "pitch": padded(width), "rows": workers}, 1)

    def collect(self, totals: int, weight: Any, bias: Any) -> tuple[Tensor | None, Tensor | None]:
        """`weight` and `bias` must be contiguous."""
        dweight = torch.empty_like(weight) if self.needs_weight else None
        dbias = torch.empty_like(bias) if self.needs_bias else None
        if self.needs_weight or self.needs_bias:
            self._launch(RECORD.pack_pointers(totals, address(dweight), address(dbias)))
        return dweight, dbias
