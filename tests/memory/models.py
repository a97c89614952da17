import itertools

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return out.relu_()


class VolumeBlock(nn.Module):
    """Two convolutions, each with an Instance Norm and one shared LeakyReLU that works in place."""

    def __init__(self, given, channels, stride=1):
        super().__init__()
        self.conv1 = nn.Conv3d(given, channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv3d(channels, channels, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = (nn.InstanceNorm3d(channels, affine=True) for _ in range(2))
        self.act = nn.LeakyReLU(0.01, inplace=True)

    def forward(self, x):
        return self.act(self.norm2(self.conv2(self.act(self.norm1(self.conv1(x))))))


class VolumeUNet(nn.Module):
    """Laid out like MONAI's DynUNet."""

    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([VolumeBlock(1, widths[0]), *(VolumeBlock(a, b, 2) for a, b in pairs)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2, bias=False) for a, b in pairs[::-1])
        self.merge = nn.ModuleList(VolumeBlock(2 * a, a) for a, _ in pairs[::-1])
        self.head = nn.Conv3d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class DiffusionUNet(nn.Module):
    """diffusers' UNet with two levels, at a fixed time step."""

    def __init__(self):
        super().__init__()
        from diffusers import UNet2DModel

        self.unet = UNet2DModel(
            down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, block_out_channels=(32, 64)
        )

    def forward(self, x):
        return self.unet(x, 3).sample


def autoencoder():
    """diffusers' VAE with two levels."""
    from diffusers import AutoencoderKL

    down, up = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    return AutoencoderKL(down_block_types=down, up_block_types=up, block_out_channels=(32, 64))
