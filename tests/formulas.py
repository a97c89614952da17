"""The definitions, written out naively for float64 tensors. Nothing here imports normkit."""

import math

import torch

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: z * (z > 0),
    "relu6": lambda z: z * ((z > 0) & (z < 6)) + 6 * (z >= 6),
    "leaky_relu": lambda z: torch.where(z > 0, z, 0.01 * z),
    "silu": lambda z: z / (1 + torch.exp(-z)),
    "gelu": lambda z: z * (1 + torch.erf(z / math.sqrt(2))) / 2,
    "gelu_tanh": lambda z: z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
    "hardswish": lambda z: z * (z + 3).clamp(0, 6) / 6,
}


def along_channels(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def validity(x, mask):
    return torch.ones_like(x, dtype=torch.bool) if mask is None else mask.unsqueeze(1).expand_as(x)


def moments(x, valid, dims):
    x = torch.where(valid, x, 0)
    count = valid.sum(dims, keepdim=True).clamp_min(1)
    mean = x.sum(dims, keepdim=True) / count
    return mean, (torch.where(valid, x - mean, 0) ** 2).sum(dims, keepdim=True) / count


def standardize(x, valid, dims, eps=1e-5):
    mean, variance = moments(x, valid, dims)
    return (torch.where(valid, x, 0) - mean) / torch.sqrt(variance + eps)


def finish(y, weight=None, bias=None, skip=None, mask=None, act=None):
    if weight is not None:
        y = y * along_channels(weight, y)
    if bias is not None:
        y = y + along_channels(bias, y)
    if skip is not None:
        y = y + torch.where(validity(y, mask), skip, 0)
    return torch.where(validity(y, mask), ACTIVATIONS[act](y), 0)


def space(x):
    return list(range(2, x.dim()))


def batch_norm(x, weight=None, bias=None, skip=None, mask=None, act=None):
    return finish(standardize(x, validity(x, mask), [0, *space(x)]), weight, bias, skip, mask, act)


def eval_batch_norm(x, mean, variance, weight=None, bias=None, skip=None, mask=None, act=None):
    centred = torch.where(validity(x, mask), x, 0) - along_channels(mean, x)
    return finish(centred / along_channels(torch.sqrt(variance + 1e-5), x), weight, bias, skip, mask, act)


def group_norm(x, groups, weight=None, bias=None, skip=None, mask=None, act=None):
    shape = (x.shape[0], groups, -1)
    y = standardize(x.reshape(shape), validity(x, mask).reshape(shape), [2])
    return finish(y.reshape(x.shape), weight, bias, skip, mask, act)


def instance_norm(x, *args, **kwargs):
    return group_norm(x, x.shape[1], *args, **kwargs)


def layer_norm(x, weight=1, bias=0, dims=(-1,)):
    return standardize(x, validity(x, None), list(dims)) * weight + bias


def rms_norm(x, weight=1, dims=(-1,), eps=1e-5):
    return x / torch.sqrt((x * x).mean(list(dims), keepdim=True) + eps) * weight


def switchable_norm(x, mean_weight, var_weight, weight=None, bias=None, skip=None, mask=None, act=None, running=None):
    valid = validity(x, mask)
    terms = [moments(x, valid, dims) for dims in (space(x), [1, *space(x)], [0, *space(x)])]
    if running is not None:
        terms[2] = [along_channels(buffer, x) for buffer in running]
    mean = sum(share * term[0] for share, term in zip(mean_weight.softmax(0), terms, strict=False))
    variance = sum(share * term[1] for share, term in zip(var_weight.softmax(0), terms, strict=False))
    return finish((torch.where(valid, x, 0) - mean) / torch.sqrt(variance + 1e-5), weight, bias, skip, mask, act)


def batch_instance_norm(x, gate, weight=None, bias=None, skip=None, mask=None, act=None, running=None):
    batch = batch_norm(x, mask=mask) if running is None else eval_batch_norm(x, *running, mask=mask)
    gate = along_channels(gate, x)
    return finish(gate * batch + (1 - gate) * instance_norm(x, mask=mask), weight, bias, skip, mask, act)


def adaptive_instance_norm(x, style, skip=None, mask=None, act=None):
    mean, variance = moments(style, validity(style, None), space(style))
    return finish(instance_norm(x, mask=mask) * torch.sqrt(variance + 1e-5) + mean, None, None, skip, mask, act)


def local_response_norm(x, size, alpha=1e-4, beta=0.75, k=1.0):
    windows = [x[:, max(0, c - size // 2) : c + (size - 1) // 2 + 1] for c in range(x.shape[1])]
    return x / (k + alpha / size * torch.stack([(window**2).sum(1) for window in windows], 1)) ** beta


def divided(x, divisor, dim=-1, eps=1e-5):
    squares = (x * x).sum(dim, keepdim=True)
    if divisor == "std":
        return standardize(x, torch.ones_like(x, dtype=torch.bool), [dim], eps)
    if divisor == "clamped":
        return x / squares.clamp_min(eps**2).sqrt()
    return x / torch.sqrt(squares / (x.shape[dim] if divisor == "rms" else 1) + eps)


GATES = {"silu": ACTIVATIONS["silu"], "sigmoid": lambda z: 1 / (1 + torch.exp(-z)), "identity": lambda z: z}


def modulated(y, scale=1, shift=0, skip=0, act=None, prelu=None):
    z = y * scale + shift + skip
    return ACTIVATIONS[act](z) if prelu is None else torch.where(z > 0, z, z * along_channels(prelu, z))


def fused_rows(
    x, divisor, weight=1, bias=0, *, groups=1, residual=0, branch_scale=1, stored=None, gate=None, **keywords
):
    """The one formula: y and h. The norm is that of h as its dtype, `stored`, holds it."""
    h = residual + branch_scale * x
    if stored is not None:
        h = h + (h.float().to(stored).double() - h).detach()
    factor, gate_first = (
        GATES[keywords.pop("gate_act", "silu")](gate) if gate is not None else 1,
        keywords.pop("gate_first", False),
    )
    source = h * factor if gate_first else h
    normalized = divided(source.reshape(*source.shape[:-1], groups, -1), divisor).reshape(source.shape)
    return modulated(normalized * weight + bias, **keywords) * (1 if gate_first else factor), h


def channel_norm(x, weight=None, bias=None):
    return finish(standardize(x, validity(x, None), [1]), weight, bias)
