"""What one kind of call does on the GPU: its launches, and the scratch tables that pass between them."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from normkit.backends.triton.sizes import ceil_div
from normkit.backends.triton.tuning import (
    MOST_STEPS,
    RESIDENT_WARPS,
    TABLE_ENTRIES,
    TABLE_TILE,
    VECTOR_BYTES,
    WARPS,
)


class Launch(NamedTuple):
    kernel: Any
    programs: int  # along one axis, because the others end at 65,535
    sees: frozenset[str]  # the fields of `at` that are not None
    arguments: tuple[Any, ...]  # after `at` and `INDEX`
    warps: int


class TableTile(NamedTuple):
    """How a program holds part of a small table: some cells, and for each some of the entries that add up to it."""

    cells: tl.constexpr
    entries: tl.constexpr

    @classmethod
    def for_entries(cls, count: int) -> "TableTile":
        entries = next((size for size in TABLE_ENTRIES if count <= size), TABLE_TILE)
        return cls(tl.constexpr(TABLE_TILE // entries), tl.constexpr(entries))

    def programs(self, cells: int) -> int:
        return ceil_div(cells, self.cells.value)


class Plan:
    """Filled in by a family's planner, from the shapes, strides and dtypes of the operands and results alone."""

    def __init__(self, tensors: Mapping[str, Tensor], processors: int) -> None:
        self.tensors, self.processors = tensors, processors
        self.launches: list[Launch] = []
        self.tables: dict[str, tuple[int, torch.dtype]] = {}  # the length and dtype of each
        self.alignments: dict[str, int] = {}  # in bytes, of the addresses that kernels take to be aligned
        self.largest_offset = 0  # if a kernel forms one that lies beyond every tensor

    def add_table(self, name: str, length: int, dtype: torch.dtype = torch.float32) -> None:
        self.tables[name], self.alignments[name] = (length, dtype), VECTOR_BYTES

    def add_statistics(self, cells: int, dtype: torch.dtype) -> None:
        """Unless they are a result. Like one, they promise no alignment, so that inference needs no other variant."""
        if "statistics" not in self.tensors:
            self.tables["statistics"] = 3 * cells, dtype

    def longest_vector(self, name: str) -> int:
        """The values in one load of this tensor."""
        return VECTOR_BYTES // self.tensors[name].itemsize

    def access_in_vectors(self, names: Collection[str], vector: int) -> None:
        self.alignments |= {name: min(VECTOR_BYTES, vector * self.tensors[name].itemsize) for name in names}

    def resident_programs(self, warps: int = WARPS) -> int:
        """Those that run at once on the whole GPU."""
        return self.processors * RESIDENT_WARPS // warps

    def launch(
        self,
        kernel: Any,
        programs: int,
        *arguments: Any,
        only: Collection[str] | None = None,
        without: Collection[str] = (),
        warps: int = WARPS,
    ) -> None:
        """The kernel is compiled for the tensors that it sees: by default all, and the tables added so far."""
        names = frozenset((*self.tensors, *self.tables)).difference(without)
        self.launches.append(Launch(kernel, programs, names.intersection(only or names), arguments, warps))


def divided(items: int, step: int, wanted_parts: int) -> tuple[int, int]:
    """Splits a loop over `items` among programs. Gives the number of parts, and the items in each: whole steps."""
    span = step * min(MOST_STEPS, ceil_div(ceil_div(items, step), max(1, wanted_parts)))
    return ceil_div(items, span), span
