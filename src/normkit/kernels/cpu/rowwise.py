"""Plans for LayerNorm and RMSNorm: which kernels run, on which tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.kernels.cpu.launch import Launch, count_workers, dtype_of, zeroed_scratch
from normkit.kernels.cpu.pages import is_large, prefer_huge_pages
from normkit.kernels.cpu.rows import BACKWARD, FORWARD, backward, forward, sum_columns
from normkit.kernels.cpu.totals import add_up, padded, table_bytes
from normkit.kernels.cpu.tuning import BLOCK_ELEMENTS, ELEMENTS_PER_WORKER, FEW_ROWS, MOST_BLOCK_ROWS
from normkit.kernels.shapes import RowwiseShape, allocator, contiguous
from normkit.reference.rowwise import Rowwise


def _block_rows(width: int) -> int:
    """A power of two, so that blocks end where short sums do."""
    return min(MOST_BLOCK_ROWS, 1 << max(0, (BLOCK_ELEMENTS // width).bit_length() - 1))


class RowwisePlan:
    def __init__(
        self, options: Rowwise, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> None:
        self.shape = shape = RowwiseShape(options, x, weight, bias, residual)
        self.workers = min(shape.rows, count_workers(x.numel()))
        self.values = {"rows": shape.rows, "width": shape.width, "workers": self.workers, "eps": options.eps}
        self.values["block"] = _block_rows(shape.width)
        self.variant = {
            "x": x.dtype,
            "weight": dtype_of(weight),
            "bias": dtype_of(bias),
            "rounded": None if options.round_to == torch.float32 else options.round_to,
            "statistics": torch.float32,
            "centred": options.centred,
            "unit_offset": options.unit_offset,
        }
        self.residual_dtype, self._is_large = dtype_of(residual), is_large(x)
        self._empty_statistics = allocator(x, torch.float32, *shape.statistics)
        self._forward: Launch | None = None
        self._backward: dict[object, tuple[list[Launch], int]] = {}

    def forward(
        self, for_backward: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        shape = self.shape
        if self._forward is None:
            variant = {**self.variant, "residual": self.residual_dtype, "h": shape.h_dtype, "y": shape.y_dtype}
            self._forward = Launch(forward, FORWARD, variant, self.values, self.workers)
        if not shape.is_dense:
            x, weight, bias, residual = contiguous(x, weight, bias, residual)
        y = torch.empty_like(x) if shape.y_dtype is x.dtype else torch.empty_like(x, dtype=shape.y_dtype)
        h = x if residual is None else torch.empty_like(x, dtype=shape.h_dtype)
        statistics = self._empty_statistics() if for_backward else None
        if self._is_large:
            prefer_huge_pages(y, None if residual is None else h)
        self._forward(
            FORWARD.pack_pointers(
                x.data_ptr(),
                0 if weight is None else weight.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                0 if residual is None else residual.data_ptr(),
                y.data_ptr(),
                h.data_ptr(),
                0 if statistics is None else statistics.data_ptr(),
                0,
            )
        )
        return (y, statistics) if residual is None else (y, statistics, h)

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        statistics: Tensor,
        x: Tensor,
        weight: Any,
        bias: Any,
        dh: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        """`x` is the tensor that was normalized, and `dh` the gradient that reached it directly."""
        launches, size = self._backward.get((needs, dy.dtype)) or self._plan_backward(needs, dy.dtype)
        if not self.shape.is_dense:
            x, weight, bias, dh = contiguous(x, weight, bias, dh)
        dy = dy.contiguous()
        dx = torch.empty_like(x) if needs[0] else None
        dweight = torch.empty_like(weight) if needs[1] else None
        dbias = torch.empty_like(bias) if needs[2] else None
        if self._is_large:
            prefer_huge_pages(dx)
        _owner, totals = zeroed_scratch(size * 3 // 2)
        pointers = BACKWARD.pack_pointers(
            dy.data_ptr(),
            x.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if dh is None else dh.data_ptr(),
            0 if dx is None else dx.data_ptr(),
            0 if dweight is None else dweight.data_ptr(),
            0 if dbias is None else dbias.data_ptr(),
            statistics.data_ptr(),
            totals,
            totals + size,
            0,
        )
        for launch in launches:
            launch(pointers)
        return dx, dweight, dbias, None

    def _plan_backward(self, needs: Sequence[bool], dy_dtype: torch.dtype) -> tuple[list[Launch], int]:
        """The launches, and the bytes of the workers' float64 sums."""
        variant = {
            **self.variant,
            "dy": dy_dtype,
            "dh": self.residual_dtype,
            "dx": self.variant["x"] if needs[0] else None,
            "totals": torch.float64,
            "recent": torch.float32,
            "dweight": self.variant["weight"] if needs[1] else None,
            "dbias": self.variant["bias"] if needs[2] else None,
        }
        values = {**self.values, "pitch": padded(self.shape.width)}
        elements, has_sums = self.shape.rows * self.shape.width, needs[1] or needs[2]
        workers = count_workers(elements)
        has_few_rows = self.shape.rows < FEW_ROWS * workers and elements >= 2 * ELEMENTS_PER_WORKER
        if has_sums and not has_few_rows:
            size = table_bytes(self.shape.width, self.workers)
            launches = [Launch(backward, BACKWARD, variant, values, self.workers)]
            if self.workers > 1:
                launches.append(Launch(add_up, BACKWARD, variant, values | {"rows": self.workers}, 1))
        else:
            size, without_sums = 0, variant | {"dweight": None, "dbias": None}
            launches = [Launch(backward, BACKWARD, without_sums, values, self.workers)] if needs[0] else []
            if has_sums:
                launches.append(Launch(sum_columns, BACKWARD, variant, values | {"workers": workers}, workers))
        self._backward[needs, dy_dtype] = launches, size
        return launches, size
