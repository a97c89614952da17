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
        self.gated = normkit.RMSNorm(6, bias=True, unit_offset=True, groups=2)
        self.prelu, self.l2, self.tanh = nn.PReLU(8), normkit.L2Norm(dim=1, clamp=True), normkit.DynamicTanh(6)
        added = normkit.BatchRenorm(8, 1.1, 0.1), normkit.FilterResponseNorm(8), normkit.GlobalResponseNorm(8)
        self.added, self.revin = nn.Sequential(*added), normkit.RevIN(6)
        self.nodes, self.cumulative = normkit.GraphNorm(8), normkit.CumulativeLayerNorm(8)
        self.segmented, self.running = normkit.GroupNorm(4, 8), normkit.RunningNorm(6, clip=3)
        for parameter in self.parameters():
            parameter.data.uniform_(0.2, 0.8)

    def forward(self, x, mask):
        y = self.masked(self.stem(x), act="gelu", skip=x, mask=mask)
        planes, rows = x.mean((2, 3), keepdim=True), x.mean((1, 2), keepdim=True)
        y = self.group(self.instance(y, skip=x), act=self.prelu, scale=1 + planes, shift=planes)
        y = self.adain(self.batch_instance(self.switchable(y, act="silu", mask=mask), skip=x), y)
        y, h = self.layer(self.across(y), residual=x, branch_scale=rows, scale=1 + rows, shift=rows)
        index = mask.flatten().long()
        nodes = self.nodes(y.movedim(1, 3).flatten(0, 2), index, 2)
        nodes = self.segmented(nodes, segments=1 - index, num_segments=3, act="silu").view_as(x.movedim(1, 3))
        y = self.cumulative(nodes.movedim(3, 1).flatten(2), act="gelu").view_as(x) + self.running(x)
        z, statistics = self.revin(self.gated(self.rms(y), gate=h))
        return self.revin.invert(self.tanh(self.l2(self.added(z))), statistics) * h


def example(samples):
    return torch.randn(samples, 8, samples + 1, 6), torch.rand(samples, samples + 1, 6) > 0.2
