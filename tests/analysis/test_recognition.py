"""Norms that others wrote: which reach the kernels, and that none ever does anything but what its code says."""

import copy
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit
from normkit.lab.memory import activation_bytes
from tests.hand_written import NORMS, accelerated, assert_same_step, hand_written, layer, module_with, rms
from tests.models import operators_in
from tests.support import LAYOUTS

BY_TORCH = {"mean", "var", "linalg_vector_norm", "native_layer_norm", "native_batch_norm", "native_group_norm"}
STRIDED = {
    "planar": LAYOUTS["planar"],
    "interleaved": LAYOUTS["interleaved"],
    "heads first": lambda x: x.transpose(1, 2),
    "split": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


@pytest.mark.parametrize(
    "name, layout",
    [
        (name, layout)
        for name in NORMS
        for layout in STRIDED
        if layout == "planar" or name not in ("gemma", "no weight")
    ],
)
def test_hand_written_norms(name, layout):
    forward = NORMS[name]
    original, x = hand_written(forward), STRIDED[layout](torch.randn(2, 16, 16, 16))  # any axis could be the width
    model = copy.deepcopy(original)
    assert normkit.accelerate(model).changed == [""]
    assert_same_step(model, original, x)
    assert not BY_TORCH & operators_in(lambda: model(x))
    if layout == "planar":
        for parameters in (torch.bfloat16, torch.float32)[: 1 + (forward is not NORMS["permuted"])]:
            y, expected = (module.to(parameters)(x.bfloat16()) for module in (model, original))
            assert y.dtype == expected.dtype and torch.isclose(y, expected, rtol=1e-5).float().mean() > 0.995
            assert not BY_TORCH & operators_in(lambda: model(x.bfloat16()))


def in_groups(m, x, z):
    *leading, width = x.shape
    return m.w * rms((x * F.silu(z)).view(*leading, 2, width // 2), m.eps).view(*leading, width)


def global_response(m, x):
    length = x.norm(dim=(1, 2), keepdim=True)
    return x + m.w * x * length / (length.mean(-1, keepdim=True) + m.eps) + m.b


def planes(tensor):
    return tensor.view(1, -1, 1, 1)


def filter_response(m, x):
    return x * (x.square().mean((2, 3), keepdim=True) + m.eps).rsqrt() * planes(m.w) + planes(m.b)


def evolved(m, x):
    groups = x.view(len(x), 4, -1)
    return (groups / (groups.var(-1, keepdim=True) + m.eps).sqrt()).view_as(x) * (planes(m.w) * x).sigmoid()


MODERN = {
    "rms norm, fused with its gate": [in_groups, lambda m, x, z: m.w * rms(x, m.eps) * z.sigmoid()],
    "l2 norm": [
        lambda m, x: F.normalize(x, dim=1) * 4.0 * planes(m.w),
        lambda m, x: x * (x.square().sum(-1, keepdim=True) + m.eps).rsqrt(),
    ],
    "channel norm": [lambda m, x: x / (x.square().mean(1, keepdim=True) + m.eps).sqrt()],
    "global-response norm": [global_response],
    "filter-response norm": [lambda m, x: torch.maximum(filter_response(m, x), planes(m.w))],
    "the statistics of a custom norm": [evolved],
}


@pytest.mark.parametrize("detail, forward", [(detail, each) for detail in MODERN for each in MODERN[detail]])
def test_modern_norms(detail, forward):
    original, count = hand_written(forward), forward.__code__.co_argcount - 1
    model = copy.deepcopy(original)
    (entry,) = normkit.accelerate(model, tuple(torch.randn(count, 2, 16, 3, 16, requires_grad=True)))
    assert entry.changed and entry.detail == detail
    for shape in ((2, 16, 3, 16), (1, 16, 5, 16)):
        assert_same_step(model, original, *torch.randn(count, *shape))
    if forward is not evolved:  # whose own code refuses it
        assert model(*torch.randn(count, 0, 16, 3, 16)).shape == (0, 16, 3, 16)
    inputs = torch.randn(count, 4, 16, 16, 16, requires_grad=True) * 1
    kept = [activation_bytes(module, lambda module=module: module(*inputs)) for module in (model, original)]
    assert kept[0] <= 1.15 * kept[1]  # in rows of 16, two statistics are an eighth


def test_a_gated_norm_that_trains_alone_keeps_one_tensor():
    original, inputs = hand_written(in_groups), torch.randn(2, 2, 3, 16)
    models = accelerated(original), original
    torch.testing.assert_close(*[(y := m(*inputs), torch.autograd.grad(y.sum(), m.w)) for m in models])
    assert activation_bytes(models[0], lambda: models[0](*inputs)) == inputs[0].nbytes


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: rms(x, 1e-3))
    backward = staticmethod(lambda ctx, gradient: gradient)


LOOKALIKES = {
    "eps outside the root": lambda m, x: m.w * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.eps),
    "unbiased": lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + m.eps).sqrt(),
    "clamped far out": lambda m, x: rms(x.clamp(-1e9, 1e9), m.eps),
    "only the reciprocal": lambda m, x: torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.eps),
    "detached": lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach() + m.eps),
    "through .data": lambda m, x: x * torch.rsqrt(x.data.pow(2).mean(-1, keepdim=True) + m.eps),
    "its own derivative": lambda m, x: StraightThrough.apply(x),
    "a hook on a tensor": lambda m, x: (x.register_hook(lambda gradient: -gradient), rms(x, m.eps))[1],
    "noisy in training": lambda m, x: F.dropout(rms(x, m.eps), 0.1, m.training),
    "rarely skipped": lambda m, x: x if random.random() < 1e-3 else rms(x, m.eps),
    "branches on a value": lambda m, x: rms(x, m.eps) if x.isfinite().all() else x,
    "in place": lambda m, x: x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.eps)),
    "truncates": lambda m, x: rms(x, m.eps)[:, :1000],
    "has a side effect": lambda m, x: (setattr(m, "seen", x), rms(x, m.eps))[1],
}


@pytest.mark.parametrize("forward", LOOKALIKES.values(), ids=LOOKALIKES)
def test_lookalikes_are_left_alone(forward):
    assert normkit.accelerate(hand_written(forward)).changed == []


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: rms(x, m.eps) * (2 if x.shape[1] > 100 else 1),
        lambda m, x: rms(x, m.eps) if x.is_contiguous() else layer(x, m.eps),
        lambda m, x: rms(x, m.eps) if x.dim() == 3 else -rms(x, m.eps),
        lambda m, x: x * (x.square().sum(-1, keepdim=True) / m.width + m.eps).rsqrt(),
    ],
    ids=["a size", "the layout", "the rank", "a count that is not the width"],
)
def test_what_depends_on_the_input_is_followed(forward):
    original = hand_written(forward, width=16)
    model = accelerated(original)
    for x in (torch.randn(2, 3, 16), torch.randn(2, 101, 16), torch.randn(3, 16), torch.randn(2, 3, 32)[..., :16]):
        assert_same_step(model, original, x)
    assert_same_step(model, original, torch.randn(2, 3, 8))


SHARED = types.SimpleNamespace(calls=0, log=[], factor=1.0)


def helper(x, eps):
    return rms(x, eps)


def reaches_far(m, x):
    y = m.act(m.weigh(helper(x, m.settings["eps"] + m.eps)))
    return y * m.settings.get("factor", SHARED.factor) * getattr(m, "gain", 1.0)


CHANGES = {
    "an attribute": lambda m, patch: patch.setattr(m, "eps", 0.25),
    "a new attribute": lambda m, patch: setattr(m, "gain", 3.0),
    "an item": lambda m, patch: patch.setitem(m.settings, "eps", 0.25),
    "a new item": lambda m, patch: patch.setitem(m.settings, "factor", 3.0),
    "a global's attribute": lambda m, patch: patch.setattr(SHARED, "factor", 3.0),
    "a global function": lambda m, patch: patch.setitem(globals(), "helper", layer),
    "a function's code": lambda m, patch: patch.setattr(helper, "__code__", (lambda x, eps: x).__code__),
    "a method": lambda m, patch: patch.setattr(type(m), "weigh", lambda m, x: x - m.w),
    "a method of the instance": lambda m, patch: patch.setattr(m, "weigh", torch.tanh),
    "the forward": lambda m, patch: patch.setattr(type(m), "forward", lambda m, x: x * m.w),
    "a child": lambda m, patch: patch.setattr(m, "act", nn.Softplus()),
    "a child's attribute": lambda m, patch: patch.setattr(m.act, "negative_slope", 0.5),
    "a child's hook": lambda m, patch: m.act.register_forward_hook(lambda _, args, y: y + 1),
    "torch's function": lambda m, patch: patch.setattr(F, "leaky_relu", lambda x, *_: x.cos()),
    "a parameter": lambda m, patch: patch.setattr(m, "w", nn.Parameter(torch.full((16, 1), 2.0))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_no_stale_code_runs(change, monkeypatch):
    model, x = hand_written(reaches_far, settings={"eps": 1e-3}, act=nn.LeakyReLU(0.1)), torch.randn(16, 16)
    type(model).weigh = lambda m, x: m.w * x
    assert normkit.accelerate(model, (x,)).changed == [""]
    before = model(x)
    change(model, monkeypatch)
    torch.testing.assert_close(model(x), type(model).forward(model, x))
    assert not torch.allclose(model(x), before)


@pytest.mark.parametrize(
    "effect",
    [
        lambda m: setattr(SHARED, "calls", SHARED.calls + 1),
        lambda m: SHARED.log.append(1),
        lambda m: m.log.append(1),
        lambda m: setattr(m, "calls", m.calls + 1),
    ],
)
def test_side_effects_happen_once_for_each_real_call(effect):
    SHARED.calls, SHARED.log = 0, []
    model = hand_written(lambda m, x: (effect(m), rms(x, m.eps))[1], log=[], calls=0)
    normkit.accelerate(model)
    for _ in range(3):
        model(torch.randn(2, 16))
    assert SHARED.calls + len(SHARED.log) + len(model.log) + model.calls == 3


def test_an_attribute_that_changes_at_each_call():
    original = hand_written(NORMS["permuted"])
    model, x = accelerated(original), torch.randn(1, 16, 2, 2)
    for step in range(60):
        model.eps = original.eps = 0.01 * (step + 1)
        torch.testing.assert_close(model(x), original(x))


@pytest.mark.parametrize("name", ["llama", "layer", "torch's"])
@pytest.mark.parametrize("dtype, needs_gradient", [(torch.bfloat16, True), (torch.float32, False)])
def test_an_input_that_the_original_did_not_save_may_change(name, dtype, needs_gradient):
    original = (hand_written(NORMS[name]) if name in NORMS else nn.RMSNorm(16)).to(dtype)
    values, gradients = torch.randn(2, 16, dtype=dtype, requires_grad=needs_gradient), []
    for norm in (original, accelerated(original)):
        x = values * 1
        x += norm(x)
        gradients.append(torch.autograd.grad(x.sum(), next(norm.parameters())))
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("act", [nn.ReLU, nn.LeakyReLU, nn.SiLU])
def test_timms_frozen_layer(act):
    original = pytest.importorskip("timm.layers.norm_act").FrozenBatchNormAct2d(16, act_layer=act, inplace=False)
    for buffer in original.buffers():
        buffer.uniform_(0.5, 1.5)
    model, x = accelerated(original), torch.randn(2, 16, 9, 9, requires_grad=True)
    assert_same_step(model, original, x)
    assert not {"rsqrt", "relu", "leaky_relu", "silu"} & operators_in(lambda: model(x))
    assert activation_bytes(model, lambda: model(x)) <= activation_bytes(original, lambda: original(x))
    if act is not nn.ReLU:  # the original saves neither its input nor its output
        given = x * 1
        model(given).mul_(given.detach().zero_()).sum().backward()


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_copy_of_batch_norms_forward_follows_the_rules(momentum, is_hooked):
    original = pytest.importorskip("timm.layers").BatchNormAct2d(4, momentum=momentum)
    model, x = accelerated(original), torch.randn(3, 4, 5, 6)
    if is_hooked:
        model.act.register_forward_hook(lambda *_: None)
    model(x * torch.nan)
    with pytest.raises(ValueError, match="more than 1 value"):
        model(x[:1, :, :1, :1])
    for step in range(3):
        assert_same_step(model, original, x + step)
    assert ("relu_" in operators_in(lambda: model(x))) == is_hooked


def test_a_norm_that_prints_is_not_run_to_be_recognized(capsys):
    model = module_with(lambda m, x: print("called") or rms(x, 1e-3))
    assert normkit.accelerate(model).changed == [] and capsys.readouterr().out == ""


def global_layer_norm(m, x):
    mean = x.mean((1, 2), keepdim=True)
    variance = ((x - mean) ** 2).mean((1, 2), keepdim=True)
    return m.w[:, None] * (x - mean) / (variance + m.eps).sqrt() + m.b[:, None]


def test_the_global_layer_norm_of_speech_separation():
    original, x = hand_written(global_layer_norm), torch.randn(3, 16, 40) + 2
    model = accelerated(original)
    assert_same_step(model, original, x)
    assert BY_TORCH.isdisjoint(operators_in(lambda: model(x)))


def batch_renorm(m, x):
    """As reinforcement learning writes it, with a warm-up that reads a counter."""
    mean, variance = m.ra_mean, m.ra_var
    if m.training:
        mean, variance = x.mean(0), (unclipped := x.var(0))
        spread = (variance + m.eps).sqrt()
        if m.steps > 1:
            variance = variance / (spread / m.ra_var.sqrt()).detach().clamp(1 / 3, 3) ** 2
        m.ra_mean += 0.1 * (mean.detach() - m.ra_mean)
        m.ra_var += 0.1 * (unclipped.detach() - m.ra_var)
        m.steps += 1
    return m.w * ((x - mean[None]) / (variance[None] + m.eps).sqrt()) + m.b


def test_a_batch_renorm_by_hand_follows_its_warm_up():
    original = hand_written(batch_renorm)
    for name, buffer in {"ra_mean": torch.zeros(16), "ra_var": torch.ones(16), "steps": torch.tensor(0)}.items():
        original.register_buffer(name, buffer)
    model = accelerated(original)
    for step in range(4):
        assert_same_step(model, original, x := torch.randn(32, 16) * 3 + step)
    assert "var" not in operators_in(lambda: model(x))
