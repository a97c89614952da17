"""Seeing the logits of attention, whether a model computes them itself or leaves that to torch."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.diagnosis.observation.records import Attention

PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "baddbmm_", "einsum"}
ONE_HOT = 0.99  # the weight of a single key

_MASKED = -9e3  # additive masks are −10⁴ or less
_FEWEST_KEYS = 3
_QUERIES = 64  # that are looked at, which keeps long sequences cheap


class AttentionWatch:
    def __init__(self) -> None:
        self._product_sizes: set[int] = set()  # since the last attention
        self._uncapped: Tensor | None = None  # one of them, as it went into a tanh

    def see(
        self, layer: str, function: Callable[..., Any], args: Any, kwargs: Any, operands: list[Tensor], result: Any
    ) -> Attention | None:
        name, logits = getattr(function, "__name__", ""), None
        if any(operand.is_nested or not operand.numel() for operand in operands):
            return None
        if name in PRODUCTS and all(operand.dim() > 2 for operand in operands[-2:]) and result.dim() > 2:
            self._product_sizes.add(result.numel())
        elif name == "tanh" and result.numel() in self._product_sizes:
            self._uncapped = operands[0]
        elif name == "softmax":
            return self._see_softmax(layer, operands[0], args[1] if len(args) > 1 else kwargs.get("dim"))
        elif function is F.scaled_dot_product_attention:
            logits = _logits(*args, **kwargs)
        elif function is F.multi_head_attention_forward:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            logits = _logits_of_layer(bound.arguments)
        return None if logits is None else _summary(layer, logits.float())

    def _see_softmax(self, layer: str, x: Tensor, dim: int | None) -> Attention | None:
        """A classifier or a router may rightly be sure. Attention is the softmax of a product of two activations."""
        sizes, uncapped = self._product_sizes, self._uncapped
        self._product_sizes, self._uncapped = set(), None
        # A sink is one more key, which no product made.
        if dim is None or x.dim() < 3 or sizes.isdisjoint({x.numel(), x.numel() - x.numel() // x.shape[dim]}):
            return None
        queries = _some_queries(x.movedim(dim, -1))
        logits = x.movedim(dim, -1)[..., queries, :].float()
        if uncapped is None or uncapped.shape != x.shape or not (is_visible := logits > _MASKED).any():
            return _summary(layer, logits)
        before = uncapped.movedim(dim, -1)[..., queries, :].float()
        cap = logits[is_visible].abs().max() / before[is_visible].abs().max().tanh()
        return _summary(layer, torch.where(is_visible, before * cap, logits), is_capped=True)


def _some_queries(x: Tensor) -> Tensor:
    count = x.shape[-2]
    return torch.linspace(0, count - 1, min(count, _QUERIES), device=x.device).round().long()


def _logits(
    query: Tensor,
    key: Tensor,
    value: Any = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With the arguments of `scaled_dot_product_attention`."""
    rows = _some_queries(query)
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    logits = query[..., rows, :].float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        logits = logits.masked_fill(torch.arange(key.shape[-2], device=key.device) > rows[:, None], -math.inf)
    if type(attn_mask) is not Tensor:  # None, or one of torch's symbolic masks
        return logits
    mask = attn_mask.expand(*attn_mask.shape[:-2], query.shape[-2], key.shape[-2])[..., rows, :]
    return logits + mask if mask.is_floating_point() else logits.masked_fill(~mask, -math.inf)


def _logits_of_layer(given: dict[str, Any]) -> Tensor:
    """With the arguments of `multi_head_attention_forward`. Its masks are left out, which only adds keys."""
    packed, bias = given["in_proj_weight"], given["in_proj_bias"]
    weights = (given["q_proj_weight"], given["k_proj_weight"]) if packed is None else packed.chunk(3)
    biases = (None, None) if bias is None else bias.float().chunk(3)
    query, key = (
        F.linear(x.float(), weight.float(), bias).unflatten(-1, (given["num_heads"], -1)).movedim(0, -2)
        for x, weight, bias in zip((given["query"], given["key"]), weights, biases, strict=False)
    )
    return _logits(query, key)


def _summary(layer: str, logits: Tensor, is_capped: bool = False) -> Attention | None:
    is_visible = logits > _MASKED
    has_choice = is_visible.sum(-1) >= _FEWEST_KEYS
    if not has_choice.any() or not logits.max() < math.inf:
        return None
    is_one_hot = logits[has_choice].softmax(-1).amax(-1) > ONE_HOT
    ranges = (logits.amax(-1) - logits.masked_fill(~is_visible, math.inf).amin(-1)).masked_fill(~has_choice, math.nan)
    widest = ranges.nanmedian(-1).values.nan_to_num(0.0).max()
    share, usual = float(is_one_hot.float().mean()), float(ranges.nanmedian())
    return Attention(layer, share, usual, float(widest), float(logits.max()), is_capped)
