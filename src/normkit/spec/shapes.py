"""The shapes, dtypes and layouts of operands and results."""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from normkit.spec.families import Family
from normkit.spec.layout import dense_strides, is_channels_last
from normkit.spec.operands import Extent, H, Operand, Operands, Results, Y
from normkit.spec.options import Options, Rowwise

NeedsGrad = tuple[str, ...]  # the operands whose gradients are needed


def input_of(operands: Operands) -> Tensor:
    x = operands["x"]
    assert x is not None
    return x


def count_sets(options: Any, x: Tensor) -> int:
    """A set is the values of a channelwise norm that share statistics: a segment, a sample or the whole batch."""
    return options.num_segments or (x.shape[0] if options.per_sample else 1)


def shape_of(extent: Extent, family: Family, options: Any, x: Tensor) -> tuple[int, ...]:
    """For any extent but `BROADCAST` and `ANY`."""
    if extent is Extent.INPUT:
        return tuple(x.shape)
    if extent is Extent.FEATURES:
        return options.normalized_shape if family.by_rows else (x.shape[1],)
    if extent is Extent.POSITIONS:
        return (x.shape[0], *x.shape[2:])
    if extent is Extent.COUNTER or extent is Extent.TWO_COUNTERS:
        return () if extent is Extent.COUNTER else (2,)
    if extent is Extent.STREAMS:
        return 3, x.shape[0]
    if extent is Extent.TAPE:
        return (options.tape.inputs,)
    if family.options_type is Rowwise:
        # Normalized = (x − centre)·inverse_spread + correction. The last two are there only if the mean is subtracted.
        others = x.shape[: -len(options.normalized_shape)] if family.by_rows else (x.shape[0], *x.shape[2:])
        return 3 if options.divisor == "std" else 1, options.groups, math.prod(others)
    sets = count_sets(options, x)
    # The statistics are the count, the mean and the biased variance.
    return (sets, x.shape[1]) if extent is Extent.PLANES else (3, sets, options.groups or x.shape[1])


def result_dtype(result: Operand, family: Family, options: Options, operands: Operands) -> torch.dtype:
    """That which its option sets, or else what x and the operands and results that widen it promote to."""
    if result.dtype_option is None:
        return result.dtypes[0]
    dtype = getattr(options, result.dtype_option, None)
    if dtype is not None:
        return dtype
    dtype = input_of(operands).dtype
    for row in family.outputs:
        if row.widens == result.name:
            dtype = result_dtype(row, family, options, operands)
    for row in family.inputs:
        tensor = operands.get(row.name) if row.widens == result.name else None
        if tensor is not None and tensor.dtype != dtype and tensor.dim() > 0:  # as in torch, a scalar widens nothing
            dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def sum_dtype(family: Family, options: Options, operands: Operands) -> torch.dtype:
    """That of h."""
    return result_dtype(H, family, options, operands)


def output_dtype(family: Family, options: Options, operands: Operands) -> torch.dtype:
    """That of y."""
    return result_dtype(Y, family, options, operands)


def outputs(family: Family, options: Options, operands: Operands) -> dict[Operand, torch.dtype]:
    """What forward gives, with the dtypes."""
    present = [name for name, tensor in operands.items() if tensor is not None]
    return {row: result_dtype(row, family, options, operands) for row in family.results_for(present)}


def gradients(family: Family, operands: Operands, needs_grad: NeedsGrad) -> dict[Operand, torch.dtype]:
    """What backward gives. An addend that was not kept gets a gradient like that of the sum that it went into."""
    dtypes = {}
    for name in needs_grad:
        model: Any = operands.get(name)
        if model is None:
            model = operands["h" if family.table[name].widens == "h" else "dy"]
        dtypes[family.gradients[name]] = model.dtype
    return dtypes


def ends_nonlinearly(options: Any, present: Container[str]) -> bool:
    return getattr(options, "act", "identity") != "identity" or ("gate" in present and not options.gate_first)


def needs_bias_copy(options: Options, present: Container[str], needs_grad: NeedsGrad) -> bool:
    """Whether a gradient depends on the bias's values, which an optimizer may change before backward."""
    return bool(needs_grad) and "bias" in present and (ends_nonlinearly(options, present) or "scale" in needs_grad)


def launch_results(
    family: Family, options: Options, operands: Operands, needs_grad: NeedsGrad, is_backward: bool
) -> dict[Operand, torch.dtype] | None:
    """What a kernel's launch gives, with the dtypes. None if it would have to stream float64, as no kernel can."""
    if is_backward:
        results = gradients(family, operands, needs_grad)
    else:
        found = outputs(family, options, operands)
        results = {row: dtype for row, dtype in found.items() if needs_grad or row.has_gradient or row.kept == "never"}
    given = {family.table[name]: tensor.dtype for name, tensor in operands.items() if tensor is not None}
    is_too_wide = any(
        dtype is torch.float64 and row.name in family.streamed for row, dtype in (given | results).items()
    )
    return None if is_too_wide else results


def allocate(family: Family, options: Options, operands: Operands, dtypes: dict[Operand, torch.dtype]) -> Results:
    """Uninitialized results. Those of rows and of ChannelNorm are contiguous; the others have the layout of x."""
    x, results = input_of(operands), {}
    for row, dtype in dtypes.items():
        if row.extent is Extent.INPUT:
            strides = dense_strides(x, family.options_type is not Rowwise and is_channels_last(x))
            results[row.name] = x.new_empty_strided(x.shape, strides, dtype=dtype)
        else:
            model = operands.get(row.name.removeprefix("d"))
            shape = shape_of(row.extent, family, options, x) if model is None else model.shape
            results[row.name] = x.new_empty(shape, dtype=dtype)
    return results
