"""Watching the functions of torch that a forward pass calls between and inside its modules."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.analysis.watcher import NormCall, Watcher
from normkit.diagnosis.observation.attention import PRODUCTS, AttentionWatch
from normkit.diagnosis.observation.nonfinite import extremes
from normkit.diagnosis.observation.norm_input import nonzero_median
from normkit.diagnosis.observation.recorder import Call, Recorder, is_measurable, unseen
from normkit.diagnosis.observation.records import Dropout, NormVisit
from normkit.internals import is_transformed, unwatched
from normkit.recomputation import is_recomputing
from normkit.state import tensors_in

_DROPOUTS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d  # alpha dropout keeps the variance
_LARGEST_EPS = 0.01  # that is taken for one, among the numbers that a norm adds
_DIFFERENTIATIONS = torch.autograd.grad, torch.autograd.backward, Tensor.backward
_FOLLOW_THE_FIRST = {*PRODUCTS, "scaled_dot_product_attention", "multi_head_attention_forward"}  # which is the query
_SUMS = {"add", "add_", "__add__", "__iadd__", "__radd__", "addcmul"}


class FunctionWatch(Watcher):
    def __init__(self, recorder: Recorder, flips_dropout: bool = False) -> None:
        super().__init__()
        self._recorder, self._flips_dropout = recorder, flips_dropout
        self._lineages, self._attention = recorder.lineages, AttentionWatch()

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        call = self._recorder.current_call
        if call is None or is_transformed() or is_recomputing():
            return function(*args, **kwargs)
        if function in _DIFFERENTIATIONS:  # the step's own backward pass is still to come
            return function(*args, **kwargs | {"retain_graph": True})
        if function in _DROPOUTS:  # which pass all but their input on by name
            return self._drop(call, function, {"input": args[0], **kwargs})

        result = function(*args, **kwargs)
        self.see(call, function, args, kwargs, result)
        return result

    def see(self, call: Call, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        results = args[:1] if function is Tensor.__setitem__ else result if type(result) in (tuple, list) else [result]
        if results and isinstance(results[0], Tensor):
            with unwatched():
                self._see_results(call, function, args, kwargs, results)

    def _see_results(self, call: Call, function: Any, args: Any, kwargs: Any, results: Any) -> None:
        name, operands, first = getattr(function, "__name__", ""), tensors_in((args, kwargs)), results[0]
        examination, nonfinite = self._recorder.examination, self._recorder.nonfinite
        followed = [operand for operand in operands if self._lineages.of(operand) is not None]
        main = followed[:1] if name in _FOLLOW_THE_FIRST else self._lineages.main_operands(followed)
        examination.has_residuals |= name in _SUMS and len(main) > 1
        for result in results:
            if isinstance(result, Tensor):
                self._lineages.pass_on(main, result)
        if not is_measurable(first) or first.is_meta:
            return
        with unseen(first):
            if name in _FOLLOW_THE_FIRST or name == "softmax":
                nonfinite.see(call.name, "inside", first)  # logits that overflow are NaN after the softmax
            if attention := self._attention.see(self._recorder.current_block, function, args, kwargs, operands, first):
                examination.attentions.append(attention)
            if followed and first.dtype is torch.float16:
                self._see_float16(call, first)
            if followed and name in _SUMS and call.visit is not None and call.visit.found.norm is None:
                _see_eps(call.visit, followed[0], args)

    def _see_float16(self, call: Call, y: Tensor) -> None:
        low, high = extremes(y)
        if high < torch.finfo(y.dtype).max:  # masks hold the limit itself, and negative values near it
            self._recorder.see_float16(call.name, high)
        if call.is_norm:  # squares that overflow leave its output finite, and zero
            self._recorder.nonfinite.see(call.name, "inside", y)
            self._recorder.nonfinite.settle(math.isfinite(low) and math.isfinite(high))

    def on_norm(self, call: NormCall) -> None:
        visit = getattr(self._recorder.current_call, "visit", None)
        if visit is None or is_transformed() or is_recomputing():
            return
        visit.is_held_by_call = call.method == "batch" and not call.uses_input
        x, norm = call.arguments["input"], visit.found.norm
        visit.called = {name: call.arguments.get(name) for name in ("eps", "momentum")} | {"method": call.method}
        if is_measurable(x) and (norm is None or norm.tail is None):
            with unseen(x):
                self._recorder.measure(visit, x, call.mask)

    def _drop(self, call: Call, function: Any, arguments: dict[str, Any]) -> Tensor:
        x, rate, is_active = arguments["input"], arguments["p"], arguments["training"]
        y = function(**arguments | {"training": is_active != self._flips_dropout})
        if (lineage := self._lineages.of(x)) is not None and rate > 0:
            is_module = getattr(call.module, "p", None) == rate and not call.module._modules
            y = y.view_as(y) if y is x and not arguments["inplace"] else y  # x may be read elsewhere, without dropout
            dropouts = *lineage.dropouts, Dropout(call.name, is_module, rate, is_active)
            self._lineages.set(y, lineage._replace(dropouts=dropouts))
        return y


def _see_eps(visit: NormVisit, spread: Tensor, summands: Any) -> None:
    """In an unknown formula, eps may be added to the variance or to its root."""
    small = [number for number in summands if type(number) is float and 0 < number <= _LARGEST_EPS]
    if small and visit.added_to_eps is None:
        visit.called["eps"], visit.added_to_eps = small[0], nonzero_median(spread)
