"""Telling networks apart, so that only the same network's runs are resumed."""

import contextlib
import hashlib
import random
import re
import uuid

import numpy as np
import torch
from torch import Tensor, nn

from normkit.lab.compare.data import Data
from normkit.lab.compare.networks import Model, fresh
from normkit.state import same_randomness, tensors_in

_PROBED_IMAGES = 8


def describe_network(model: Model, data: Data) -> dict[str, str]:
    """The entries that stand for the network in an experiment's description."""
    if model is None:
        return {"network": "six convolutions"}
    torch.manual_seed(0)
    network = fresh(model, data).cpu()
    structure = re.sub(r" at 0x\w+", "", repr(network)).encode()
    weights = b"".join(p.detach().float().numpy().round(3).tobytes() for p in network.parameters())
    return {
        "network": f"{type(network).__name__} {_digest(structure + weights)}",
        "function": _digest(repr([_own_numbers(network), _behaviour(model, data)]).encode()),
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _own_numbers(network: nn.Module) -> list[tuple[str, str, float]]:
    """Settings of the user's own modules, such as the length of a warm-up, may act only late in training."""
    return sorted(
        (path, name, value)
        for path, module in network.named_modules()
        if type(module).__module__.split(".")[0] not in ("torch", "normkit")
        for name, value in vars(module).items()
        if isinstance(value, (int, float)) and not name.startswith("_")
    )


def _behaviour(model: Model, data: Data) -> list[str]:
    """What the network computes, rounded so that the order of a sum, and thus the thread count, does not show."""
    for dtype, digits in ((torch.float64, 6), (torch.float32, 3)):  # some code insists on float32
        with contextlib.suppress(Exception):  # the user's own model may raise anything
            return [f"{value:.{digits}g}" for value in _probe(model, data, dtype)]
    return [uuid.uuid4().hex]  # what cannot be probed is never resumed


def _probe(model: Model, data: Data, dtype: torch.dtype) -> list[float]:
    """Outputs in both modes, and gradients: as initialized, and then with the parameters and the input disturbed.

    The second round shows branches that start at zero, and clamps that ordinary values do not reach.
    """
    torch.manual_seed(0)
    network, generator = fresh(model, data).to("cpu", dtype), torch.Generator().manual_seed(0)
    images = data.train_images[torch.arange(_PROBED_IMAGES) % len(data.train_images)].to(dtype)

    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, dtype=dtype) - 0.5

    def projection(tensors: list[Tensor]) -> Tensor:
        return sum(((tensor * noise(tensor)).sum() for tensor in tensors), torch.zeros((), dtype=dtype))

    values = []
    with same_randomness(network), torch.enable_grad():
        random.seed(0)
        np.random.seed(0)
        for magnitude in (1, 10):
            network.zero_grad()
            output = projection(tensors_in(network.train()(images * magnitude)))
            if output.requires_grad:
                output.backward()
            with torch.no_grad():
                gradient = projection([p.grad for p in network.parameters() if p.grad is not None])
                values += [output, gradient, projection(tensors_in(network.eval()(images * magnitude)))]
                for parameter in filter(Tensor.is_floating_point, network.parameters()):
                    # Within its own spread, or else a deep network would overflow.
                    parameter.add_(noise(parameter) * (parameter.std(correction=0) or 1))
    return [value.item() for value in values]
