"""Small programs, each with what must be fused in it. The oracle is the same program in float64."""

import types

import pytest
import torch
import torch.nn.functional as F

import normkit.functional as N
from normkit.state import tensors_in
from tests.compile.support import assert_close, backward_from, compiled

SHAPES = {"x": (2, 4, 3, 8), "z": (2, 4, 3, 8), "w": (8,), "b": (8,), "c": (4,), "d": (4,)}
SHAPES |= {"plane": (2, 4, 1, 1), "row": (2, 1, 1, 8), "position": (3, 1), "kernel": (4, 4, 1, 1)}


def inputs(dtype):
    generator = torch.Generator().manual_seed(0)
    drawn = {name: torch.randn(shape, generator=generator).bfloat16().to(dtype) for name, shape in SHAPES.items()}
    buffers = {"mean": torch.full((4,), 0.5), "var": torch.full((4,), 2.0), "plain": torch.ones(SHAPES["x"])}
    tensors = {name: tensor.requires_grad_() for name, tensor in drawn.items()}
    return types.SimpleNamespace(**tensors, **{name: tensor.to(dtype) for name, tensor in buffers.items()})


def bn(t, x=None):
    return F.batch_norm(t.x if x is None else x, t.mean, t.var, t.c, t.d, True)


def ln(t, x=None):
    return F.layer_norm(t.x if x is None else x, (8,), t.w, t.b)


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-3)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def channel_layer_norm(t, x):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return t.c[:, None, None] * ((x - mean) / torch.sqrt(variance + 1e-3)) + t.d[:, None, None]


def by_var_mean(t):
    variance, mean = torch.var_mean(t.x, -1, keepdim=True, correction=0)
    return t.w * (t.x - mean) * (variance + 1e-3) ** -0.5 + t.b


def frozen(t):
    w, b, mean, var = (table.reshape(1, -1, 1, 1) for table in (t.c, t.d, t.mean, t.var))
    scale = w * (var + 1e-3).rsqrt()
    return (t.x * scale + (b - mean * scale)).relu()


def pre_norm(t):
    h = t.z + t.row * t.x
    return ln(t, h) * (1 + t.row) + t.row, 2 * h


def result_of_relu_discarded(t):
    y = bn(t)
    F.relu(y, inplace=True)
    return y


def added_in_place(t):
    y = bn(t)
    y += t.z
    return F.silu(y, True)


def summed_from_zero(t):
    total = 0
    for x in (t.x, t.z):
        total += ln(t, x)
    return total


def used_twice(t):
    y = bn(t)
    return y.relu(), y


def view_sees_the_relu(t):
    y = bn(t)
    view = y[:, :2]
    return y.relu_(), view


def skip_is_changed_first(t):
    skip = t.z * 2
    y = bn(t) + skip
    skip[0].zero_()
    return F.silu(y), skip


def skip_is_changed_before_backward(t):
    skip = t.z * 2
    y = F.silu(bn(t) + skip)
    return y, skip.add_(1)


def input_is_changed_before_the_skip_exists(t):
    with torch.no_grad():
        x = t.x * 2
        y = bn(t, x)
        x.view(-1).add_(t.z.view(-1))
        return y + x


def sum_into_an_argument(t):
    with torch.no_grad():
        return ln(t, t.plain.add_(t.x))


def sum_seen_through_a_view(t):
    h = t.x * 2
    view = h[0]
    h += t.z
    return ln(t, h), view * 1


def sum_is_changed_before_the_norm(t):
    h = t.x + t.z
    h[0] = 1
    return ln(t, h)


def sum_is_used_before_the_scale_exists(t):
    h = t.x + t.z
    scale = h.mean((1, 2), keepdim=True)
    return ln(t, h) * scale


def sum_is_returned(t):
    h = t.x + t.z
    return ln(t, h), h


def sum_needs_no_gradient(t):
    h = t.plain + t.x.detach()
    return ln(t, h), h * 2


def statistics_are_read_between(t):
    y = bn(t)
    return y + t.mean.view(4, 1, 1) * t.z


def one_norm_twice(t):
    return bn(t) + bn(t, t.z * 3)


def gradients_off_between(t):
    y = bn(t)
    with torch.no_grad():
        return y.relu()


def transposed_in_place(t):
    x = t.x * 2
    y = F.group_norm(x.detach(), 2).relu()
    return y, x.transpose_(1, 2)


def gate_changed_in_place(t):
    z = t.z * 2
    return rms(t.x) * F.silu(z, inplace=True), z


def activation_beyond_a_view_in_place(t):
    return ln(t).transpose(1, 2).relu_().mul(2)


CASES = {
    # torch's norms and their neighbours
    "relu": (lambda t: bn(t).relu(), ["relu"]),
    "relu6": (lambda t: torch.nn.ReLU6()(bn(t) * t.c.view(4, 1, 1)), ["scale+relu6"]),
    "another hardtanh": (lambda t: F.hardtanh(bn(t), 0, 1), [""]),
    "leaky": (lambda t: F.leaky_relu(F.instance_norm(t.x, t.mean, t.var), 0.2), ["leaky_relu"]),
    "prelu": (lambda t: F.prelu(bn(t), t.c), ["leaky_relu"]),
    "gelu": (lambda t: F.gelu(ln(t), approximate="tanh"), ["gelu_tanh"]),
    "swish": (lambda t: (y := F.group_norm(t.x, 2)) * y.sigmoid(), ["silu"]),
    "eval": (lambda t: F.batch_norm(t.x, t.mean, t.var, t.c, t.d).relu(), ["relu"]),
    "modulated": (lambda t: F.silu(F.group_norm(t.x, 2, t.c, t.d) * (1 + t.plane) + t.plane), ["scale+shift+silu"]),
    "skip that is kept": (lambda t: (bn(t, F.conv2d(t.x, t.kernel)) + t.x).relu(), ["skip+relu"]),
    "skip that is not": (lambda t: (bn(t) + t.z).relu(), ["skip"]),
    "skip with alpha": (lambda t: torch.add(bn(t), t.z, alpha=2), [""]),
    "skip that broadcasts": (lambda t: bn(t) + t.z[None], [""]),
    "skip after the activation": (lambda t: bn(t).relu() + t.z, ["relu"]),
    "scale by position": (lambda t: ln(t) * t.position, [""]),
    "batch norm scaled by sample": (lambda t: bn(t) * t.plane, [""]),
    "square": (lambda t: (y := ln(t)) * y, [""]),
    "pre-norm": (pre_norm, ["branch_scale+residual+scale+shift"]),
    "two axes": (lambda t: F.layer_norm(t.x + t.z, (3, 8)) * t.w, ["residual"]),
    "gate": (lambda t: F.rms_norm(t.x, (8,), t.w, 1e-3) * t.z.sigmoid(), ["gate"]),
    "local response": (lambda t: F.local_response_norm(t.x, 3, alpha=0.5), []),
    # written by hand
    "rms": (lambda t: t.w * rms(t.x + t.z), ["residual"]),
    "1 + w": (lambda t: rms(t.x) * (1 + t.w) + t.z, ["skip"]),
    "channels": (lambda t: F.gelu(channel_layer_norm(t, t.x)), ["gelu"]),
    "channels, last in memory": (lambda t: channel_layer_norm(t, last(t.x)) + last(t.z), ["skip"]),
    "var_mean": (by_var_mean, [""]),
    "length": (lambda t: t.x / ((t.x * t.x).sum(-1, keepdim=True) + 0.1).sqrt() * 3, [""]),
    "clamped length": (lambda t: t.x / t.x.norm(dim=-1, keepdim=True).clamp(min=2.5), [""]),
    "video": (lambda t: F.silu(F.normalize(t.x, dim=1) * 2 * t.c.view(4, 1, 1) + 0.0), ["silu"]),
    "groups": (lambda t: t.w * rms((t.x * F.silu(t.z)).view(2, 4, 3, 2, 4)).view(2, 4, 3, 8), ["gate"]),
    "frozen": (frozen, ["relu"]),
    "unbiased": (lambda t: (t.x - t.x.mean(-1, True)) / (t.x.var(-1, keepdim=True) + 1e-3).sqrt(), []),
    "uncentred over a variance": (lambda t: t.x / (t.x.var(-1, False, True) + 1e-3).sqrt(), []),
    "eps outside the root": (lambda t: t.x / (t.x.pow(2).mean(-1, True).sqrt() + 0.5), []),
    "another tensor's spread": (lambda t: t.z * torch.rsqrt(t.x.pow(2).mean(-1, True) + 1e-3), []),
    "another axis's mean": (lambda t: rms(t.x - t.x.mean(1, True)), [""]),
    "axes that are dropped": (lambda t: (x := t.x[0, :3, :, :3]) * torch.rsqrt(x.pow(2).mean(-1) + 1e-3), []),
    "the spread is used again": (lambda t: (t.x * (r := (t.x.square().mean(-1, True) + 1).rsqrt()), r), []),
    "L1": (lambda t: F.normalize(t.x, 1), []),
    # layouts
    "instance norm makes it planar": (lambda t: F.instance_norm(last(t.x)).relu().view(2, -1), ["relu"]),
    "unless a weight decides": (lambda t: F.conv2d(F.instance_norm(last(t.x)).relu(), last(t.kernel)), ["relu"]),
    "a planar weight": (lambda t: F.conv2d(F.instance_norm(last(t.x)).relu(), t.kernel).view(2, -1), ["relu"]),
    "channels-last": (lambda t: F.silu(F.group_norm(last(t.x), 2)), ["silu"]),
    "a planar skip after it": (lambda t: (t.z + F.group_norm(F.group_norm(last(t.x), 2), 4)).view(-1), ["", "skip"]),
    "sequence": (lambda t: F.group_norm(t.x[0].transpose(1, 2), 2).view(-1), [""]),
    "batch norm makes a sequence planar": (lambda t: bn(t, t.x[:, :, :, :4].flatten(1, 2).transpose(1, 2)), [""]),
    "transposed": (lambda t: ln(t, t.x.transpose(1, 2)).view(-1), [""]),
    "queries": (lambda t: t.w * rms(t.x.transpose(1, 2)), [""]),
    "the skip's layout wins": (lambda t: last(t.z) + bn(t), ["skip"]),
    "a sum in another layout": (lambda t: (ln(t, h := last(t.x) + t.z), h * 2), [""]),
    "beyond a view": (lambda t: F.silu(ln(t).permute(0, 3, 1, 2)), ["silu"]),
    # changes in place, and order
    "relu_": (result_of_relu_discarded, ["relu"]),
    "+=": (added_in_place, ["skip+silu"]),
    "a sum that starts from 0": (summed_from_zero, ["", "skip"]),
    "used twice": (used_twice, [""]),
    "a view sees the relu": (view_sees_the_relu, [""]),
    "skip changed first": (skip_is_changed_first, ["skip"]),
    "skip changed before backward": (skip_is_changed_before_backward, ["skip"]),
    "input changed": (input_is_changed_before_the_skip_exists, [""]),
    "sum into an argument": (sum_into_an_argument, [""]),
    "sum seen through a view": (sum_seen_through_a_view, [""]),
    "sum changed": (sum_is_changed_before_the_norm, [""]),
    "sum used early": (sum_is_used_before_the_scale_exists, ["scale"]),
    "sum returned": (sum_is_returned, [""]),
    "sum without gradient": (sum_needs_no_gradient, [""]),
    "statistics read": (statistics_are_read_between, [""]),
    "one norm twice": (one_norm_twice, ["", "skip"]),
    "gradients off": (gradients_off_between, [""]),
    "transposed in place": (transposed_in_place, []),
    "gate changed": (gate_changed_in_place, ["scale"]),
    "relu_ beyond a view": (activation_beyond_a_view_in_place, ["relu"]),
}

OURS = {
    "ours": (lambda t: N.batch_norm(t.x, t.mean, t.var, t.c, t.d, True).relu_(), ["relu"]),
    "ours, fused already": (lambda t: N.layer_norm(t.x, residual=t.z)[0] * t.w + t.x, ["residual+skip"]),
    "ours, masked": (lambda t: N.group_norm(t.x, 2, mask=t.z[:, 0] > 0) + t.z, [""]),
}


def outcome(function, dtype):
    t = inputs(dtype)
    outputs = tensors_in(function(t))
    backward_from(outputs)
    return outputs, vars(t)


def assert_as_before(function, rewritten, dtype=torch.float32, tolerance=2e-5):
    (outputs, tensors), (eager, _) = outcome(rewritten, dtype), outcome(function, dtype)
    exact_outputs, exact = outcome(function, torch.float64)
    for y, like, expected in zip(outputs, eager, exact_outputs, strict=True):
        assert (y.dtype, y.stride(), y.requires_grad) == (like.dtype, like.stride(), like.requires_grad)
        assert_close(y, expected, "output", tolerance)
    for name, tensor in tensors.items():
        assert_close(tensor, exact[name], name, tolerance)
        assert (tensor.grad is None) == (exact[name].grad is None), name
        if tensor.grad is not None:
            assert_close(tensor.grad, exact[name].grad, f"gradient of {name}", tolerance)


@pytest.mark.parametrize("case", CASES)
def test_it_fuses_what_it_can_prove(case, monkeypatch):
    function, expected = CASES[case]
    rewritten, fused = compiled(function, monkeypatch, fullgraph=True)
    assert_as_before(function, rewritten)
    assert fused == expected


@pytest.mark.parametrize("case", OURS)
def test_normkits_own_calls_fuse_further(case, monkeypatch):
    function, expected = OURS[case]
    rewritten, fused = compiled(function, monkeypatch, fullgraph=True)
    assert_as_before(function, rewritten)
    assert fused == expected


@pytest.mark.heavy
@pytest.mark.parametrize("settings", [{"dynamic": True}, {"options": {"inductor": True}}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_same_with_symbolic_sizes_and_with_inductor(case, settings, monkeypatch):
    assert_as_before(CASES[case][0], compiled(CASES[case][0], monkeypatch, **settings)[0])


def test_a_copy_in_float32_is_kept_if_the_original_changes(monkeypatch):
    def block(t):
        h = t.x * 2
        y = rms(h.float())
        return y, h.mul_(2)

    rewritten, fused = compiled(block, monkeypatch)
    t = inputs(torch.bfloat16)
    rewritten(t)[0].sum().backward()
    assert fused == [""] and t.x.grad.isfinite().all()


def test_a_gate_in_float32_between_two_casts(monkeypatch):
    def gated(t):
        return (t.w * rms(t.x.float()).to(t.x.dtype) * F.silu(t.z.float())).to(t.x.dtype)

    rewritten, fused = compiled(gated, monkeypatch)
    assert_as_before(gated, rewritten, torch.bfloat16, tolerance=2 * torch.finfo(torch.bfloat16).eps)
    assert fused == ["gate"]


ROUNDINGS = {
    "Llama": lambda t: t.w * rms(t.x.float()).to(t.x.dtype),
    "Llama with a wide weight": lambda t: t.w.float() / 3 * rms(t.x.float()).to(t.x.dtype),
    "Gemma": lambda t: (rms(t.x.float()) * (1.0 + t.w.float())).type_as(t.x),
    "1 + w, rounded": lambda t: (1 + t.w) * rms(t.x.float()).to(t.x.dtype),
    "T5": lambda t: t.w * (t.x * torch.rsqrt(t.x.float().pow(2).mean(-1, keepdim=True) + 1e-3)).to(t.w.dtype),
    "channels": lambda t: t.c.view(4, 1, 1) * rms(t.x.float(), 1).to(t.x.dtype),
    "a rounded sum": lambda t: rms((t.x + t.z).float()),
    "a wide sum": lambda t: rms(t.x.float() / 3 + t.z).to(t.x.dtype),
    "a rounded branch": lambda t: rms(t.x.float() / 3 + t.z * t.row),
    "rounded and widened": lambda t: ln(t, t.x).float().relu(),
    "a wide skip": lambda t: ln(t) + t.z.float() / 3,
    "a rounded gate": lambda t: rms((t.x * F.silu(t.z)).float()),
}


@pytest.mark.parametrize("case", ROUNDINGS)
def test_it_rounds_where_the_original_does(case, monkeypatch):
    rewritten, fused = compiled(ROUNDINGS[case], monkeypatch)
    y, expected = rewritten(inputs(torch.bfloat16)), ROUNDINGS[case](inputs(torch.bfloat16))
    assert len(fused) == 1 and y.dtype == expected.dtype
    # Another order of rounding changes a quarter of the values. The last bit of float32 tips one in thousands.
    assert (~torch.isclose(y.float(), expected.float(), rtol=1e-5, atol=1e-6)).sum() <= 1
