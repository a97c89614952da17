"""Weight Norm and its data-dependent initialization. Salimans and Kingma, 2016."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit import internals
from normkit.errors import ArgumentError
from normkit.ops.select import prefers_torchs_operators
from normkit.reference.moments import centre, widened
from normkit.spec import checks
from normkit.state import LINEAR_LAYERS, Example, require_module, scratch_buffers
from normkit.weights.parametrization import Units, attach, rename, weight_of

Module = TypeVar("Module", bound=nn.Module)


def _directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row at unit length, and its length. A zero row stays zero, with finite derivatives of every order."""
    rows = widened(rows)
    peak = rows.detach().abs().amax(1, keepdim=True)
    is_zero = peak == 0
    rows = rows / torch.where(is_zero, 1.0, peak)  # so that no square overflows or vanishes
    length = torch.where(is_zero, 1.0, rows.square().sum(1, keepdim=True)).sqrt()
    return rows / length, length * peak


class _Fused(torch.autograd.Function):
    """torch's operator for the first or the last axis, with a zero row mended and higher derivatives made right."""

    @staticmethod
    def forward(ctx: Any, g: Tensor, v: Tensor, dim: int) -> Tensor:
        weight, lengths = internals.fused_weight_norm()[0](v, g, dim)
        ctx.dim, ctx.is_zero = dim, lengths == 0
        ctx.save_for_backward(g, v, lengths)
        return weight.masked_fill_(ctx.is_zero, 0)

    @staticmethod
    def backward(ctx: Any, dw: Tensor) -> Any:
        g, v, lengths = ctx.saved_tensors
        if torch.is_grad_enabled() or not internals.has_storage(dw):
            differentiate = torch.func.vjp(WeightNorm(ctx.dim, Units(0)).by_formula, g, v)[1]
            return *differentiate(dw), None
        lengths = lengths.masked_fill(ctx.is_zero, 1)
        dv, dg = internals.fused_weight_norm()[1](dw.contiguous(), v, g, lengths, ctx.dim)
        return dg, dv, None


class WeightNorm(nn.Module):
    """w = g·v/‖v‖, for each slice along `dim`, each output unit of a transposed convolution, or the whole weight."""

    def __init__(self, dim: int | None, units: Units) -> None:
        super().__init__()
        self.dim, self.units = dim, units

    def _rows(self, v: Tensor) -> Tensor:
        return v.reshape(1, -1) if self.dim is None else self.units.rows(v.movedim(self.dim, 0))

    def forward(self, g: Tensor, v: Tensor) -> Tensor:
        if not prefers_torchs_operators(v) or v.numel() == 0:
            return self.by_formula(g, v)
        is_outer = self.dim in (0, v.dim() - 1) and not self.units.transposed_groups
        if is_outer and g.dtype == v.dtype != torch.float16 and all(internals.fused_weight_norm()):  # as torch chooses
            return _Fused.apply(g.contiguous(), v.contiguous(), self.dim)
        groups = self.units.transposed_groups
        grouped, kept = (v.unflatten(0, (groups, -1)), (0, 2)) if groups else (v[None], (0, 1 + (self.dim or 0)))
        axes = [axis for axis in range(grouped.dim()) if self.dim is None or axis not in kept] or [0]
        squares = widened(grouped).square().sum(axes, keepdim=True)
        factors = g.reshape(squares.shape) * squares.masked_fill(squares == 0, 1).rsqrt()
        return (grouped * factors).reshape(v.shape).to(v.dtype)

    def by_formula(self, g: Tensor, v: Tensor) -> Tensor:
        rows = _directions(self._rows(v))[0] * g.reshape(-1, 1)
        return self.units.weight(rows, v.movedim(self.dim or 0, 0)).movedim(0, self.dim or 0)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        axis = 1 if self.units.transposed_groups else self.dim
        shape = [] if axis is None else [-1 if dim == axis else 1 for dim in range(weight.dim())]
        return _directions(self._rows(weight))[1].reshape(shape).to(weight.dtype), weight


def _convert(norm: WeightNorm, state: dict[str, Any], old: str, new: str) -> None:
    keys = new + "original0", new + "original1"
    rename(state, {old + "_g": keys[0], old + "_v": keys[1]})
    if norm.units.transposed_groups and all(key in state for key in keys):
        g, v = state[keys[0]], state[keys[1]]
        if g.shape != (1, v.shape[1] * norm.units.transposed_groups, *[1] * (v.dim() - 2)):
            # torch normalizes along an axis, by default that of the inputs. This is the same weight, by output units.
            dim = next((dim for dim, size in enumerate(g.shape) if size > 1), None)
            state[keys[0]], state[keys[1]] = norm.right_inverse(WeightNorm(dim, Units(0))(g, v))


def weight_norm(module: Module, name: str = "weight", dim: int | Literal["output"] | None = "output") -> Module:
    """Reparametrize a weight as g·v/‖v‖, which leaves the module's output unchanged. Salimans and Kingma, 2016.

    It replaces `torch.nn.utils.parametrizations.weight_norm`.

    Args:
        module: The layer. It is changed in place, and returned.
        name: The name of the weight.
        dim: "output" gives each output unit its own g, in a transposed convolution too. As in torch, an integer gives
            one to each slice along that axis, and None one to the whole weight.

    Example:
        >>> convolution = normkit.weight_norm(torch.nn.Conv1d(4, 8, 3))
        >>> y = convolution(torch.randn(2, 4, 50))
    """
    weight = weight_of(module, name)
    if parametrize.is_parametrized(module, name):
        raise ArgumentError(f"weight_norm splits {name} in two, so it must be its first parametrization")
    if dim == "output":
        norm = WeightNorm(0, Units.of(module, name))
    elif dim is None or dim == -1:  # torch reads -1 as None
        norm = WeightNorm(None, Units(0))
    elif isinstance(dim, int) and -weight.dim() <= dim < weight.dim():
        norm = WeightNorm(dim % weight.dim(), Units(0))
    else:
        raise ArgumentError(f"dim={dim!r} is no dimension of {name}, which has shape {tuple(weight.shape)}")
    attach(module, name, norm, _convert)
    return module


def _is_weight_normed(module: nn.Module) -> bool:
    is_layer = isinstance(module, LINEAR_LAYERS) and parametrize.is_parametrized(module, "weight")
    return is_layer and [type(p).__name__.lstrip("_") for p in module.parametrizations.weight] == ["WeightNorm"]  # type: ignore[union-attr]


def _initialize(name: str, layer: Any, scale: float, args: Any, kwargs: Any) -> None:
    chain = layer.parametrizations.weight
    norm, g, v = chain[0], chain.original0, chain.original1
    g.fill_(1)
    v.normal_(0, 0.05)
    if layer.bias is not None:
        layer.bias.zero_()
    torch.clear_autocast_cache()  # it holds copies of the parameters as they were
    output, is_dense = layer.forward(*args, **kwargs), isinstance(layer, nn.Linear)
    units = output.movedim(-1 if is_dense else -1 - len(layer.kernel_size), 0)
    _, (count, mean, variance) = centre(units.reshape(units.shape[0], -1), [1])
    if count[0] < 2 or not variance.isfinite().all():
        raise ArgumentError(
            f"layer {name!r} needs at least two finite values for each unit; its output is {tuple(output.shape)}"
        )
    factors = scale * torch.rsqrt(variance + (1e-10 if is_dense else 1e-8))
    weight = Units.of(layer).scaled(layer.weight, factors)
    g.copy_(norm.right_inverse(weight)[0])
    v.copy_(norm(norm.right_inverse(v)[0], weight))  # the new direction, at the length drawn
    if layer.bias is not None:
        layer.bias.copy_((-factors * mean).flatten())
    if not all(parameter.isfinite().all() for parameter in layer.parameters()):
        raise ArgumentError(f"the output of layer {name!r} varies too little on this batch to be scaled in {g.dtype}")
    torch.clear_autocast_cache()


@torch.no_grad()
def init_weight_norm(
    model: nn.Module, batch: Any, *, kwargs: Mapping[str, Any] | None = None, scale: float = 1.0
) -> list[str]:
    """Initialize the weight-normed layers so that on `batch` each unit has mean 0 and standard deviation `scale`.

    Their weights are drawn afresh in the order in which they run, each layer fed by the ones already done.

    Args:
        model: A model with `weight_norm` on some of its linear layers or convolutions.
        batch: Real input: a tensor, or a tuple of arguments.
        kwargs: The model's keyword arguments.
        scale: The standard deviation to reach.

    Returns:
        The names of the layers that it initialized.

    Example:
        >>> model = torch.nn.Sequential(normkit.weight_norm(torch.nn.Linear(8, 4)), torch.nn.ReLU())
        >>> normkit.init_weight_norm(model, torch.randn(32, 8))
        ['0']
    """
    require_module(model)
    checks.number("scale", scale)
    layers = {name: module for name, module in model.named_modules() if _is_weight_normed(module)}
    if not layers:
        raise ArgumentError("the model has no weight-normed linear or convolution layer; call weight_norm first")
    before = [(parameter, parameter.clone()) for layer in layers.values() for parameter in layer.parameters()]
    done: list[str] = []

    def on_first_call(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if name not in done:
            done.append(name)
            _initialize(name, layer, scale, args, kwargs)

    try:
        with scratch_buffers(model):  # which also takes the hooks off again
            for name, layer in layers.items():
                layer.register_forward_pre_hook(functools.partial(on_first_call, name), with_kwargs=True)
            Example.of(batch, kwargs).run(model)
    except BaseException:
        for parameter, values in before:
            parameter.copy_(values)
        raise
    return done
