"""A small transformer diverges at a high learning rate, and `normkit.monitor` names the layer before the loss shows it.

It learns to predict the next byte of Python's own documentation. Run: python examples/monitor_divergence.py [plot.png]
"""

import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import normkit

WIDTH, LENGTH, BATCH, STEPS = 64, 32, 16, 600
TEXT = torch.tensor(list("".join(topics.values()).encode()))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(3)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        x, mask = self.embedding(tokens) + self.positions, nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def train(model, peak_rate):
    """The learning rate rises all the way, as in a long warm-up."""
    optimizer = torch.optim.Adam(model.parameters(), peak_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 100 ** (step / STEPS - 1))
    for _ in range(STEPS):
        batch = TEXT[torch.randint(len(TEXT) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.item()


def main():
    for peak_rate in (0.01, 0.3):
        torch.manual_seed(0)
        model = LanguageModel()
        with normkit.monitor(model, every=10) as watch:
            losses = torch.tensor(list(train(model, peak_rate)))
        print(f"\nWith a peak learning rate of {peak_rate}, the mean loss of every 50 steps:")
        print(*(f"{loss:.2f}" for loss in losses.view(-1, 50).mean(1)))
        print(watch)
    if sys.argv[1:]:
        watch.plot(sys.argv[1])


if __name__ == "__main__":
    main()
