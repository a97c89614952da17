import torch
from torch import nn

import normkit


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = normkit.Sequential(nn.Linear(6, 6), normkit.BatchNorm2d(8), nn.SiLU())
        self.masked = normkit.BatchNorm2d(8, momentum=None)
        self.instance = normkit.InstanceNorm2d(8, affine=True, track_running_stats=True)
        self.group = normkit.GroupNorm(2, 8)
        self.switchable = normkit.SwitchableNorm2d(8)
        self.batch_instance = normkit.BatchInstanceNorm2d(8)
        self.adain = normkit.AdaptiveInstanceNorm()
        self.across = nn.Sequential(normkit.LocalResponseNorm(2, 1.0), normkit.ChannelNorm(8))
        self.layer = normkit.LayerNorm(6)
        self.rms = normkit.PostNorm(normkit.RMSNorm(6), nn.Tanh())
        for parameter in self.parameters():
            parameter.data.uniform_(0.2, 0.8)

    def forward(self, x, mask):
        y = self.masked(self.stem(x), act="gelu", skip=x, mask=mask)
        y = self.group(self.instance(y, skip=x), act="relu")
        y = self.adain(self.batch_instance(self.switchable(y, act="silu", mask=mask), skip=x), y)
        y, h = self.layer(self.across(y), residual=x)
        return self.rms(y) * h


def example(samples):
    return torch.randn(samples, 8, samples + 1, 6), torch.rand(samples, samples + 1, 6) > 0.2
