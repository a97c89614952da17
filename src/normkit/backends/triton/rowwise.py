"""The plan of a rowwise norm, or of ChannelNorm on planar input: its tiles and its launches."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
import triton.language as tl
from torch import Tensor

from normkit.backends.triton import rows
from normkit.backends.triton.operands import PARTS, ByName, span_of, terms_of
from normkit.backends.triton.plan import Plan, TableTile, divided
from normkit.backends.triton.sizes import Divisor, Multiple, ceil_div, power_of_two
from normkit.backends.triton.tuning import (
    BACKWARD_ELEMENTS,
    LOADS,
    LONGEST_ROW_BYTES,
    PLANAR_ROWS,
    PLANAR_TILE,
    RESIDENT_WARPS,
    THREADS,
    TILE,
    VECTOR_BYTES,
    WARP,
)
from normkit.spec.families import Family
from normkit.spec.layout import channels_to_end
from normkit.spec.operands import Extent
from normkit.spec.options import Rowwise

_ROUNDINGS = {None: None, torch.float32: None, torch.bfloat16: "bfloat16", torch.float16: "float16"}
_STEPPED = Extent.INPUT, Extent.BROADCAST
_BEFORE_NORM = "x", "branch_scale", "residual", "gate"


def _warps_for(elements: int, of_each_thread: int) -> int:
    return max(1, min(RESIDENT_WARPS, elements // (of_each_thread * WARP)))


class _Planner:
    def __init__(self, plan: Plan, family: Family, options: Rowwise) -> None:
        self.plan, self.family, self.options, self.tensors = plan, family, options, plan.tensors
        stepped = {name: tensor for name, tensor in self.tensors.items() if family.table[name].extent in _STEPPED}
        if not family.by_rows:  # each position's channels are a row, whose values lie apart
            ones = {name: (None,) * (stepped["x"].dim() - tensor.dim()) for name, tensor in stepped.items()}
            stepped = {name: channels_to_end(tensor[ones[name]]) for name, tensor in stepped.items()}
        x, rank = stepped["x"], len(options.normalized_shape)
        outer, self.features = x.shape[:-rank], math.prod(options.normalized_shape)
        self.count, self.width = math.prod(outer), self.features // options.groups
        self.cells, self.reals = self.count * options.groups, (options.eps, options.negative_slope)
        gates = [None, options.gate_act if "gate" in self.tensors else None][:: -1 if options.gate_first else 1]
        constants = options.divisor, options.unit_offset, _ROUNDINGS[options.round_to], options.act, *gates
        self.constants = rows.Constants(*[value if value is None else tl.constexpr(value) for value in constants])

        spans = {
            row.name: span_of(self.tensors[row.name], self.count, self.features)
            for row in family.gradients.values()
            if row.name in self.tensors and row.extent is not Extent.INPUT
        }
        self.reduced = {name: span for name, span in spans.items() if span > 1 or name not in stepped}

        self.itemsize, self.backward_elements = self.tensors.get("h", x).itemsize, self._backward_elements(stepped)
        longest = LONGEST_ROW_BYTES // self.itemsize
        if "dy" in self.tensors:
            longest = min(longest, RESIDENT_WARPS * WARP * self.backward_elements)
        self.fits = self.width <= longest
        self.columns = power_of_two(self.width, longest if self.fits else TILE)
        is_planar = self.fits and not family.by_rows
        side_by_side = min(PLANAR_ROWS, min(longest, PLANAR_TILE) // self.columns) if is_planar else 1
        self.rows = max(side_by_side, THREADS * self.backward_elements // self.columns)

        self.terms = {name: terms_of(t, outer, rank) for name, t in stepped.items() if name not in self.reduced}
        if self.count == 1 and family.by_rows:  # any step will do, and this one shares the variants of many rows
            self.terms |= {n: [(1, self.features)] for n in self.terms if family.table[n].extent is Extent.INPUT}
        self.column_steps = {
            name: 1 if family.by_rows or self.width == 1 else t.stride(-1) for name, t in stepped.items()
        }
        self._find_vectors(math.prod(outer[1:]))
        self.of_each_thread = LOADS * max(2 if self.fits else 1, min(self.along_rows, VECTOR_BYTES // self.itemsize))

    def _backward_elements(self, stepped: Mapping[str, Tensor]) -> int:
        """Those that a thread holds. Whatever else it must keep for each, a sum above all, takes their registers."""
        modulations = [name for name in self.family.modulations if name in stepped]
        is_fused = self.options.act != "identity" or "gate" in stepped or len(modulations) > 0
        if not is_fused and all(tensor.itemsize == 2 for tensor in stepped.values()) and self.width % 8 == 0:
            return BACKWARD_ELEMENTS
        is_crowded = len(self.reduced) + len(modulations) + 2 * ("gate" in stepped) + 2 * ("skip" in stepped) > 6
        return BACKWARD_ELEMENTS // (4 if is_crowded else 2)

    def _find_vectors(self, positions: int) -> None:
        """Vectors run along a row or, in planar ChannelNorm, down the rows of one sample."""
        plan, table = self.plan, self.family.table
        streamed = [name for name in self.terms if table[name].extent is Extent.INPUT]
        vector = max(map(plan.longest_vector, streamed))
        self.along_rows = self.down_rows = 1
        if self.family.by_rows:
            factors = [factor for terms in self.terms.values() for _, factor in terms]
            self.along_rows = math.gcd(vector, self.width, *factors)
            plan.access_in_vectors([name for name in self.tensors if name != "statistics"], self.along_rows)
        elif positions % vector == 0 and self.fits and self.rows >= vector:
            self.down_rows = vector
            plan.access_in_vectors(streamed, vector)
        for name, terms in self.terms.items():
            reach = sum(self.count // divisor * abs(factor) for divisor, factor in terms)
            plan.largest_offset = max(plan.largest_offset, reach + self.features * self.column_steps[name])

    def _steps_of(self, name: str) -> rows.Steps:
        terms, column = dict(self.terms[name]), self.column_steps[name]
        is_streamed = self.family.table[name].extent is Extent.INPUT
        factor = max(self.along_rows, self.down_rows if is_streamed else 1)

        def promised(step: int) -> Multiple | tl.constexpr:
            return tl.constexpr(step) if step in (0, 1) else Multiple(step, factor)

        row = promised(terms.pop(1, 0))
        jumps = tuple((Divisor(divisor), Multiple(jump, factor)) for divisor, jump in terms.items())
        return rows.Steps(row, jumps, promised(column), tl.constexpr(self.down_rows))

    def _geometry(self, strips: int, only: Collection[str] | None = None) -> tuple[ByName, rows.Sizes]:
        steps = ByName(**{name: self._steps_of(name) for name in self.terms if only is None or name in only})
        count, width = Multiple(self.count, self.down_rows), Multiple(self.width, self.along_rows)
        return steps, rows.Sizes(count, Divisor(self.options.groups), width, Divisor(strips))

    def _wide_strips(self, tile: int) -> tuple[int, int]:
        """The strips of each wide row, so that every multiprocessor has work, and the tiles in each."""
        strips, span = divided(self.width, tile, self.plan.resident_programs() // self.cells)
        return strips, span // tile

    def _wide_statistics(self) -> None:
        plan = self.plan
        read = [name for name in _BEFORE_NORM if name in self.tensors and (name != "gate" or self.options.gate_first)]
        # By h alone, so that a norm of h by itself sums in the same order.
        vector = min(self.along_rows, plan.longest_vector("h" if "h" in self.tensors else "x"))
        strips, length = self._wide_strips(LOADS * THREADS * vector)
        plan.add_table("partial", 4 * self.cells * strips)
        arguments = *self._geometry(strips, read), length, self.constants, *map(tl.constexpr, (LOADS, THREADS, vector))
        plan.launch(rows.wide_moments, self.cells * strips, *arguments, only=(*read, "h", "partial"))

        plan.add_statistics(self.cells, torch.float32)
        table = TableTile.for_entries(strips)
        merged = self.cells, strips, self.options.eps, self.options.divisor, table
        plan.launch(rows.wide_statistics, table.programs(self.cells), *merged, only=("partial", "statistics"))

    def forward(self) -> None:
        if not self.fits:
            self._wide_statistics()
        # Few threads to a row, since each of them takes part in its sums. One warp needs no barrier for that.
        height = max(1, WARP * self.of_each_thread // self.columns) if self.family.by_rows else self.rows
        strips, tile = ceil_div(self.width, self.columns), map(tl.constexpr, (height, self.columns))
        programs = ceil_div(self.count, height) * self.options.groups * strips
        arguments = *self._geometry(strips), self.reals, self.constants, self.fits, *tile
        warps = _warps_for(height * self.columns, self.of_each_thread)
        self.plan.launch(rows.forward, programs, *arguments, warps=warps)

    def _add_up(self, names: Collection[str], totals: int, parts: int, table: TableTile, features: Multiple) -> None:
        columns = TILE // table.entries.value
        strips = ceil_div(features.value, columns)
        arguments = parts, features, Divisor(strips), table.entries, tl.constexpr(columns)
        self.plan.launch(rows.add_up, totals * strips, *arguments, only=names)

    def _wide_sums(self) -> None:
        strips, length = self._wide_strips(self.columns)
        self.plan.add_table("partial", 2 * self.cells * strips)
        arguments = *self._geometry(strips), self.reals, length, self.constants, tl.constexpr(self.columns)
        self.plan.launch(
            rows.wide_sums, self.cells * strips, *arguments, warps=_warps_for(self.columns, self.backward_elements)
        )
        self.plan.add_table("row_sums", 2 * self.cells)
        self._add_up(("partial", "row_sums"), 1, strips, TableTile.for_entries(strips), Multiple(2 * self.cells, 1))

    def backward(self) -> None:
        plan = self.plan
        if not self.fits:
            self._wide_sums()
        span, strips = min(self.reduced.values(), default=self.count), ceil_div(self.width, self.columns)
        segments, across = self.count // span, self.options.groups * strips
        # Many short segments would leave most of a tile empty.
        height = max(self.down_rows, self.rows // 8) if segments > 1 and 4 * span <= self.rows else self.rows
        warps = _warps_for(height * self.columns, min(self.of_each_thread, self.backward_elements))
        wanted_parts = max(1, plan.resident_programs(warps) // (across * segments))
        parts, length = divided(span, height, wanted_parts)
        by_span: dict[int, list[str]] = defaultdict(list)
        for name, own_span in self.reduced.items():
            plan.add_table(PARTS[name], segments * parts * self.features)
            by_span[own_span] += name, PARTS[name]

        sizes = *self._geometry(strips), self.reals, Multiple(span, self.down_rows), Divisor(parts), length // height
        arguments = *sizes, self.constants, tl.constexpr(height), tl.constexpr(self.columns)
        plan.launch(rows.backward, segments * parts * across, *arguments, without=self.reduced, warps=warps)
        for own_span, names in by_span.items():
            table = TableTile.for_entries(own_span // span * wanted_parts)  # which does not change with the length
            features = Multiple(self.features, self.along_rows)
            self._add_up(names, self.count // own_span, own_span // span * parts, table, features)


def plan_rows(plan: Plan, family: Family, options: Rowwise) -> None:
    planner = _Planner(plan, family, options)
    (planner.backward if "dy" in plan.tensors else planner.forward)()
