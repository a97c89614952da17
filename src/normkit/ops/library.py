"""The kernels as torch.library operators, for compilers and dispatch modes. Plain eager calls go round these."""

import functools
import typing
from typing import Any

import torch
from torch import Tensor

from normkit.ops.autograd import gradients, save
from normkit.ops.family import Call, Family, Tensors
from normkit.ops.plans import plan_for
from normkit.ops.running import update_now

_library = torch.library.Library("normkit", "DEF")

_SCHEMA_TYPES = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
    torch.dtype | None: "ScalarType?",
}


def define(name: str, schema: str, kernel: Any, fake: Any) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")


define(
    "update_running",
    "(Tensor moments, Tensor(a!) mean, Tensor(b!) variance, Tensor(c!)? batches, Tensor(d!)? skipped,"
    " float? momentum, str backend) -> ()",
    update_now,
    lambda *_: None,
)


def register(family: Family) -> None:
    """Define `normkit::<name>` and `normkit::<name>_backward`. Both end with the fields of the family's options."""
    fields = typing.get_type_hints(family.options_type).items()
    options = "".join(f", {_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)
    define(
        family.name,
        f"(Tensor x, Tensor?[] others, str backend{options}) -> Tensor[]",
        functools.partial(_forward, family),
        functools.partial(_fake_forward, family),
    )
    define(
        f"{family.name}_backward",
        f"(Tensor dy, Tensor statistics, Tensor x, Tensor?[] others, bool[] needs, str backend{options}) -> Tensor[]",
        functools.partial(_backward, family),
        functools.partial(_fake_backward, family),
    )
    _library.impl(family.name, functools.partial(_differentiable_forward, family), "Autograd")


def _options(family: Family, fields: tuple[Any, ...]) -> Any:
    return family.options_type(*[tuple(field) if isinstance(field, list) else field for field in fields])


def _forward(family: Family, x: Tensor, others: Tensors, backend: str, *fields: Any) -> list[Tensor]:
    plan = plan_for(family, backend, _options(family, fields), (x, *others))
    return list(plan.forward(True, x, *others))


def _fake_forward(family: Family, x: Tensor, others: Tensors, backend: str, *fields: Any) -> list[Tensor]:
    return list(family.allocate(_options(family, fields), x, *others))


def _backward(
    family: Family, dy: Tensor, statistics: Tensor, x: Tensor, others: Tensors, needs: Any, backend: str, *fields: Any
) -> list[Tensor]:
    options = _options(family, fields)
    found = plan_for(family, backend, options, (x, *others)).backward(
        tuple(needs), dy, statistics.contiguous(), x, *others
    )
    return [gradient for gradient, need in zip(found, needs, strict=True) if need]


def _fake_backward(
    family: Family, dy: Tensor, statistics: Tensor, x: Tensor, others: Tensors, needs: Any, backend: str, *fields: Any
) -> list[Tensor]:
    found = family.allocate_gradients(x, *others)
    return [gradient for gradient, need in zip(found, needs, strict=True) if need]


class _Recorded(torch.autograd.Function):
    """torch.library.register_autograd would do, but that it loses the gradients of a list that holds None."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        family, backend, options, returns_sum, _ = call
        with torch._C._AutoDispatchBelowAutograd():
            outputs = getattr(torch.ops.normkit, family.name)(tensors[0], list(tensors[1:]), backend, *options)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[1 : 2 if returns_sum else None])
        save(ctx, call, tensors, outputs)
        ctx.addresses = None  # backward finds its own plan
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *others: Tensor | None) -> Any:
        return None, *gradients(ctx, dy, others[-1] if ctx.call.returns_sum else None)


def _differentiable_forward(family: Family, x: Tensor, others: Tensors, backend: str, *fields: Any) -> list[Tensor]:
    return list(_Recorded.apply(family.call(backend, _options(family, fields), (x, *others)), x, *others))
