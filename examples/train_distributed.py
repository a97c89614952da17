"""Data-parallel training with SyncBatchNorm, on CPUs (gloo) or GPUs (NCCL), and what the synchronization costs.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
"""

import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import normkit

NORMS, STEPS = 4, 40


def network(norm):
    layers = [nn.Conv2d(3, 32, 1)]
    for _ in range(NORMS):
        layers += [nn.Conv2d(32, 32, 3, padding=1, bias=False), norm(32), nn.ReLU()]
    return normkit.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))


def train(norm, device):
    """The task is to name an image's brightest colour. Each rank draws its own four images."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(network(norm).to(device))
    optimizer, losses, seconds = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), [], []
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        images = torch.randn(4, 3, 32, 32, device=device) + torch.randn(4, 3, 1, 1, device=device)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), images.mean((2, 3)).argmax(1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return statistics.mean(losses[-10:]), statistics.median(seconds)


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    (_, alone), (loss, together) = train(normkit.BatchNorm2d, device), train(normkit.SyncBatchNorm, device)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, final loss {loss:.3f}")
        print(f"A step takes {alone * 1e3:.1f} ms with BatchNorm2d and {together * 1e3:.1f} ms with SyncBatchNorm:")
        print(f"{(together - alone) / NORMS * 1e3:.2f} ms for each layer, forward and backward.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
