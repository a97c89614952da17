"""Running the example before and after `accelerate`, for its outputs, its gradients and what served each norm."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from normkit.acceleration.interception import interceptor_of
from normkit.acceleration.outcomes import Outcome
from normkit.analysis.checking import compare_outputs, difference_between, outputs_of, require_explained
from normkit.analysis.watcher import watching_modules
from normkit.internals import InstanceNormBase, is_any_autocast_enabled
from normkit.state import Example, tensors_in, untouched

# One value that rounding moves across a ReLU's threshold changes a small model's gradient by a percent.
_GRADIENT_FLOOR = 0.03


def _make_gradient_contiguous(module: nn.Module, args: object, output: object) -> None:
    """torch's InstanceNorm misreads a gradient of another layout, so it would be no measure for ours."""
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())


def _gradients_of(model: nn.Module, example: Example) -> list[Tensor]:
    """As one vector, since some are zero but for rounding. Nothing if the model cannot be differentiated."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Weights and biases of one axis lie at every depth, and take no memory to speak of.
    chosen = [parameter for parameter in trained if parameter.dim() <= 1] or trained
    generator = torch.Generator().manual_seed(0)
    # DistributedDataParallel would wait for a backward pass that fills `.grad`.
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    with untouched(model), torch.enable_grad():
        outputs = [t for t in tensors_in(example.run(inner)) if t.requires_grad and t.is_floating_point()]
        if not outputs or not chosen or outputs[0].is_meta:
            return []
        directions = [torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in outputs]
        gradients = torch.autograd.grad(outputs, chosen, directions, materialize_grads=True)
    return [torch.cat([gradient.detach().flatten().cpu() for gradient in gradients])]


class Trial:
    """Made before the model changes."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        self._model, self._example = model, example
        self._outputs = outputs_of(model, example)
        self._runs: dict[str, list[tuple[nn.Module, Outcome]]] = {}
        self._gradients: list[Tensor] | None = None
        # A model may be meant for inference only, or checkpoint in a way that forbids `torch.autograd.grad`.
        instance_norms = [module for module in model.modules() if isinstance(module, InstanceNormBase)]
        with contextlib.suppress(RuntimeError), watching_modules(instance_norms, after=_make_gradient_contiguous):
            self._gradients = _gradients_of(model, example)

    @contextlib.contextmanager
    def _noting(self, run: str) -> Iterator[None]:
        interceptors = [*filter(None, map(interceptor_of, self._model.modules()))]
        for interceptor in interceptors:
            interceptor.outcomes = self._runs.setdefault(run, [])
        try:
            yield
        finally:
            for interceptor in interceptors:
                interceptor.outcomes = None

    def repeat(self, touched: Iterable[nn.Module]) -> list[str]:
        """Raises if the results have changed. Gives the notes for the report."""
        model, example = self._model, self._example
        with self._noting("without gradients"):
            outputs = outputs_of(model, example)
        notes = [compare_outputs(model, example, self._outputs, outputs, touched)]
        if self._gradients is None:
            return [*notes, "The example could not be differentiated."]
        with self._noting("with gradients"):
            gradients = _gradients_of(model, example)
        if not self._gradients:
            return notes
        difference = difference_between(self._gradients, gradients)
        # In half precision torch's own sums over the batch are too far off to judge by.
        if not is_any_autocast_enabled() and all(parameter.itemsize > 2 for parameter in model.parameters()):
            require_explained("gradient", difference, _GRADIENT_FLOOR, lambda: _gradients_of(model, example), touched)
        return [*notes, f"The gradient differs by {difference:.1e}."]

    def outcome(self, norm: nn.Module) -> Outcome | None:
        """A norm counts as on the kernels if every one of its calls was. None if there was no call."""
        calls = {run: {each: None for module, each in noted if module is norm} for run, noted in self._runs.items()}
        if not any(calls.values()):
            return None
        texts = {run: "; ".join(each.detail for each in found) or "not called" for run, found in calls.items()}
        is_alike = len(set(texts.values())) == 1
        detail = next(iter(texts.values())) if is_alike else "\n".join(f"{run}: {text}" for run, text in texts.items())
        return Outcome(all(each.is_on_kernels for found in calls.values() for each in found), detail)
