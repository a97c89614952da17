"""One training run."""

import math
import statistics
import time

import torch
import torch.nn.functional as F

import normkit
from normkit.lab.compare.data import Data
from normkit.lab.compare.networks import Model, build, initialize_on_data, linear_layers
from normkit.lab.compare.results import REFERENCE_BATCH, Run, Setting
from normkit.lab.memory import activation_bytes
from normkit.state import untouched


def train(model: Model, data: Data, setting: Setting, seed: int, epochs: int, device: torch.device) -> Run:
    """SGD with momentum 0.9. The learning rate is scaled with the batch, warms up briefly and falls along a cosine."""
    torch.manual_seed(seed)
    images, labels, size = data.train_images, data.train_labels, setting.batch_size
    network = build(model, data, setting.method, setting.init_scale)
    if not initialize_on_data(network, data, setting.method, setting.init_scale):
        return Run(*setting, seed, None, 0.0, 0)
    network.to(device)
    with untouched(network):
        memory = activation_bytes(network, lambda: network(images[:size].to(device, copy=True)))

    optimizer = torch.optim.SGD(network.parameters(), lr=0.0, momentum=0.9, weight_decay=1e-4, fused=True)
    classifier = linear_layers(network)[-1]
    weights = [p for p in network.parameters() if p is not classifier.weight and p.dim() > 1]
    clipped = weights if setting.method == "normalizer-free" else []
    shuffler, per_epoch = torch.Generator().manual_seed(seed), len(labels) // size
    orders = (torch.randperm(len(labels), generator=shuffler)[: per_epoch * size] for _ in range(epochs))
    batches = (batch for order in orders for batch in order.view(-1, size))
    times, diverged = [], False
    for step, batch in enumerate(batches):
        done, start = (step + 0.5) / (epochs * per_epoch), time.perf_counter()
        schedule = min(1, done / 0.05) * (1 + math.cos(math.pi * done)) / 2
        optimizer.param_groups[0]["lr"] = setting.learning_rate * size / REFERENCE_BATCH * schedule
        optimizer.zero_grad()
        loss = F.cross_entropy(network(images[batch].to(device)), labels[batch].to(device))
        loss.backward()
        normkit.clip_grad_adaptive_(clipped, clipping=0.16 * REFERENCE_BATCH / size)
        optimizer.step()
        diverged = not math.isfinite(loss.item())
        times.append(time.perf_counter() - start)
        if diverged:
            break

    error = None
    if not diverged:
        with torch.no_grad():
            parts = data.test_images.split(data.bulk_size)
            scores = torch.cat([network.eval()(part.to(device)).cpu() for part in parts])
        if scores.isfinite().all():
            error = float((scores.argmax(1) != data.test_labels).double().mean())
    return Run(*setting, seed, error, statistics.median(times), memory)
