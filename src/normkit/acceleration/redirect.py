"""Running a norm's own code, with only its calls of torch's norm functions sent to normkit.

This is exact for any code, and so serves whatever no plan does. It fuses nothing.
"""

from torch import Tensor, nn

from normkit.acceleration.torch_calls import Attempt, attempt, of_call
from normkit.analysis.watcher import NormCall, Watcher
from normkit.backends.tensors import has_own_dispatch
from normkit.spec.operands import PLAIN_TYPES


class Redirect(Watcher):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__(norm._buffers.get("num_batches_tracked"))
        self.norm = norm
        self.calls: list[tuple[str, str | None]] = []  # the method of each, and why no kernel served it

    def on_norm(self, call: NormCall) -> None:
        if call.run is None:  # otherwise a block has taken it
            call.run = self._run

    def _run(self, call: NormCall) -> Tensor:
        x, *others = (value for value in call.arguments.values() if isinstance(value, Tensor))
        result: Attempt = None, "its tensors are of a class that computes norms itself"
        if not has_own_dispatch(x) and all(type(tensor) in PLAIN_TYPES for tensor in others):
            plain = x if type(x) is Tensor else x.as_subclass(Tensor)
            result = attempt(self.norm, call.method, of_call, None, plain, self.norm, call)
        y, reason = result
        self.calls.append((call.method, reason))
        return call.by_torch() if y is None else y
