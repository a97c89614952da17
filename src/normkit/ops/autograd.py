"""Derivatives: the first from the kernels, all higher ones from the reference formula."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normkit import internals
from normkit.backends.formula import backward_by_formula, through_sum
from normkit.backends.tensors import are_plain, limit_of_kernels
from normkit.internals import is_graph_retained, is_watched
from normkit.ops.launch import backward_operator, launch
from normkit.ops.saving import Saving
from normkit.spec import checks
from normkit.spec.operands import PLAIN_TYPES, Operands, Results
from normkit.spec.shapes import NeedsGrad


@functools.lru_cache(maxsize=256)
def _array_of(size: int) -> Any:
    """ctypes itself would build the type again after each garbage collection."""
    return ctypes.c_char * size


def _copy_of(bias: Any) -> Any:
    """Its address, a window on its memory and its bytes, so that no operator of torch's runs. Or else a clone."""
    if type(bias) not in PLAIN_TYPES or not bias.is_cpu or not bias.is_contiguous() or is_watched():
        return bias.clone()
    window = _array_of(bias.nbytes).from_address(address := bias.data_ptr())
    return address, window, window.raw


def _values_if_changed(bias: Tensor, copy: Any) -> Tensor | None:
    if type(copy) is not tuple:
        return copy
    address, window, values = copy
    # FSDP may have freed it, and then the window must not be read.
    is_in_place = not is_dynamo_compiling() and bias.data_ptr() == address and bias.nbytes == len(values)
    if is_in_place and window.raw == values:
        return None
    return torch.frombuffer(bytearray(values), dtype=bias.dtype).view(bias.shape)


def saved_operands(ctx: Any, saving: Saving, dy: Tensor | None) -> dict[str, Any]:
    operands = {"dy": dy, "statistics": ctx.statistics, **ctx.held}
    operands.update(zip(saving.saved_as, ctx.saved_tensors))  # noqa: B905 (`strict` costs 0.1 µs)
    if "x" not in operands:  # the kernels take the sizes from it
        operands["x"] = operands.get("h", dy)
    if saving.copies_bias and (values := _values_if_changed(bias := operands["bias"], ctx.bias_copy)) is not None:
        operands["bias"] = values + (bias - bias.detach()) if is_grad_enabled() else values  # in its place in the graph
    return operands


def gradients(saving: Saving, operands: Operands, needs_grad: NeedsGrad) -> Results:
    """On the backend of the forward pass, wherever its kernels can serve."""
    family, backend, options = saving.family, saving.backend, saving.options
    if not needs_grad:
        return {}
    if not is_grad_enabled() and not is_watched():
        results = backend.backward[family](options, operands, needs_grad)
        if results is not None:
            return results
    checks.call(family, options, operands)
    if is_grad_enabled() or limit_of_kernels(family, options, operands) is not None:
        return backward_by_formula(family, options, operands, needs_grad)
    if are_plain(operands):
        return launch(backend, family, options, operands, needs_grad)
    return backward_operator(backend.name, family, options, operands, needs_grad)


class Fused(torch.autograd.Function):
    """Attaches a derivative to results that the kernels have already computed. Its tensors are those that need one."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Saving, Operands, Results], *_: Tensor) -> Any:
        saving, operands, results = call
        ctx.saving = saving
        # The statistics bypass saved-tensor hooks, which may round what they store or change its dtype.
        ctx.statistics = results.get("statistics")
        ctx.held = {name: operands[name] for name in saving.held}
        if saving.copies_bias:
            ctx.bias_copy = _copy_of(operands["bias"])
        ctx.to_save = tuple(map({**results, **operands}.get, saving.kept))  # all that `save_for_backward` does
        if len(saving.returned) == 1:
            return results[saving.returned[0]]
        ctx.set_materialize_grads(False)
        return tuple(map(results.get, saving.returned))

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *others: Tensor | None) -> Any:
        saving = ctx.saving
        operands = saved_operands(ctx, saving, dy)
        if others:
            operands.update(zip(saving.incoming, others, strict=True))
        if dy is not None:
            results = gradients(saving, operands, saving.computed)
            results["dy"] = dy
        else:
            results = {} if operands["dh"] is None else through_sum(operands, saving.computed, operands["dh"])
        if not is_dynamo_compiling() and not is_graph_retained():
            ctx.statistics = None
        return None, *map(results.get, saving.sources)


attach_derivative = internals.direct_apply(Fused)
