"""Modules as people write them by hand, and the comparison of one with its accelerated copy."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

import normkit


def module_with(forward, **attributes):
    """A module of a class of its own, whose name says nothing."""
    module = type("Thing", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def hand_written(forward, **more):
    return module_with(forward, w=nn.Parameter(torch.randn(16)), b=nn.Parameter(torch.randn(16)), eps=1e-3, **more)


def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def layer(x, eps, dim=-1):
    return (x - x.mean(dim, keepdim=True)) / (x.var(dim, keepdim=True, unbiased=False) + eps).sqrt()


NORMS = {
    "llama": lambda m, x: m.w * rms(x.float(), m.eps).to(x.dtype),
    "olmo": lambda m, x: (m.w * rms(x.float(), m.eps)).type_as(x),
    "gemma": lambda m, x: (rms(x.float(), m.eps) * (1.0 + m.w.float())).type_as(x),
    "no weight": lambda m, x: rms(x.float(), m.eps).type_as(x),
    "layer": lambda m, x: (m.b + layer(x.float(), m.eps) * m.w).to(x.dtype),
    "channels first": lambda m, x: (m.w[:, None, None] * layer(x.float(), m.eps, 1) + m.b[:, None, None]).to(x.dtype),
    "permuted": lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), (16,), m.w, m.b, m.eps).permute(0, 3, 1, 2),
}


def accelerated(original):
    model = copy.deepcopy(original)
    normkit.accelerate(model)
    return model


def assert_same_step(model, original, *inputs):
    """The same output, layout, gradients and buffers."""
    results = []
    for module in (model, original):
        torch.manual_seed(1)
        random.seed(1)
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = module(*leaves)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(y.sin().sum(), [*leaves, *trained], allow_unused=True)
        results.append((y, y.stride(), gradients, list(module.buffers())))
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-4)
