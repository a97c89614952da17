"""Trains one small residual network twice from the same seed: with torch's layers, and with normkit's.

The images are scikit-learn's handwritten digits, enlarged to 32×32, so nothing is downloaded.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import normkit

WIDTH, BATCH = 32, 64


class TorchNorm(nn.BatchNorm2d):
    """What normkit's layer does in one call, as three operators."""

    def forward(self, x, *, act, skip=None):
        y = super().forward(x)
        return getattr(F, act)(y if skip is None else y + skip)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.spatial, self.spatial_norm = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), norm(WIDTH)
        self.mixing, self.mixing_norm = nn.Conv2d(WIDTH, WIDTH, 1, bias=False), norm(WIDTH)

    def forward(self, x):
        y = self.spatial_norm(self.spatial(x), act="relu")
        return self.mixing_norm(self.mixing(y), act="relu", skip=x)


def network(norm):
    stem = nn.Conv2d(1, WIDTH, 5, padding=2)
    blocks = Block(norm), nn.AvgPool2d(2), Block(norm), nn.AvgPool2d(2), Block(norm)
    return nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * WIDTH, 10))


def load_data():
    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images).float()[:, None] / 8 - 1, 32, mode="bilinear")
    labels, is_test = torch.tensor(digits.target), torch.arange(len(images)) % 5 == 0
    return (images[~is_test], labels[~is_test]), (images[is_test], labels[is_test])


def train(name, norm, epochs, training, test):
    torch.manual_seed(0)
    model, (images, labels) = network(norm).to(memory_format=torch.channels_last), training
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * (len(images) // BATCH))
    seconds = []
    for epoch in range(epochs):
        losses = []
        for batch in torch.randperm(len(images))[: len(images) // BATCH * BATCH].view(-1, BATCH):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            schedule.step()
            seconds.append(time.perf_counter() - start)
            losses.append(loss.item())
        print(f"{name:8} epoch {epoch + 1:2}/{epochs}  loss {statistics.mean(losses):.4f}", flush=True)
    with torch.no_grad():
        accuracy = (model.eval()(test[0]).argmax(1) == test[1]).float().mean().item()
    return statistics.mean(losses), accuracy, statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs, data = parser.parse_args().epochs, load_data()
    layers = {"torch": TorchNorm, "normkit": normkit.BatchNorm2d}
    results = {name: train(name, norm, epochs, *data) for name, norm in layers.items()}
    print("\nlayers       loss  test accuracy  time per step")
    for name, (loss, accuracy, seconds) in results.items():
        print(f"{name:8} {loss:8.4f} {accuracy:14.1%} {seconds * 1e3:11.1f} ms")


if __name__ == "__main__":
    main()
