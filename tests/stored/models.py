"""What is stored: every layer, and a model after each rewrite. Pickles name these classes, so they stay here."""

import torch
import torch.nn.functional as F
from torch import nn

import normkit


class NormWithActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.act(super().forward(x))


class HandWrittenRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        return self.norm(x + self.linear(x))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 1), NormWithActivation(4), nn.GroupNorm(2, 4), nn.ReLU())
        self.conv, self.bn = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.stream, self.rms = Stream(), HandWrittenRMSNorm(6)

    def forward(self, x):
        x = self.stem(x)
        return self.rms(self.stream(F.relu(self.bn(self.conv(x)) + x)))


class OffsetRMSNorm(HandWrittenRMSNorm):
    """As Gemma's."""

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


class RMSNormInWeightDtype(HandWrittenRMSNorm):
    """As T5's."""

    def forward(self, x):
        x = x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * (x.to(self.weight.dtype) if self.weight.dtype is torch.bfloat16 else x)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.revin, self.linear = normkit.RevIN(6), nn.Linear(6, 6)

    def forward(self, x):
        z, statistics = self.revin(x)
        return self.revin.invert(self.linear(z), statistics)


class Head(nn.Module):
    """Its fold relies on a setting, on the input's rank, and on a method that is never called."""

    def __init__(self, has_norm=True):
        super().__init__()
        self.linear, self.has_norm = nn.Linear(6, 4), has_norm
        if has_norm:
            self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        x = self.linear(x)
        return self.norm(x) if self.has_norm else x

    def features(self, x):
        return self.linear(x)


def rewritten(*rewrites, model=None):
    model = Network() if model is None else model
    for rewrite in rewrites:
        rewrite(model)
    return model


def build():
    """For each name, a module and the shapes of its inputs."""
    image, models = (3, 4, 5, 6), {}
    for rank, shape in (("1d", (3, 4, 5)), ("2d", image), ("3d", (3, 4, 2, 3, 2))):
        for name in ("BatchNorm", "SwitchableNorm", "BatchInstanceNorm"):
            models[name + rank] = getattr(normkit, name + rank)(4), [shape]
        instance = getattr(normkit, "InstanceNorm" + rank)
        models["InstanceNorm" + rank] = instance(4, affine=True, track_running_stats=True), [shape]
    models["AdaptiveInstanceNorm"] = normkit.AdaptiveInstanceNorm(strength=0.7), [image, image]
    on_images = {
        "SyncBatchNorm": normkit.SyncBatchNorm(4, momentum=None),
        "GroupNorm": normkit.GroupNorm(2, 4, bias=False),
        "LayerNorm": normkit.LayerNorm((5, 6)),
        "RMSNorm": normkit.RMSNorm(6),
        "ChannelNorm": normkit.ChannelNorm(4),
        "LocalResponseNorm": normkit.LocalResponseNorm(3, 0.5),
        "PreNorm": normkit.PreNorm(normkit.RMSNorm(6), nn.Linear(6, 6)),
        "PostNorm": normkit.PostNorm(normkit.LayerNorm(6), nn.Linear(6, 6)),
        "Sequential": normkit.Sequential(normkit.BatchNorm2d(4), nn.GELU()),
        "NFBlock": normkit.NFBlock(nn.Conv2d(4, 4, 1)),
        "weight_norm": normkit.weight_norm(nn.ConvTranspose2d(4, 2, 1)),
        "spectral_norm": normkit.spectral_norm(nn.Conv2d(4, 2, 1)),
        "weight_standardization": normkit.weight_standardization(nn.Conv2d(4, 2, 1), scaled=True),
        "accelerate": rewritten(normkit.accelerate),
        "freeze": rewritten(lambda model: normkit.freeze(model, affine=True)),
        "freeze and accelerate": rewritten(normkit.freeze, normkit.accelerate),
        "swap": rewritten(lambda model: normkit.swap(model, "batch", "group")),
        "swap to switchable": rewritten(lambda model: normkit.swap(model, "batch", "switchable"), normkit.freeze),
        "sync": rewritten(normkit.sync, normkit.accelerate),
        "fold": rewritten(lambda model: normkit.fold(model.eval(), (torch.randn(image),))),
    }
    return models | {name: (module, [image]) for name, module in on_images.items()} | since_format_2(image)


def since_format_2(image):
    def swapped(source, target, model=None, **options):
        return rewritten(lambda model: normkit.swap(model, source, target, **options), model=model)

    def fold(shape):
        return lambda model: normkit.fold(model.eval(), (torch.randn(shape),))

    on_images = {
        "BatchRenorm": normkit.BatchRenorm(4, 2, 3),
        "GhostBatchNorm": normkit.GhostBatchNorm(4, 2),
        "FilterResponseNorm": normkit.FilterResponseNorm(4),
        "GlobalResponseNorm": normkit.GlobalResponseNorm(6, channels_last=True),
        "DynamicTanh": normkit.DynamicTanh(6),
        "L2Norm": normkit.L2Norm(4, dim=1, affine=True),
        "RMSNorm with options": normkit.RMSNorm(6, bias=True, unit_offset=True, groups=2),
        "ChannelNorm without centring": normkit.ChannelNorm(4, centred=False),
        "save_memory": rewritten(normkit.save_memory),
        "accelerate and save_memory": rewritten(normkit.accelerate, normkit.save_memory),
        "recalibrate": rewritten(lambda model: normkit.recalibrate(model, [torch.randn(image)], show_progress=False)),
        "swap to instance": swapped("batch", "instance", example_inputs=(torch.randn(image),)),
        "swap to batch-renorm": swapped("batch", "batch-renorm"),
        "swap to ghost-batch": swapped("batch", "ghost-batch", ghost_size=2),
        "swap to filter-response": swapped("batch", "filter-response"),
        "swap to dynamic-tanh": swapped("layer", "dynamic-tanh"),
        "swap of 1 + weight": swapped("rms", "layer", nn.Sequential(OffsetRMSNorm(6))),
        "swap in the weight's dtype": swapped("rms", "layer", nn.Sequential(RMSNormInWeightDtype(6))),
        "fold and accelerate": rewritten(fold(image), normkit.accelerate),
    }
    others = {
        "RevIN": (Forecaster(), [(3, 5, 6)]),
        "fold with guards": (rewritten(fold((5, 6)), model=Head()), [(5, 6)]),
    }
    return {name: (module, [image]) for name, module in on_images.items()} | others


def exercise(model, inputs):
    """The output in eval, then the output and the state after a training call."""
    outputs = [model.train(training)(*inputs).detach() for training in (False, True)]
    return outputs, {name: tensor.detach().clone() for name, tensor in model.state_dict(keep_vars=True).items()}
