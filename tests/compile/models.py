"""Small models of the families that the backend must serve, each with its inputs."""

import diffusers
import torch
import transformers
from torch import nn
from torchvision.models.resnet import BasicBlock


def resnet():
    def block(inputs, outputs):
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        return BasicBlock(inputs, outputs) if inputs == outputs else BasicBlock(inputs, outputs, 2, shortcut)

    # With under 8 channels last, torch's backward of a strided 1×1 convolution crashes on AVX2.
    stem = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, block(8, 8), block(8, 12), block(12, 16), block(16, 20)), (torch.randn(4, 3, 16, 16),)


class Conv(nn.Module):
    act = nn.SiLU(inplace=True)  # one module for the whole network

    def __init__(self, inputs, outputs, size=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.03)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class CrossStage(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.enter, self.leave = Conv(width, width), Conv(3 * width // 2, width)
        self.first, self.second = Conv(width // 2, width // 2, 3), Conv(width // 2, width // 2, 3)

    def forward(self, x):
        kept, changed = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([kept, changed, changed + self.second(self.first(changed))], 1))


def yolo():
    return nn.Sequential(Conv(3, 16, 3, 2), CrossStage(16), Conv(16, 32, 3, 2)), (torch.randn(2, 3, 32, 32),)


def unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        resnet_time_scale_shift="scale_shift",
    )
    return model, (torch.randn(2, 3, 8, 8), torch.tensor([3, 500]))


def dit():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )
    return model, (torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.tensor([1, 2]))


def wan_vae():
    whole = diffusers.AutoencoderKLWan(
        base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False]
    )
    return whole.encoder, (torch.randn(1, 3, 2, 8, 8),)


_LANGUAGE = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "use_cache": False}
_ATTENTION = {"intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


def _language_model(config):
    return transformers.AutoModel.from_config(config), (torch.randint(1, 50, (2, 8)),)


def llama():
    return _language_model(transformers.LlamaConfig(**_LANGUAGE, **_ATTENTION))


def gemma3():
    return _language_model(transformers.Gemma3TextConfig(**_LANGUAGE, **_ATTENTION))


def mamba2():
    sizes = {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 8}
    return _language_model(transformers.Mamba2Config(**_LANGUAGE, **sizes))
