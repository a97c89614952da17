"""One network with Batch Norm, and its conversion to each of the methods."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import normkit
from normkit.analysis.recognize import find_norms
from normkit.errors import ArgumentError, RewriteError
from normkit.lab.compare.data import Data
from normkit.rewrites.convert import ensure_bias, remove, why_not_convertible
from normkit.state import LINEAR_LAYERS

Model = nn.Module | Callable[[], nn.Module] | None


def small_network(data: Data) -> nn.Module:
    """Six convolutions. Two of them halve the image, while it is at least 8 wide."""
    layers: list[nn.Module] = []
    width, side = data.train_images.shape[1], min(data.train_images.shape[2:])
    for index, outputs in enumerate((16, 32, 32, 64, 64, 64)):
        stride = 2 if index in (1, 3) and side >= 8 else 1
        convolution = nn.Conv2d(width, outputs, 3, stride, padding=1, bias=False)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, normkit.BatchNorm2d(outputs), nn.ReLU()]
        width, side = outputs, side // stride
    return normkit.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, data.classes))


def fresh(model: Model, data: Data) -> nn.Module:
    if model is None:
        return small_network(data)
    if not isinstance(model, nn.Module):
        return copy.deepcopy(model())  # it may give the same object each time
    network = copy.deepcopy(model)
    for module in network.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return network


def linear_layers(network: nn.Module) -> list[Any]:
    """Convolutions too. The last is taken for the classifier."""
    return [module for module in network.modules() if isinstance(module, LINEAR_LAYERS)]


def _without_norms(network: nn.Module, hidden: list[Any]) -> None:
    for found in list(find_norms(network)):
        if found.norm is not None and found.norm.method == "batch":
            remove(found.module, found.norm)
    for layer in hidden:
        ensure_bias(layer)  # in place of the norm's


def _swap_all(network: nn.Module, names: set[str], method: str, data: Data) -> None:
    """A Batch Norm that stayed would be trained under another method's name."""
    example = (data.train_images[:2].clone(),)
    for entry in normkit.swap(network, "batch", method, groups=8, ghost_size=8, example_inputs=example).entries:
        if entry.layer in names and not entry.changed:
            raise RewriteError(f"the norm {entry.layer!r} cannot be swapped: {entry.detail}")


def build(model: Model, data: Data, method: str, init_scale: float) -> nn.Module:
    network = fresh(model, data).train()
    norms = [found for found in find_norms(network) if found.norm is not None and found.norm.method == "batch"]
    if not norms:
        raise ArgumentError("the model has no BatchNorm layer; build it with BatchNorm where the methods should go")
    for found in norms:
        if (obstacle := why_not_convertible(found)) is not None:
            raise ArgumentError(f"cannot replace the norm {found.name!r}: {obstacle}")

    *hidden, _classifier = linear_layers(network)
    with torch.no_grad():
        for layer in hidden:
            layer.weight.mul_(init_scale)
    if method in ("none", "weight", "normalizer-free"):
        _without_norms(network, hidden)
    elif method != "batch":
        _swap_all(network, {found.name for found in norms}, method, data)
    if method == "weight":
        for layer in hidden:
            normkit.weight_norm(layer)
    if method == "normalizer-free":
        for index, layer in enumerate(hidden):
            normkit.weight_standardization(layer, scaled=True, gamma="relu" if index else 1.0)
    if model is not None:
        normkit.accelerate(network)
    return network


def initialize_on_data(network: nn.Module, data: Data, method: str, init_scale: float) -> bool:
    """False if the activations overflow or vanish on the way."""
    if method == "weight":
        try:
            normkit.init_weight_norm(network, (data.train_images[: data.bulk_size],), scale=init_scale)
        except ArgumentError:
            return False
    return True


def obstacle_to_running(model: Model, data: Data, method: str, batch_size: int) -> str | None:
    """Tries one batch, so that a method that does not suit the model is known before any training is spent."""
    try:
        network = build(model, data, method, 1.0)
    except RewriteError as error:
        return f"the method {method!r} cannot run in this model: {error}"
    if method == "weight" and len(linear_layers(network)) < 2:
        return "the method 'weight' cannot run in this model: it has no linear or convolution layer but the classifier"
    try:
        with torch.no_grad():
            network(data.train_images[:batch_size].clone())
    except ValueError as error:
        return f"the method {method!r} cannot run in this model at batch size {batch_size}: {error}"
    return None
