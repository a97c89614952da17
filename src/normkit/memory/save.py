"""`save_memory`, and its check on an example."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normkit import fallback
from normkit.backends.tensors import has_own_dispatch
from normkit.errors import ArgumentError, RewriteError
from normkit.internals import is_compiled_in_place
from normkit.memory.hooks import add_hooks, remove_hooks
from normkit.memory.peak import peak_bytes
from normkit.state import Example, Snapshot, require_module, tensors_in, untouched, unwrapped
from normkit.table import Table, Tabular

# A tensor that is wrongly rebuilt moves a gradient by about its size. On a GPU one that is off by a rounding can put an
# element on the other side of a ReLU's kink, which moves it by much more than a rounding.
_TOLERANCE = 1e-2


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport(Tabular):
    """What `save_memory` measured on the example. Without an example, each field is None.

    Attributes:
        peak_before: The peak of one forward and backward pass, in bytes.
        peak_after: The same, with memory saved.
        gradient_difference: The largest change of any parameter's gradient, as a share of that gradient's norm.
        skip_reason: Why the model saves no memory, if this release of torch lacks something that it takes.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.BatchNorm2d(8))
        >>> report = normkit.save_memory(model, (torch.randn(2, 3, 8, 8),))
        >>> saved_bytes = report.peak_before - report.peak_after
    """

    peak_before: int | None = None
    peak_after: int | None = None
    gradient_difference: float | None = None
    skip_reason: str | None = None

    def table(self) -> Table:
        if self.skip_reason is not None:
            return Table([], [], f"The model was left as it was, since {self.skip_reason}.")
        if not self.peak_before or self.peak_after is None:
            return Table([], [], "The model saves memory from now on. Give example inputs to measure how much.")
        peaks = [f"{peak / 2**20:.1f} MiB" for peak in (self.peak_before, self.peak_after)]
        difference = self.gradient_difference
        verdict = f"differ by {difference:.1e} of their size" if difference else "are the same to the bit"
        row = ["forward and backward", *peaks, f"{self.peak_after / self.peak_before - 1:+.0%}"]
        return Table(["peak memory", "before", "after", "change"], [row], f"The gradients on the example {verdict}.")

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for `json.dumps`."""
        return dataclasses.asdict(self)


def save_memory(
    model: nn.Module, example_inputs: Any = None, *, kwargs: Mapping[str, Any] | None = None
) -> MemoryReport:
    """Train in less memory: the outputs of norms and activations are rebuilt in backward, and not kept until then.

    The model changes in place, and keeps its outputs, gradients, statistics and state dict. `restore` undoes it.

    Args:
        model: Any module, on any device.
        example_inputs: A tuple of arguments for the model. With it, the gradients before and after are compared, and
            the peak of memory is measured. If they differ, the model is left as it was, with a `RewriteError`.
        kwargs: The example's keyword arguments.

    Example:
        >>> layers = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.SiLU(), torch.nn.Conv2d(16, 4, 3)
        >>> report = normkit.save_memory(torch.nn.Sequential(*layers), (torch.randn(8, 3, 32, 32),))
    """
    require_module(model)
    if (cause := fallback.why_off("save_memory")) is not None:
        return MemoryReport(skip_reason=cause)
    if is_compiled_in_place(model) or hasattr(model, "_orig_mod"):
        raise ArgumentError(
            'save_memory does nothing in a compiled model; compile it with backend="normkit" and '
            'options={"save_memory": True}'
        )
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("a scripted model does not run in Python; give save_memory the model that it was made from")
    if example_inputs is None and kwargs is None:
        add_hooks(model)
        return MemoryReport()

    snapshot = Snapshot(model)
    try:
        return _checked(model, Example.of(example_inputs, kwargs))
    except BaseException:
        snapshot.restore()
        raise


def _checked(model: nn.Module, example: Example) -> MemoryReport:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ArgumentError("the model has no parameter to train, so there is no gradient to check; give no example")
    if any(map(has_own_dispatch, parameters)):
        raise ArgumentError("sharded gradients cannot be checked; give the example before sharding the model, or none")

    def gradients() -> list[Tensor | None]:
        with torch.inference_mode(False), untouched(model), torch.enable_grad():
            return [found if found is None else found.cpu() for found in _gradients(model, example, parameters)]

    def peak() -> int:
        """Of a second run, since the first may have compiled kernels or tried out algorithms."""
        with torch.inference_mode(False), untouched(model), torch.enable_grad():
            return peak_bytes(lambda: _gradients(model, example, parameters), parameters[0].device)

    remove_hooks(model)
    before, peak_before = gradients(), peak()
    if all(gradient is None for gradient in before):
        raise ArgumentError("no parameter has a gradient on the example, so there is nothing to check")
    noise = _difference(before, gradients())  # some operators never repeat exactly
    add_hooks(model)
    difference = _difference(before, gradients())
    if difference > max(_TOLERANCE, 10 * noise):
        raise RewriteError(
            f"saving memory changed a gradient by {difference:.1e} of its size, so the model was left as it was; "
            "does it change a tensor through a pointer, where torch cannot see?"
        )
    return MemoryReport(peak_before, peak(), difference)


def _gradients(model: nn.Module, example: Example, parameters: list[nn.Parameter]) -> list[Tensor | None]:
    def loss() -> Any:
        outputs = [tensor for tensor in tensors_in(example.run(model)) if tensor.requires_grad]
        if not outputs:
            raise ArgumentError("no output of the model has a gradient on the example, so there is nothing to check")
        # A plain sum would have no gradient behind a norm.
        return sum((output * torch.randn_like(output)).real.sum() for output in outputs)

    try:  # this runs none of the hooks with which an optimizer may step during backward
        return list(torch.autograd.grad(loss(), parameters, allow_unused=True))
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        loss().backward()
        return [parameter.grad for parameter in parameters]


def _difference(first: list[Tensor | None], second: list[Tensor | None]) -> float:
    """A gradient that is zero but for rounding, as of a bias before a norm, is measured against the others."""
    sizes, gaps = [], []
    for old, new in zip(first, second, strict=True):
        if old is None or new is None:
            if old is not new:
                return torch.inf
            continue
        old, new = old.to_dense(), new.to_dense()
        if not torch.equal(old.isfinite(), new.isfinite()):
            return torch.inf
        sizes.append(float(old.abs().double().nan_to_num(0, 0, 0).norm()))
        gaps.append(float((old - new).abs().double().nan_to_num(0, 0, 0).norm()))
    floor = max(1e-3 * max(sizes, default=0.0), 1e-300)
    return max((gap / max(size, floor) for gap, size in zip(gaps, sizes, strict=True)), default=0.0)
