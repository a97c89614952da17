"""Giving a model stand-ins for its tensors, for the length of an `untouched` block."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def lend(model: nn.Module, state: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    """Puts new leaves in the place of the parameters, and the tensors of `state` in theirs. Gives each one's stand-in.

    The leaves take the gradients, so the real parameters and their hooks see nothing of the step. Those that train are
    copies, which take the memory that their gradients would.
    """
    stand_ins: dict[Tensor, Tensor] = {}
    for prefix, module in model.named_modules():
        tables: tuple[Any, Any] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in table.items():
                given = state.get(f"{prefix}.{name}".lstrip("."))
                # A quantized or sharded parameter is more than its values.
                if tensor is None or (given is None and type(tensor) is not nn.Parameter):
                    continue
                if tensor not in stand_ins:
                    is_copied = given is not None or tensor.requires_grad or tensor.is_inference()
                    values = (tensor if given is None else given).detach().to(tensor, copy=is_copied)
                    stand_ins[tensor] = nn.Parameter(values, tensor.requires_grad) if table is tables[0] else values
                    vars(stand_ins[tensor]).update(vars(tensor))
                table[name] = stand_ins[tensor]
    return stand_ins
